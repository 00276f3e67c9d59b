//! Finds out whether a guest's envd still answers, and keeps the answer in the sandbox's record.
//!
//! A silent guest is never ended for that: it may only be thrashing, and its disk is still of use.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Link, guest};
use coppice_model::{Error, Phase, Record, Result, clock};
use coppice_protocol::records::Event;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Sandbox;

/// The time between probes of a guest that clients use, of one that they leave alone, and of one
/// that has missed a probe.
const BUSY_INTERVAL: Duration = Duration::from_secs(10);
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
const SUSPECT_INTERVAL: Duration = Duration::from_secs(2);
/// One miss proves nothing, since the node itself may have stopped the VM for a capture. The next
/// probe starts only when the sandbox's task is free again.
const MISSES: u32 = 2;

#[derive(Default)]
pub(super) struct Health {
    /// At most one.
    probe: JoinSet<bool>,
    misses: u32,
}

impl Health {
    /// Whether envd answered the next probe. The probe goes on if this is cancelled.
    pub(super) async fn next(&mut self, link: Option<&Arc<Link>>) -> bool {
        let Some(link) = link else { return std::future::pending().await };
        if self.probe.is_empty() {
            self.probe.spawn(probe(link.clone(), self.misses > 0));
        }
        matches!(self.probe.join_next().await, Some(Ok(true)))
    }
}

async fn probe(link: Arc<Link>, is_suspect: bool) -> bool {
    let since = Instant::now();
    tokio::time::sleep(if is_suspect { SUSPECT_INTERVAL } else { BUSY_INTERVAL }).await;
    while !is_suspect && link.last_asked() < since && since.elapsed() < IDLE_INTERVAL {
        tokio::time::sleep(BUSY_INTERVAL).await;
    }
    guest::check_health(&link).await.is_ok()
}

impl Sandbox {
    pub(super) async fn check_health(&mut self) -> Result<()> {
        self.wake().await?;
        let unhealthy = |error| Error::Unavailable(format!("the guest does not answer: {error}"));
        guest::check_health(self.vm()?.link()).await.map_err(unhealthy)
    }

    pub(super) async fn note_probe(&mut self, has_answered: bool) -> Result<()> {
        self.health.misses = if has_answered { 0 } else { self.health.misses.saturating_add(1) };
        let (since, event) = match self.record.unresponsive_since() {
            None if self.health.misses >= MISSES => (Some(clock::now()), Event::Unresponsive),
            Some(_) if has_answered => (None, Event::Responsive),
            _ => return Ok(()),
        };
        let change = |record: &mut Record| {
            if let Phase::Running { unresponsive_since, .. } = &mut record.phase {
                *unresponsive_since = since;
            }
        };
        self.update(change).await?;
        self.services.history.note(&self.record.id, event);
        Ok(())
    }
}
