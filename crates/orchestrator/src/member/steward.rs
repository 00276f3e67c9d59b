//! What becomes of the sandboxes of a node whose lease is over, and of those that nobody holds.
//!
//! One node at a time does the rounds. Nothing rests on that but the amount of work: each step is
//! one conditional statement.

use std::time::Duration;

use coppice_catalog::Held;
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event};
use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;
use tokio::time::sleep;

use super::Member;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::record::{Phase, Record};
use crate::store::SHARED_SWEEP_INTERVAL;

const PLACED_AT_ONCE: usize = 64;

impl Record {
    /// As it was at its checkpoint, if it has one, with the device state of then.
    pub(crate) fn at_checkpoint(&self) -> Result<Option<(Self, Vec<u8>)>> {
        let Some(checkpoint) = &self.checkpoint else { return Ok(None) };
        let record = Self {
            phase: Phase::Hibernated { working: true },
            manifest: checkpoint.saved.manifest.clone(),
            recovered_from: Some(checkpoint.at),
            ..self.clone()
        };
        Ok(Some((record, checkpoint.saved.state()?)))
    }
}

impl Member {
    /// After an outage of the catalog every lease is over, so all first get the time to renew.
    fn may_judge(&self) -> bool {
        self.steady_for() > self.term()
    }

    async fn is_steward(&self) -> bool {
        self.may_judge()
            && matches!(
                self.catalog.try_lock("steward", &self.lease.token, self.lease.seconds).await,
                Ok(true)
            )
    }

    async fn has_lapsed(&self, node: &str) -> Result<bool> {
        let rows = self.catalog.nodes::<IgnoredAny>(Some(node)).await?;
        Ok(rows.iter().any(|row| row.lapsed.is_some()))
    }
}

impl Node {
    pub(super) async fn keep_stewarding(&self, member: &Member) {
        let sweep = || async {
            member.catalog.expire_nodes().await?;
            self.store.sweep_repository().await
        };
        let kept = self.config.record_seconds;
        let forget = || async { Ok(member.catalog.expire_histories(kept).await?) };
        let round = 2 * member.beat();
        tokio::join!(
            duty(member, round, "look after nodes that are away", || self.mind_absent(member)),
            duty(member, round, "place sandboxes", || self.place_due(member)),
            duty(
                member,
                Duration::from_secs((kept / 2).clamp(1, 300).into()),
                "expire records",
                forget
            ),
            duty(member, SHARED_SWEEP_INTERVAL, "free unused layers", sweep),
        );
    }

    async fn mind_absent(&self, member: &Member) -> Result<()> {
        let limit = Duration::from_secs(member.joining.lost_seconds.into());
        for row in member.catalog.nodes::<IgnoredAny>(None).await? {
            let Some(lapsed) = row.lapsed else { continue };
            let mut stranded = Vec::new();
            for held in member.catalog.held_by::<Record>(&row.id).await? {
                // A pause was answered as durable, so it waits for the disk that has it.
                if !self.rescue(member, &held).await? && !held.record.is_paused() {
                    stranded.push(held);
                }
            }
            let is_late = !stranded.is_empty() && lapsed.min(member.steady_for()) > limit;
            // One that is cut off from the catalog alone still serves them.
            if let Some(peers) = member.peers.get().filter(|_| is_late)
                && !peers.answers(&row.id).await
            {
                for Held { record, stamp, .. } in stranded {
                    if member.catalog.forfeit(&record.id, &stamp).await? {
                        self.mourn(&record, format!("its node {} went away", row.id));
                    }
                }
                self.history.flush().await;
            }
        }
        Ok(())
    }

    async fn place_due(&self, member: &Member) -> Result<()> {
        let Some(peers) = member.peers.get() else { return Ok(()) };
        let due = member.catalog.due().await?;
        let placings: Vec<_> = due.iter().map(|id| peers.place(id)).collect();
        stream::iter(placings).buffer_unordered(PLACED_AT_ONCE).count().await;
        Ok(())
    }

    /// Frees a sandbox from a node whose lease is over, if the repository has enough of it.
    async fn rescue(&self, member: &Member, held: &Held<Record>) -> Result<bool> {
        let Held { record, state, stamp, .. } = held;
        let is_whole = !record.has_vm()
            && member.catalog.without_copy(&record.manifest.layers()).await?.is_empty();
        let saved = if is_whole {
            Some((record.clone(), state.clone()))
        } else {
            record.at_checkpoint()?
        };
        let Some((record, state)) = saved.filter(|_| member.may_judge()) else { return Ok(false) };
        let layers = record.layers();
        let is_free =
            member.catalog.rescue(&record.row(&layers, &state), stamp, record.due()).await?;
        if is_free && !is_whole {
            self.note_recovery(&record);
        }
        Ok(is_free)
    }

    pub(crate) fn note_recovery(&self, record: &Record) {
        if let Some(checkpoint_at) = record.recovered_from {
            tracing::warn!(sandbox = record.id, %checkpoint_at, "goes back to its checkpoint");
            self.history.mark(record, Event::Recovered { checkpoint_at });
        }
    }

    /// Why a request for another node's sandbox gets no answer here.
    pub(super) async fn held_elsewhere(
        &self,
        member: &Member,
        holder: &str,
        held: &Held<Record>,
    ) -> Result<Error> {
        let id = &held.record.id;
        if !member.may_judge()
            || !member.has_lapsed(holder).await?
            || self.rescue(member, held).await?
        {
            return Ok(Error::moved(id));
        }
        if member.catalog.holder(id).await?.flatten().as_deref() != Some(holder) {
            return Ok(Error::moved(id));
        }
        Ok(Error::Unavailable(format!(
            "the node {holder} is away, and has the only copy of sandbox {id}"
        )))
    }

    /// Removes a sandbox of a node whose lease is over. That one ends its VM when it is back.
    pub(crate) async fn kill_forsaken(&self, owner: &str, id: &str) -> Result<bool> {
        let Some(member) = &self.store.member else { return Ok(false) };
        let held = member.catalog.held::<Record>(id).await?;
        let Some(Held { record, stamp, .. }) = held.filter(|it| it.record.owner == owner) else {
            return Ok(false);
        };
        if !member.catalog.forfeit(id, &stamp).await? {
            return Err(Error::moved(id));
        }
        self.history.mark(&record, Event::Ended { reason: EndReason::Killed, detail: None });
        Ok(true)
    }
}

async fn duty<F: Future<Output = Result<()>>>(
    member: &Member,
    interval: Duration,
    what: &str,
    work: impl Fn() -> F,
) {
    loop {
        sleep(interval).await;
        if member.is_steward().await
            && let Err(error) = work().await
        {
            tracing::warn!(error = error_chain(&error), "cannot {what}");
        }
    }
}
