//! Empties a node of a cluster.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Flush, Keep};
use coppice_model::{Record, Result};
use coppice_orchestrator::Services;
use coppice_protocol::api::Drained;
use coppice_protocol::cluster::Drain;
use coppice_protocol::error_chain;
use coppice_store::Ownership;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use super::ClusterNode;

/// How long a move waits for a moment at which no request or stream is open.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);
const MOVES_FOR_A_CORE: usize = 4;
/// Between attempts after a failure, such as a slow repository or a database's failover.
const RETRY: Duration = Duration::from_secs(5);
/// How long a drain that has no grace period goes on through failures.
const FAILURE_LIMIT: Duration = Duration::from_secs(60);

impl ClusterNode {
    /// Takes no new work, lets builds end, and hands every sandbox over. With `wait`, one that runs
    /// is left to end or pause first.
    ///
    /// With a grace period, what has not moved after three quarters of it is paused to this node's
    /// disk. If a sandbox is left running in the end, the node goes back to work.
    pub async fn vacate(self: &Arc<Self>, drain: Drain) -> Result<Drained> {
        self.services
            .tasks
            .detached(self, |this| async move {
                this.member.set_takes_work(false).await;
                let mut drained = Drained::default();
                let grace = drain.grace_seconds.map(|seconds| Duration::from_secs(seconds.into()));
                let work = async {
                    match grace {
                        Some(grace) => this.empty_within(grace, drain.wait, &mut drained).await,
                        None => this.empty(FAILURE_LIMIT, drain.wait, &mut drained).await,
                    }
                    Ok(())
                };
                this.services.tasks.until_closing(work).await?;
                this.member.set_takes_work(!drained.failed.is_empty()).await;
                Ok(drained)
            })
            .await
    }

    async fn empty_within(&self, grace: Duration, wait: bool, drained: &mut Drained) {
        let deadline = Instant::now() + grace;
        if timeout(grace / 4 * 3, self.empty(grace, wait, drained)).await.is_err() {
            self.sandboxes.pause_all(drained).await;
            while !drained.failed.is_empty() && Instant::now() + RETRY < deadline {
                sleep(RETRY).await;
                self.sandboxes.pause_all(drained).await;
            }
        }
    }

    /// Returns when the node is empty, or when moves have failed for `limit` on end.
    async fn empty(&self, limit: Duration, wait: bool, drained: &mut Drained) {
        let mut failing_since = None;
        loop {
            drained.failed.clear();
            let Services { capacity, table, .. } = &*self.services;
            if self.sandboxes.library.builds.is_idle()
                && capacity.gate.shut_if(|| table.records().is_empty())
            {
                break;
            }
            let ready = table.records().into_iter().filter(|it| !wait || it.is_paused());
            let moves = ready.map(async |it| (self.move_out(&it, wait).await, it.id.clone()));
            let moves = stream::iter(moves.collect::<Vec<_>>());
            let mut moves = moves.buffer_unordered(self.services.tasks.cores * MOVES_FOR_A_CORE);
            while let Some((result, id)) = moves.next().await {
                match result {
                    Ok(true) => drained.moved.push(id),
                    Ok(false) => drained.paused.push(id),
                    Err(error) if error.is_overtaken() => {}
                    Err(error) => drop(drained.failed.insert(id, error_chain(&error))),
                }
            }
            let Some((sandbox, error)) = drained.failed.iter().next() else {
                failing_since = None;
                sleep(5 * POLL).await;
                continue;
            };
            if failing_since.get_or_insert_with(Instant::now).elapsed() > limit {
                break;
            }
            tracing::warn!(sandbox, error, "cannot move a sandbox yet");
            sleep(RETRY).await;
        }
    }

    /// Says whether it counts as running.
    async fn move_out(&self, record: &Record, only_paused: bool) -> Result<bool> {
        if let Some(link) = self.services.table.get(&record.id).and_then(|status| status.link) {
            // Most of it is uploaded while it still runs.
            let (_, most) =
                self.sandboxes.capture(record, (Keep::Everything, Flush::No), false).await?;
            self.services.store.publish(most.manifest.layers()).await?;
            let lull = async {
                while link.unused_for().is_none() {
                    sleep(POLL).await;
                }
            };
            let _ = timeout(PATIENCE, lull).await;
        }
        let runs = self.sandboxes.hand_over(record, only_paused).await?;
        // If no node takes it now, the leader finds one later.
        if let Some(peers) = self.member.peers.get().filter(|_| runs) {
            peers.place(&record.id).await;
        }
        Ok(runs)
    }
}
