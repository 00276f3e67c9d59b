//! Captures a sandbox, to pause it or to run on, and keeps its chains of layers short.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Flush, Keep, Then, guest};
use coppice_model::{Context, Record, Result, State, Transition, clock};
use coppice_protocol::error_chain;
use coppice_protocol::records::Event;
use coppice_store::{Merged, Snapshot};
use futures_util::future::BoxFuture;
use tokio::sync::OwnedSemaphorePermit;

use super::container::mark_stopped;
use super::{LiveState, Sandbox};

/// Linux writes a page out within 35 seconds, and ext4 commits that within 5 more.
const WRITEBACK: Duration = Duration::from_secs(41);
/// A guest has been silent for at least this long when it is marked so.
const UNNOTICED: Duration = Duration::from_secs(20);

impl Sandbox {
    pub(super) async fn pause(&mut self, keep: Keep, flush: Flush) -> Result<()> {
        // Its guest has files to flush.
        if matches!(self.state, State::Spilled(_)) {
            self.wake().await?;
        }
        let paused = self.after(Transition::Pause)?;
        let State::Hibernated(saved) = &self.state else {
            return self.suspend(paused, keep, flush).await.inspect(|()| self.start_merge());
        };
        // It is flushed and synced, so only its record changes.
        let saved = match keep {
            Keep::Everything => saved.clone(),
            Keep::Disk => self.services.store.to_boot(saved, saved.manifest.machine),
        };
        let (record, state) = self.commit(paused, saved).await?;
        self.enter(record, state, Event::Paused).await;
        Ok(())
    }

    /// Saves a running sandbox durably in the state `to`, and ends its VM. On failure it runs on.
    pub(super) async fn suspend(&mut self, to: State, keep: Keep, flush: Flush) -> Result<()> {
        // A write that is acknowledged after the flush would be lost with the memory.
        self.hold_requests(self.holds_requests || keep == Keep::Disk);
        let _turn = self.prepare_capture(flush).await.inspect_err(|_| self.hold_requests(false))?;
        self.hold_requests(true);
        let (record, state) =
            self.stop(to, keep).await.inspect_err(|_| self.hold_requests(false))?;
        let event = if record.is_paused() { Event::Paused } else { Event::Hibernated };
        self.enter(record, state, event).await;
        Ok(())
    }

    /// Stops the VM and records it durably in the state `to`. On failure it runs on.
    pub(super) async fn stop(&mut self, to: State, keep: Keep) -> Result<(Record, LiveState)> {
        let (snapshot, _) = self.vm()?.capture(keep, Then::StayStopped).await?;
        let committed = self.commit(to, snapshot).await;
        if committed.is_err() {
            self.vm()?.thaw().await;
        }
        committed
    }

    /// Data, then the record, each synced. Its future is boxed, as several transitions include it.
    fn commit(
        &mut self,
        to: State,
        snapshot: Arc<Snapshot>,
    ) -> BoxFuture<'_, Result<(Record, LiveState)>> {
        Box::pin(async move {
            let (store, manifest) = (self.services.store.clone(), snapshot.manifest.clone());
            let phase = to.saved_phase().ok_or("that state has a VM").step("save a sandbox")?;
            let mut record = Record { phase, manifest, ..Record::clone(&self.record) };
            // A failover must not undo a pause.
            if record.is_paused() {
                record.checkpoint = None;
            }
            if record.is_stopped() {
                mark_stopped(&mut record);
            }
            let mut steps = self.services.tasks.steps("pause");
            let commit = async {
                store.sync(snapshot.manifest.layers()).await?;
                // A guest that is at work has not flushed them.
                if !record.is_spilled() {
                    self.commit_volumes(&snapshot.manifest).await?;
                }
                if record.is_paused() && self.reservation.is_none() {
                    let admission = &self.services.admission;
                    self.reservation = admission.keep_place(&record.owner, &record.id).await?;
                }
                steps.done("data")?;
                self.save(&record, &snapshot.state).await?;
                steps.done("record")?;
                store.catalog.sync().await?;
                steps.done("sync")
            };
            if let Err(error) = commit.await {
                // The new record may have been written, though not synced.
                if let Err(error) = self.update(|_| {}).await {
                    tracing::warn!(error = error_chain(&error), "cannot undo a pause's record");
                }
                return Err(error);
            }
            store.copy_from_registries_later(snapshot.manifest.layers());
            let snapshot = match record.is_stopped() {
                true => store.snapshot(record.manifest.clone(), Arc::default()),
                false => snapshot,
            };
            let state = record.phase.with_snapshot(snapshot);
            Ok((record, state))
        })
    }

    /// Makes a snapshot and runs on. Nothing is synced.
    pub(super) async fn capture(
        &mut self,
        keep: Keep,
        flush: Flush,
        is_for_clones: bool,
    ) -> Result<Arc<Snapshot>> {
        if let (State::Paused(saved), Keep::Disk, Some(_)) =
            (&self.state, keep, &self.record.container)
        {
            return Ok(self.services.store.to_boot(saved, saved.manifest.machine));
        }
        if let (State::Running(vm), Keep::Everything, true) = (&self.state, keep, is_for_clones) {
            guest::prepare_clone(vm.link()).await;
        }
        let _turn = self.prepare_capture(flush).await?;
        let (snapshot, stopped) = self.vm()?.capture(keep, Then::Run).await?;
        self.note_stall(stopped);
        if keep == Keep::Everything {
            // A restarted node must build on this layer before the VM may forget its pages.
            self.update(|record| record.manifest = snapshot.manifest.clone()).await?;
            self.vm()?.rebase(snapshot.manifest.memory.clone());
            self.services.tasks.steps("checkpoint").fails_at("record")?;
            self.vm()?.forget_saved().await?;
        }
        self.start_merge();
        if is_for_clones {
            self.services.history.mark(&self.record, Event::Captured);
        }
        Ok(snapshot)
    }

    /// Its disks, with all that it has written to them.
    ///
    /// A guest that does not answer is not let off. Its kernel writes files out by itself, so the
    /// disks are taken once that has had the time.
    pub(super) async fn disk(&mut self) -> Result<Arc<Snapshot>> {
        if let State::Paused(saved) | State::Hibernated(saved) = &self.state {
            return Ok(self.services.store.to_boot(saved, saved.manifest.machine));
        }
        self.wake().await?;
        self.vm()?.make_room().await?;
        let (asked, silent_since) = (clock::now(), self.record.unresponsive_since());
        if silent_since.is_some() || guest::flush(self.vm()?.link(), Flush::Try).await.is_err() {
            let written = silent_since.map_or(asked, |marked| marked - UNNOTICED) + WRITEBACK;
            self.probe_now().await?;
            let left = clock::now().duration_until(written).try_into();
            tokio::time::sleep(left.unwrap_or_default()).await;
        }
        self.capture(Keep::Disk, Flush::No, false).await
    }

    /// Waits for a turn to capture, since more captures at once would only make each slower. The
    /// turn lasts until the saved pages have left the jail, where they take memory twice.
    pub(super) fn prepare_capture(
        &mut self,
        flush: Flush,
    ) -> BoxFuture<'_, Result<OwnedSemaphorePermit>> {
        Box::pin(async move {
            self.wake().await?;
            // The snapshot's record must say so if the guest has had I/O errors.
            self.examine().await;
            let tasks = self.services.tasks.clone();
            let mut steps = tasks.steps("capture");
            self.vm()?.make_room().await?;
            self.flush(flush).await?;
            // The flush may have used up what the guest was given.
            self.vm()?.make_room().await?;
            steps.lap("flush");
            self.shorten().await?;
            let turn = tasks.locks.turn("captures".into(), tasks.cores * 2).await;
            steps.lap("turn");
            Ok(turn)
        })
    }

    /// Has the guest write out its files, if it has a VM.
    pub(super) async fn flush(&self, flush: Flush) -> Result<()> {
        let Some(vm) = self.state.vm() else { return Ok(()) };
        match (guest::flush(vm.link(), flush).await, flush) {
            (Err(error), Flush::Try) => {
                let detail = error_chain(&error);
                tracing::warn!(sandbox = self.record.id, "{detail}");
                self.services.history.note(&self.record.id, Event::Unflushed { detail });
                Ok(())
            }
            (flushed, _) => flushed,
        }
    }

    pub(super) fn start_merge(&mut self) {
        // Turns keep the layers that a merge would copy, so it is put off for as long as it can be.
        let can_wait =
            self.record.turn.is_some() && !self.services.store.must_merge_soon(self.manifest());
        if self.merging.is_empty()
            && !can_wait
            && let Some(merge) = self.services.store.merge(self.manifest(), self.record.is_paused())
        {
            self.merging.spawn(merge);
        }
    }

    /// Waits for merges while a chain is too long to add to.
    pub(super) async fn shorten(&mut self) -> Result<()> {
        // Two rounds: the first may be a merge that began when the chain was shorter.
        for _ in 0..2 {
            if self.services.store.must_merge(self.manifest()) {
                self.start_merge();
                if let Some(merged) = self.merging.join_next().await {
                    self.take_merged(merged??).await?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn take_merged(&mut self, merged: Merged) -> Result<()> {
        if merged.is_empty() {
            return Ok(());
        }
        // A pause that was safe in the repository must stay so.
        if self.record.is_paused() && !merged.is_sent {
            self.start_merge();
            return Ok(());
        }
        let mut manifest = self.manifest().clone();
        merged.apply(&mut manifest);
        if let Ok(vm) = self.vm() {
            vm.restack(&manifest).await?;
        }
        self.services.tasks.steps("merge").fails_at("restack")?;
        self.update(|record| record.manifest = manifest.clone()).await?;
        match &mut self.state {
            State::Running(vm) => vm.rebase(manifest.memory),
            State::Hibernated(saved) | State::Spilled(saved) | State::Paused(saved) => {
                *saved = self.services.store.snapshot(manifest, saved.state.clone());
            }
            State::Gone => {}
        }
        Ok(())
    }
}
