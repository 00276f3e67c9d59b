//! Empties a node of a cluster.

use std::sync::Arc;
use std::time::Duration;

use coppice_protocol::api::Drained;
use coppice_protocol::error_chain;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use crate::capture::{Flush, Keep};
use crate::error::Result;
use crate::node::Node;
use crate::table::Status;

/// How long a move waits for a moment at which no request or stream is open.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);
const MOVES_FOR_A_CORE: usize = 4;

impl Node {
    /// Takes no new work, lets builds end, and hands every sandbox over. With `wait`, one that runs
    /// is left to end or pause first. If one cannot be handed over, the node goes back to work.
    pub async fn vacate(self: &Arc<Self>, wait: bool) -> Result<Drained> {
        self.member()?;
        self.detached(|node| async move {
            node.take_work(false).await;
            let drained = node.until_closing(async { Ok(node.empty(wait).await) }).await?;
            node.take_work(!drained.failed.is_empty()).await;
            Ok(drained)
        })
        .await
    }

    async fn empty(&self, wait: bool) -> Drained {
        let mut drained = Drained::default();
        while drained.failed.is_empty() {
            if self.jobs.is_idle() {
                let mut open = self.open.write().await;
                if self.table.all().is_empty() {
                    *open = false;
                    break;
                }
            }
            let ready = self.table.all().into_iter().filter(|it| !wait || it.record.is_paused());
            let moves =
                ready.map(async |it| (self.move_out(&it, wait).await, it.record.id.clone()));
            let moves = stream::iter(moves.collect::<Vec<_>>());
            let mut moves = moves.buffer_unordered(self.cores * MOVES_FOR_A_CORE);
            while let Some((result, id)) = moves.next().await {
                match result {
                    Ok(true) => drained.moved.push(id),
                    Ok(false) => drained.paused.push(id),
                    Err(error) if error.is_overtaken() => {}
                    Err(error) => drop(drained.failed.insert(id, error_chain(&error))),
                }
            }
            sleep(5 * POLL).await;
        }
        drained
    }

    /// Says whether it counts as running.
    async fn move_out(&self, status: &Status, only_paused: bool) -> Result<bool> {
        if let Some(link) = &status.link {
            // Most of it is uploaded while it still runs.
            let most =
                status.ask(self, |s| Box::pin(s.capture(Keep::Everything, Flush::No))).await?;
            self.store.publish(most.manifest.layers()).await?;
            let lull = async {
                while link.unused_for().is_none() {
                    sleep(POLL).await;
                }
            };
            let _ = timeout(PATIENCE, lull).await;
        }
        let runs = status.ask(self, move |s| Box::pin(s.hand_over(only_paused))).await?;
        // If no node takes it now, the steward finds one later.
        if let Some(peers) = self.store.peers().filter(|_| runs) {
            peers.place(&status.record.id).await;
        }
        Ok(runs)
    }
}
