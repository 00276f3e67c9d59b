//! Finds out whether a guest's envd still answers, and whose fault it is if not, and keeps that in
//! the sandbox's record.
//!
//! A silent guest is never ended for that: it may only be thrashing, and its disk is still of use.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Condition, Link, guest};
use coppice_model::{Error, Phase, Record, Result, clock};
use coppice_protocol::error_chain;
use coppice_protocol::records::{Event, Verdict};
use futures_util::FutureExt;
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
    /// What the host saw at the latest miss.
    missed: Option<(Instant, Condition)>,
    is_new: bool,
    /// How long its VM had stalled before it was the sandbox's, as one of a pool.
    stalled_before: Duration,
}

impl Health {
    pub(super) fn of_new_vm(is_new: bool) -> Self {
        Self { is_new, ..Self::default() }
    }

    pub(super) fn is_new(&self) -> bool {
        self.is_new
    }

    pub(super) fn stalled(&self, condition: &Condition) -> Duration {
        condition.stalled().saturating_sub(self.stalled_before)
    }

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

/// Who has kept envd from answering, between two looks that were `time` apart.
///
/// A guest that only shares a busy host or has slow storage is to blame: it could otherwise spin or
/// read, and so forge a fault.
fn judge(before: &Condition, now: &Condition, time: Duration) -> Verdict {
    let grew = |of: fn(&Condition) -> Duration| of(now).saturating_sub(of(before));
    let has_hardly_run = grew(|it| it.cpu_used) < time / 50;
    match now.hindrance {
        Some(hindrance) => Verdict::machine(format!("envd does not answer, and {hindrance}")),
        None if before.is_blocked && now.is_blocked && before.unblocked == now.unblocked => {
            Verdict::machine("envd does not answer, and its storage has served nothing meanwhile")
        }
        None if has_hardly_run && grew(|it| it.cpu_waited) > time / 2 => {
            Verdict::machine("envd does not answer, and the host has hardly let its VM run")
        }
        None => Verdict::guest(
            "envd does not answer, though the host lets its VM run and serves its disks",
        ),
    }
}

impl Sandbox {
    pub(super) async fn check_health(&mut self) -> Result<()> {
        self.wake().await?;
        let unhealthy = |error| Error::Unavailable(format!("the guest does not answer: {error}"));
        guest::check_health(self.vm()?.link()).await.map_err(unhealthy)
    }

    async fn condition(&self) -> Condition {
        match self.state.vm() {
            Some(vm) => vm.condition().await,
            None => Condition::default(),
        }
    }

    /// Looks at its VM from outside, and records a failure of its storage.
    pub(super) async fn examine(&mut self) -> Condition {
        let condition = self.condition().await;
        if let Some(detail) =
            condition.disk_error.clone().filter(|_| self.record.storage_error.is_none())
        {
            // It must count even if the catalog, on the same disk, fails too.
            Arc::make_mut(&mut self.record).storage_error = Some(detail.clone());
            self.services.history.mark(&self.record, Event::StorageFailed { detail });
            if let Err(error) = self.update(|_| {}).boxed().await {
                tracing::warn!(
                    sandbox = self.record.id,
                    error = error_chain(&error),
                    "cannot record"
                );
            }
        }
        condition
    }

    /// Settles at once whether its guest answers, for someone who is about to rely on the verdict.
    pub(super) async fn probe_now(&mut self) -> Result<()> {
        while let Some(vm) = self.state.vm().filter(|_| self.record.unresponsive_since().is_none())
        {
            let has_answered = tokio::select! {
                answer = guest::check_health(vm.link()) => answer.is_ok(),
                _ = vm.lost() => break,
            };
            self.note_probe(has_answered).await?;
            if has_answered {
                break;
            }
        }
        Ok(())
    }

    pub(super) async fn begin_stalls(&mut self) {
        self.health =
            Health { stalled_before: self.condition().await.stalled(), ..Health::default() };
    }

    /// For a VM that is about to end.
    pub(super) async fn end_stalls(&mut self) {
        self.note_stall(self.health.stalled(&self.condition().await));
        self.health.stalled_before = Duration::ZERO;
    }

    pub(super) async fn note_probe(&mut self, has_answered: bool) -> Result<()> {
        let (since, mut verdict) = (self.record.unresponsive_since(), None);
        if has_answered {
            (self.health.misses, self.health.missed) = (0, None);
        } else {
            let now = self.examine().await;
            self.health.misses = self.health.misses.saturating_add(1);
            let before = self.health.missed.replace((Instant::now(), now.clone()));
            let Some((at, before)) = before.filter(|_| self.health.misses >= MISSES) else {
                return Ok(());
            };
            verdict = Some(Box::new(judge(&before, &now, at.elapsed())));
        }
        if since.is_some() != has_answered && verdict == self.record.failure {
            return Ok(());
        }
        let change = |record: &mut Record| {
            if let Phase::Running { unresponsive_since, .. } = &mut record.phase {
                *unresponsive_since = (!has_answered).then(|| since.unwrap_or_else(clock::now));
            }
            record.failure = verdict;
        };
        self.update(change).await?;
        let event = if has_answered { Event::Responsive } else { Event::Unresponsive };
        self.services.history.mark(&self.record, event);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use coppice_protocol::records::Fault;

    use super::*;

    #[test]
    fn a_silent_guest_is_to_blame_unless_the_host_kept_it_from_running() {
        let fault = |used, waited, hindrance| {
            let [cpu_used, cpu_waited] = [used, waited].map(Duration::from_millis);
            let now = Condition { cpu_used, cpu_waited, hindrance, ..Condition::default() };
            judge(&Condition::default(), &now, Duration::from_secs(12)).fault
        };
        let (halted, spinning_on_a_busy_host) = (fault(0, 0, None), fault(1000, 11_000, None));
        assert_eq!([halted, spinning_on_a_busy_host], [Fault::Guest; 2]);
        assert_eq!([fault(50, 11_000, None), fault(0, 0, Some("stopped"))], [Fault::Machine; 2]);

        let blocked = |unblocked| Condition { is_blocked: true, unblocked, ..Condition::default() };
        let after =
            |unblocked| judge(&blocked(7), &blocked(unblocked), Duration::from_secs(12)).fault;
        assert_eq!([after(7), after(8)], [Fault::Machine, Fault::Guest]);
    }
}
