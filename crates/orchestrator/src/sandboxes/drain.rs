//! Readies a node to stop: it pauses every sandbox to its own disk, or leaves them running.

use std::sync::Arc;

use coppice_machine::{Flush, Keep};
use coppice_model::Result;
use coppice_protocol::api::Drained;
use coppice_protocol::error_chain;
use futures_util::future::join_all;

use super::Sandboxes;
use crate::request::{Command, Request};
use crate::services::Services;
use crate::table::Status;

impl Sandboxes {
    /// Pauses every sandbox, and refuses to start any from then on. If one cannot be paused, the
    /// node goes back to work. Otherwise it uploads what is left, unless the repository fails.
    pub async fn drain(self: &Arc<Self>) -> Result<Drained> {
        let drain = |this: Arc<Self>| async move {
            let (ownership, mut drained) = (&this.services.ownership, Drained::default());
            ownership.set_takes_work(false).await;
            this.pause_all(&mut drained).await;
            ownership.set_takes_work(!drained.failed.is_empty()).await;
            Ok(drained)
        };
        self.services.tasks.detached(self, drain).await
    }

    /// One attempt of a drain. It replaces the failures of earlier ones in `drained`.
    pub async fn pause_all(&self, drained: &mut Drained) {
        let Services { capacity, table, tasks, .. } = &*self.services;
        capacity.gate.shut().await;
        let running = table.active().into_iter().filter(|status| !status.record.is_paused());
        let pauses = running.map(async |Status { record, .. }| {
            (
                self.run(&record, Command::Pause(Keep::Everything, Flush::Try)).await,
                record.id.clone(),
            )
        });
        drained.failed.clear();
        for (result, id) in join_all(pauses.collect::<Vec<_>>()).await {
            match result {
                Ok(()) => drained.paused.push(id),
                Err(error) if error.is_overtaken() => {}
                Err(error) => drop(drained.failed.insert(id, error_chain(&error))),
            }
        }
        if !drained.failed.is_empty() {
            capacity.gate.open();
        } else if let Err(error) = tasks.until_closing(self.upload_paused()).await {
            tracing::warn!(error = error_chain(&error), "some layers are only on this node");
        }
    }

    async fn upload_paused(&self) -> Result<()> {
        let Services { ownership, store, table, .. } = &*self.services;
        store.finish_uploads().await?;
        for record in if ownership.is_shared() { table.records() } else { Vec::new() } {
            match self.hand_over(&record, true).await {
                Err(error) if !error.is_overtaken() => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Finishes what is under way and lets go. Running sandboxes run on, for the next node on this
    /// folder to adopt. Says whether there are none.
    pub async fn close(&self) -> Result<bool> {
        let Services { capacity, history, ownership, store, table, tasks, .. } = &*self.services;
        tasks.closing.cancel();
        ownership.set_takes_work(false).await;
        capacity.gate.shut().await;
        let active = table.active();
        let leave: Vec<_> = active.iter().map(|it| self.ask(&it.record, Request::Leave)).collect();
        let is_idle = !join_all(leave).await.into_iter().any(|left| matches!(left, Ok(true)));
        table.clear();
        tasks.finish().await;
        history.flush().await;
        tasks.stop_loops().await;
        store.close().await.map(|()| is_idle)
    }
}
