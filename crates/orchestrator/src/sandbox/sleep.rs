//! What the governor can ask of a sandbox, which counts as running all the while.

use std::time::{Duration, Instant};

use coppice_protocol::control::REST_ROUTE;
use coppice_protocol::records::Event;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::{Sandbox, State, save};
use crate::capture::{Flush, Keep};
use crate::error::{Context, Error, Result};
use crate::guest;
use crate::page_cache::{Uncache, uncache_saved};
use crate::parts::Mode;
use crate::record::{Phase, Record};

const REST_LIMIT: Duration = Duration::from_secs(15);

impl Sandbox {
    pub(crate) fn uncache(&mut self, what: Uncache) -> Result<BoxFuture<'static, Result<()>>> {
        let node = self.node.clone();
        Ok(self.running()?.uncache(&node, what))
    }

    pub(crate) fn give_way(&mut self, gives_way: bool) -> Result<()> {
        self.running().map(|instance| instance.vm.give_way(gives_way))
    }

    pub(crate) async fn balloon(&mut self, mib: u32) -> Result<()> {
        self.running()?.balloon(mib).await
    }

    /// Seals what the guest has discarded, so that a merge can drop it from the layers below.
    pub(crate) async fn compact(&mut self) -> Result<()> {
        if self.merging.is_empty() {
            let node = self.node.clone();
            self.running()?.seal(&node).await?;
            self.start_merge();
        }
        Ok(())
    }

    /// Why its guest could not go on in a new VM. One that was adopted may predate an upgrade.
    fn misfit(&self) -> Option<String> {
        self.node.host.misfit(&self.manifest().memory.as_ref()?.runtime)
    }

    /// Ends the VM, if it has had no request for `unused` and has no process. Says if it did.
    pub(crate) async fn hibernate(&mut self, unused: Duration) -> Result<bool> {
        let link = self.running()?.link.clone();
        // From here on requests wait in the queue, so none can start a command behind our back.
        let Some(_closed) = link.close_if_unused(unused) else { return Ok(false) };
        let is_at_rest = tokio::select! {
            answer = guest::order(&link, REST_ROUTE, Vec::new(), REST_LIMIT) => answer.unwrap_or(false),
            () = link.urged.notified() => false,
        };
        if !is_at_rest || self.misfit().is_some() {
            return Ok(false);
        }
        let _turn = self.prepare_capture(Flush::No).await?;
        let before = self.manifest().clone();
        let (record, saved) =
            self.suspend(Keep::Everything, Phase::Hibernated { working: false }).await?;
        self.enter(record, State::Saved(saved), Event::Hibernated).await;
        self.start_merge();
        uncache_saved(&self.node, &before, &self.record.manifest).await.map(|()| true)
    }

    /// Gives a hibernated sandbox a VM again.
    pub(crate) async fn rouse(&mut self) -> Result<()> {
        let (State::Saved(saved), true) = (&self.state, self.record.is_hibernated()) else {
            return Ok(());
        };
        let (saved, mode) = (saved.clone(), Mode::Copies(1));
        self.verify_own(&saved, mode).await?;
        let _room = self.node.governor.room_to_wake().await;
        self.restore(Record::clone(&self.record), &saved, mode, None, Event::Woken).await
    }

    /// Keeps the guest from growing until the brake is off.
    pub(crate) async fn stall(&mut self) -> Result<()> {
        let (node, start) = (self.node.clone(), Instant::now());
        let instance = self.running()?;
        let urged = instance.link.urged.notified();
        instance.vm.pause().await?;
        tokio::select! {
            () = node.governor.released() => {}
            () = urged => {}
        }
        instance.thaw().await;
        tokio::spawn(guest::set_clock(instance.link.clone()));
        self.note_stall(start.elapsed());
        Ok(())
    }

    /// Turns the guest's private memory into a file's, which the host can evict and read back.
    ///
    /// A mapping cannot be changed from outside, so the guest moves to a new VMM. It keeps its
    /// network namespace, and with that every connection.
    pub(crate) async fn spill(&mut self) -> Result<()> {
        let (node, start) = (self.node.clone(), Instant::now());
        // If no step was ahead of this one, its urge would cut a later one short.
        self.running()?.link.urged.notified().now_or_never();
        let no_file = (!self.running()?.vm.can_spill()).then(|| "it has no file to go to".into());
        if let Some(why) = self.misfit().or(no_file) {
            return Err(why).step("move a guest's memory to disk");
        }
        let _open = node.admit().await?;
        // It must not grow while it waits for its turn.
        self.running()?.vm.pause().await?;
        let suspended = async {
            let _turn = self.prepare_capture(Flush::No).await?;
            self.suspend(Keep::Everything, Phase::Hibernated { working: true }).await
        };
        let (record, saved) = match suspended.await {
            Ok(suspended) => suspended,
            Err(error) => {
                self.running()?.thaw().await;
                return Err(error);
            }
        };
        self.note_stall(self.stalled());
        let State::Running(old) = std::mem::replace(&mut self.state, State::Saved(saved.clone()))
        else {
            return Err(Error::Conflict("it has no VM".into()));
        };
        self.replace_record(record);
        self.publish();
        // After a failure here it is hibernated and working, and so is woken at once.
        let instance = old.replace_vmm(&node, &self.record.id, &saved).await?;
        let (phase, manifest) = (Phase::running(&instance.vm), instance.manifest.clone());
        let record = Record { phase, manifest, ..Record::clone(&self.record) };
        if let Err(error) = save(&node, &record, &[]).await {
            instance.end(&node).await;
            return Err(error);
        }
        self.state = State::Running(Box::new(instance));
        self.replace_record(record);
        self.publish();
        self.note_stall(start.elapsed());
        self.start_merge();
        tracing::warn!(sandbox = self.record.id, "memory is nearly gone: moved a guest's to disk");
        Ok(())
    }
}
