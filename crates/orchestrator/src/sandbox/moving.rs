//! How a sandbox leaves for another node.

use std::time::Duration;

use coppice_machine::{Flush, Keep};
use coppice_model::{Error, Result, State, Transition};
use tokio::time::{sleep, timeout};

use super::Sandbox;

/// How long new requests are held for those under way to end, before a move breaks them.
const LAST_CALL: Duration = Duration::from_secs(10);

impl Sandbox {
    /// Puts all of it in the repository, and lets go. Says whether it counts as running. If it
    /// fails after the VM has ended, the sandbox is woken here.
    pub(super) async fn hand_over(&mut self, only_paused: bool) -> Result<bool> {
        if only_paused && !self.record.is_paused() {
            return Err(Error::Conflict(format!("sandbox {} is running", self.record.id)));
        }
        if let Some((spilled, vm)) = self.state.after(Transition::Spill).zip(self.state.vm()) {
            let link = vm.link().clone();
            self.hold_requests(true);
            let quiet = timeout(LAST_CALL, async {
                loop {
                    match link.close_if_unused(Duration::ZERO) {
                        Some(closed) => break closed,
                        None => sleep(Duration::from_millis(20)).await,
                    }
                }
            });
            let _closed = quiet.await;
            self.suspend(spilled, Keep::Everything, Flush::No).await?;
        }
        self.services.store.publish(self.record.manifest.layers()).await?;
        self.services.ownership.release(&self.record).await?;
        self.depart().await;
        Ok(!self.record.is_paused())
    }

    /// Writes the record again, since the catalog may have another. It departs if that is refused.
    pub(super) async fn confirm(&mut self) -> Result<()> {
        let written = self.update(|_| {}).await;
        if matches!(written, Err(Error::Elsewhere(_))) {
            self.depart().await;
        }
        written
    }

    /// Ends the task and the VM of a sandbox that is no longer this node's.
    pub(super) async fn depart(&mut self) {
        tracing::info!(sandbox = self.record.id, "no longer held here");
        self.services.table.note_moved(&self.record.id);
        self.slot = None;
        self.services.table.remove(&self.record);
        self.watch.tell_followers(None);
        if let State::Running(vm) = std::mem::replace(&mut self.state, State::Gone) {
            self.services.report_stop(&self.record).await;
            vm.end().await;
        }
        self.services.store.review(&self.record.layers());
    }
}
