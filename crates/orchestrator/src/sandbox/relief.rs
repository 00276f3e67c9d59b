//! What the governor can ask of a sandbox, which counts as running all the while.

use std::time::Duration;

use coppice_machine::{Flush, Keep, Link, guest, uncache_saved};
use coppice_model::{Context, Error, Phase, Record, Result, State, Transition};
use coppice_protocol::control::REST_ROUTE;
use futures_util::FutureExt;
use tokio::time::Instant;

use super::{LiveState, Sandbox};
use crate::admission::Purpose;

const REST_LIMIT: Duration = Duration::from_secs(15);

impl Sandbox {
    /// Seals what the guest has discarded, so that a merge can drop it from the layers below.
    pub(super) async fn compact(&mut self) -> Result<()> {
        if self.merging.is_empty() {
            self.vm()?.seal().await?;
            self.start_merge();
        }
        Ok(())
    }

    /// Why its guest could not go on in a new VM. One that was adopted may predate an upgrade.
    fn misfit(&self) -> Option<String> {
        self.services.hypervisor.host().misfit(&self.manifest().memory.as_ref()?.runtime)
    }

    /// Whether the guest has no process that matters. If so, it has flushed its files.
    pub(super) async fn is_at_rest(link: &Link) -> bool {
        tokio::select! {
            answer = guest::order(link, REST_ROUTE, Vec::new(), REST_LIMIT) => answer.unwrap_or(false),
            () = link.urged.notified() => false,
        }
    }

    /// Ends the VM, if it has had no request for `unused` and has no process. Says if it did.
    pub(super) async fn hibernate(&mut self, unused: Duration) -> Result<bool> {
        let (hibernated, link) = (self.after(Transition::Hibernate)?, self.vm()?.link().clone());
        // From here on requests wait in the queue, so none can start a command behind our back.
        let Some(_closed) = link.close_if_unused(unused) else { return Ok(false) };
        // A packet from another member of its networks would not wake it.
        let is_alone = self.services.table.peers(&self.record).is_empty();
        if !is_alone || !Self::is_at_rest(&link).await || self.misfit().is_some() {
            return Ok(false);
        }
        let before = self.manifest().clone();
        self.suspend(hibernated, Keep::Everything, Flush::No).await?;
        self.start_merge();
        uncache_saved(&self.services.store, &before, &self.record.manifest).await.map(|()| true)
    }

    /// Keeps the guest from growing until the brake is off.
    pub(super) async fn stall(&mut self) -> Result<()> {
        let (capacity, start) = (self.services.capacity.clone(), Instant::now());
        let vm = self.vm()?;
        let urged = vm.link().urged.notified();
        vm.pause().await?;
        tokio::select! {
            () = capacity.brake_released() => {}
            () = urged => {}
        }
        vm.thaw().await;
        tokio::spawn(guest::set_clock(vm.link().clone()));
        self.note_stall(start.elapsed());
        Ok(())
    }

    /// Turns the guest's private memory into a file's, which the host can evict and read back.
    ///
    /// A mapping cannot be changed from outside, so the guest moves to a new VMM. It keeps its
    /// network namespace, and with that every connection.
    pub(super) async fn spill(&mut self) -> Result<()> {
        let (spilled, start) = (self.after(Transition::Spill)?, Instant::now());
        // If no step was ahead of this one, its urge would cut a later one short.
        self.vm()?.link().urged.notified().now_or_never();
        let no_file = (!self.vm()?.can_spill()).then(|| "it has no file to go to".into());
        if let Some(why) = self.misfit().or(no_file) {
            return Err(why).step("move a guest's memory to disk");
        }
        let _grant = self.admit(Purpose::Replace).await?;
        // It must not grow while it waits for its turn.
        self.vm()?.pause().await?;
        let stopped = async {
            let _turn = self.prepare_capture(Flush::No).await?;
            self.stop(spilled, Keep::Everything).await
        };
        let (record, state) = match stopped.await {
            Ok(stopped) => stopped,
            Err(error) => {
                self.vm()?.thaw().await;
                return Err(error);
            }
        };
        self.end_stalls().await;
        let before = self.swap_state(record, state);
        let (State::Running(old), State::Spilled(saved)) = (before, &self.state) else {
            return Err(Error::Conflict("it has no VM".into()));
        };
        // After a failure from here on it is spilled, and so is woken at once.
        let vm = old.replace_vmm(&self.record.id, saved).await?;
        let (phase, manifest) = (Phase::running(vm.id()), vm.manifest().clone());
        let record = Record { phase, manifest, ..Record::clone(&self.record) };
        if let Err(error) = self.save(&record, &[]).await {
            vm.end().await;
            return Err(error);
        }
        self.swap_state(record, State::Running(vm));
        self.note_stall(start.elapsed());
        self.start_merge();
        tracing::warn!(sandbox = self.record.id, "memory is nearly gone: moved a guest's to disk");
        Ok(())
    }

    /// Like [`Self::enter`] within a spill, which is no event and whose VM is kept.
    fn swap_state(&mut self, record: Record, state: LiveState) -> LiveState {
        let before = std::mem::replace(&mut self.state, state);
        self.replace_record(record);
        self.publish();
        before
    }
}
