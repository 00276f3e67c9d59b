//! How a sandbox leaves for another node.

use std::time::Duration;

use coppice_protocol::records::Event;
use tokio::time::{sleep, timeout};

use super::{Claims, Sandbox, State};
use crate::capture::{Flush, Keep};
use crate::error::{Error, Result};
use crate::record::Phase;

/// How long new requests are held for those under way to end, before a move breaks them.
const LAST_CALL: Duration = Duration::from_secs(10);

impl Sandbox {
    /// Puts all of it in the repository, and lets go. Says whether it counts as running. If it
    /// fails after the VM has ended, the sandbox is woken here.
    pub(crate) async fn hand_over(&mut self, only_paused: bool) -> Result<bool> {
        let (node, id) = (self.node.clone(), self.record.id.clone());
        let member = node.member()?;
        if only_paused && !self.record.is_paused() {
            return Err(Error::Conflict(format!("sandbox {id} is running")));
        }
        if let State::Running(instance) = &self.state {
            let link = instance.link.clone();
            self.hold_requests();
            let quiet = timeout(LAST_CALL, async {
                loop {
                    match link.close_if_unused(Duration::ZERO) {
                        Some(closed) => break closed,
                        None => sleep(Duration::from_millis(20)).await,
                    }
                }
            });
            let _closed = quiet.await;
            let suspended = async {
                let _turn = self.prepare_capture(Flush::No).await?;
                self.suspend(Keep::Everything, Phase::Hibernated { working: true }).await
            };
            let (record, saved) = suspended.await.inspect_err(|_| self.publish())?;
            self.enter(record, State::Saved(saved), Event::Hibernated).await;
        }
        node.store.publish(self.record.manifest.layers()).await?;
        let (tenure, due) = (self.record.tenure, self.record.due());
        member.fenced(&id, node.store.catalog.release(&id, tenure, due)).await?;
        self.depart().await;
        Ok(!self.record.is_paused())
    }

    /// Writes the record again, since the catalog may have another. It departs if that is refused.
    pub(crate) async fn confirm(&mut self) -> Result<()> {
        let written = self.update(|_| {}).await;
        if matches!(written, Err(Error::Elsewhere(_))) {
            self.depart().await;
        }
        written
    }

    /// Ends the task and the VM of a sandbox that is no longer this node's.
    pub(crate) async fn depart(&mut self) {
        tracing::info!(sandbox = self.record.id, "no longer held here");
        self.node.table.note_moved(&self.record.id);
        self.claims = Claims::default();
        self.node.table.remove(&self.record);
        if let State::Running(instance) = std::mem::replace(&mut self.state, State::Gone) {
            instance.end(&self.node).await;
        }
        drop(self.node.store.pin(&self.record.layers()));
    }
}
