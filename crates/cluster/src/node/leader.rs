//! What becomes of the sandboxes of a node whose lease is over, and of those that nobody holds.
//!
//! One node at a time, the leader, does the rounds. Nothing rests on that but the amount of work:
//! each step is one conditional statement.

use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::Held;
use coppice_model::{Error, Record, Result};
use coppice_protocol::error_chain;
use coppice_store::Ownership;
use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;
use tokio::time::sleep;

use super::ClusterNode;

const PLACED_AT_ONCE: usize = 64;

impl ClusterNode {
    /// Runs `round` every other beat while this node is the leader, and logs `failure` if it fails.
    pub(super) async fn keep_leading<F: Future<Output = Result<()>>>(
        self: Arc<Self>,
        round: fn(Arc<Self>) -> F,
        failure: &str,
    ) {
        loop {
            sleep(2 * self.member.beat()).await;
            if self.member.is_leader().await
                && let Err(error) = round(self.clone()).await
            {
                tracing::warn!(error = error_chain(&error), "{failure}");
            }
        }
    }

    pub(super) async fn check_absent_nodes(self: Arc<Self>) -> Result<()> {
        let member = &self.member;
        let limit = Duration::from_secs(member.joining.lost_seconds.into());
        for row in member.catalog.nodes::<IgnoredAny>(None).await? {
            let Some(lapsed) = row.lapsed else { continue };
            let (mut stranded, mut after) = (Vec::new(), String::new());
            while let page = member.catalog.held_by::<Record>(&row.id, &after).await?
                && let Some(last) = page.last()
            {
                after.clone_from(&last.record.id);
                for held in page {
                    // A pause was answered as durable, so it waits for the disk that has it.
                    if !self.rescue(&held).await? && !held.record.is_paused() {
                        stranded.push(held);
                    }
                }
            }
            let is_late = !stranded.is_empty() && lapsed.min(member.steady_for()) > limit;
            // One that is cut off from the catalog alone still serves them.
            if let Some(peers) = member.peers.get().filter(|_| is_late)
                && !peers.answers(&row.id).await
            {
                for Held { record, stamp, .. } in stranded {
                    if member.catalog.forfeit(&record.id, &stamp).await? {
                        self.services.mark_lost(&record, format!("its node {} went away", row.id));
                    }
                }
                self.services.history.flush().await;
            }
        }
        Ok(())
    }

    pub(super) async fn place_due(self: Arc<Self>) -> Result<()> {
        let Some(peers) = self.member.peers.get() else { return Ok(()) };
        let due = self.member.catalog.due().await?;
        let placings: Vec<_> = due.iter().map(|id| peers.place(id)).collect();
        stream::iter(placings).buffer_unordered(PLACED_AT_ONCE).count().await;
        Ok(())
    }

    /// Frees a sandbox from a node whose lease is over, if the repository has enough of it.
    async fn rescue(&self, held: &Held<Record>) -> Result<bool> {
        let Held { record, state, stamp, .. } = held;
        let is_whole = !record.has_vm()
            && self.member.catalog.without_copy(&record.manifest.layers()).await?.is_empty();
        let saved = if is_whole {
            Some((record.clone(), state.clone()))
        } else {
            record.at_checkpoint()?
        };
        let Some((record, state)) = saved.filter(|_| self.member.may_judge()) else {
            return Ok(false);
        };
        let layers = record.layers();
        let is_free =
            self.member.catalog.rescue(&record.row(&layers, &state), stamp, record.due()).await?;
        if is_free && !is_whole {
            self.services.mark_recovered(&record);
        }
        Ok(is_free)
    }

    /// Why a request for another node's sandbox gets no answer here.
    pub(super) async fn held_elsewhere(&self, holder: &str, held: &Held<Record>) -> Result<Error> {
        let id = &held.record.id;
        if !self.member.may_judge() || !self.has_lapsed(holder).await? || self.rescue(held).await? {
            return Ok(Error::moved(id));
        }
        if self.member.catalog.holder(id).await?.flatten().as_deref() != Some(holder) {
            return Ok(Error::moved(id));
        }
        Ok(Error::Unavailable(format!(
            "the node {holder} is away, and has the only copy of sandbox {id}"
        )))
    }

    async fn has_lapsed(&self, node: &str) -> Result<bool> {
        let rows = self.member.catalog.nodes::<IgnoredAny>(Some(node)).await?;
        Ok(rows.iter().any(|row| row.lapsed.is_some()))
    }
}
