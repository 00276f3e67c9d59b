//! The governor's task: it reads the host and the VMs, asks the policy, and starts its steps.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coppice_model::Error;
use coppice_protocol::error_chain;
use coppice_protocol::memory::{Hibernate, NodeMemory, Pressure};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Governor;
use super::policy::{Reading, Step};
use super::survey::Tracked;

/// How often every VM is read when there is no pressure, and when there is.
const CALM_SURVEY: Duration = Duration::from_secs(5);
const TENSE_SURVEY: Duration = Duration::from_secs(1);
/// The host is read again before its guests could have filled it, at this rate for each core.
const FILL_MIB_PER_SECOND: u64 = 1024;
const SHORTEST_REST: Duration = Duration::from_millis(40);

/// It never returns.
pub(super) async fn keep_governing(governor: Arc<Governor>) {
    let (capacity, (tracked, steps, surveyed, braked)) =
        (governor.launcher.capacity.clone(), Default::default());
    let mut run = Run { governor, tracked, steps, surveyed, braked };
    loop {
        let rest = run.round();
        // However many ask, the rounds stay few.
        tokio::time::sleep(SHORTEST_REST).await;
        tokio::select! {
            biased;
            () = run.note_results() => {}
            () = tokio::time::sleep(rest.saturating_sub(SHORTEST_REST)) => {}
            () = capacity.queue.asked.notified() => {}
        }
    }
}

struct Run {
    governor: Arc<Governor>,
    tracked: HashMap<String, Tracked>,
    /// Each ends with its sandbox, and whether it was taken.
    steps: JoinSet<Option<(String, Step, bool)>>,
    surveyed: Option<Instant>,
    braked: Option<Instant>,
}

impl Run {
    /// Returns how long the next round can wait.
    fn round(&mut self) -> Duration {
        let launcher = self.governor.launcher.clone();
        let (capacity, engine) = (&launcher.capacity, launcher.host.engine());
        let Some(host) = super::gauge::read(launcher.jailer.cgroups.as_ref(), launcher.tasks.cores)
        else {
            return CALM_SURVEY;
        };
        let (rules, (reserved_mib, waiting)) = (self.governor.rules(), capacity.queue.demand());
        let is_eager = rules.hibernate == Hibernate::Always && rules.hibernate_after_seconds < 10;
        let interval = match capacity.memory.borrow().pressure {
            _ if host.available_mib < host.unit_mib() => Duration::ZERO,
            Pressure::None if !is_eager => CALM_SURVEY,
            _ => TENSE_SURVEY,
        };
        let is_surveyed = self.surveyed.is_none_or(|at| at.elapsed() >= interval);
        if is_surveyed {
            self.survey();
        }

        let (ids, guests): (Vec<_>, _) =
            self.tracked.iter().map(|(id, tracked)| (id.clone(), tracked.guest())).unzip();
        let (reports_free_pages, overhead_mib) =
            (engine.reports_free_pages(), engine.overhead_mib());
        let reading = Reading {
            reserved_mib,
            waiting,
            reports_free_pages,
            overhead_mib,
            guests,
            since_brake_ms: self.braked.and_then(|at| at.elapsed().as_millis().try_into().ok()),
            ..host
        };
        let private_bytes = reading.guests.iter().map(|guest| u64::from(guest.private_mib) << 20);
        capacity.guests_bytes.store(private_bytes.sum(), Relaxed);
        let plan = super::policy::decide(&rules, &reading);
        capacity.queue.allow(plan.starts, plan.cost_mib);
        let (&Reading { total_mib, available_mib, .. }, pressure) = (&reading, plan.pressure);
        if pressure == Pressure::Brake {
            self.braked = Some(Instant::now());
        }
        let latest =
            NodeMemory { total_mib, available_mib, pressure, waiting, ..NodeMemory::default() };
        if capacity.memory.send_replace(latest).pressure != pressure {
            tracing::debug!(available_mib, waiting, ?pressure, "memory pressure");
        }
        // Steps are chosen from fresh figures only.
        if is_surveyed {
            tracing::trace!("reading {}", serde_json::json!(reading));
            for (index, step) in plan.steps {
                self.start(&ids[index], step);
            }
        }

        let margin = u64::from(available_mib.saturating_sub(reading.unit_mib()));
        let millis = margin * 1000 / (FILL_MIB_PER_SECOND * launcher.tasks.cores as u64);
        let due = self.surveyed.map_or(interval, |at| interval.saturating_sub(at.elapsed()));
        Duration::from_millis(millis).min(due)
    }

    fn survey(&mut self) {
        self.surveyed = Some(Instant::now());
        let mut before = std::mem::take(&mut self.tracked);
        for status in self.governor.sandboxes.services.table.awake() {
            let id = status.record.id.clone();
            let known = before.remove(&id);
            let peak_mib = known.as_ref().map_or(0, |known| known.peak_mib);
            let known = known.filter(|known| known.is_current(&status));
            let Some(mut tracked) = known.or_else(|| Tracked::new(status)) else { continue };
            tracked.peak_mib = peak_mib;
            let was_hog = tracked.is_hog;
            let must_uncache = tracked.measure(self.governor.launcher.host.engine().overhead_mib());
            let is_hog = Some(tracked.is_hog).filter(|&is_hog| is_hog != was_hog);
            if must_uncache || is_hog.is_some() {
                let upkeep = super::relief::maintain(
                    self.governor.sandboxes.clone(),
                    tracked.status.clone(),
                    must_uncache,
                    is_hog,
                );
                self.steps.spawn(async { upkeep.await.ok().and(None) });
            }
            self.tracked.insert(id, tracked);
        }
        // A VM that is being replaced still counts, since its memory is on its way back.
        self.tracked.extend(before.into_iter().filter(|(_, tracked)| tracked.is_in_hand()));
    }

    fn start(&mut self, id: &str, step: Step) {
        let Some(tracked) = self.tracked.get_mut(id) else { return };
        tracked.begin(step);
        let (governor, status, link) =
            (self.governor.clone(), tracked.status.clone(), tracked.link.clone());
        self.steps.spawn(async move {
            let (sandbox, result) =
                (&status.record.id, super::relief::take(&governor, &status, &link, step).await);
            // Its guest may be unwilling, or have ended meanwhile.
            let is_usual = step < Step::Hibernate
                || matches!(result, Ok(_) | Err(Error::NotFound(_) | Error::Conflict(_)));
            let result = result.map_err(|error| error_chain(&error));
            match is_usual {
                true => tracing::debug!(sandbox, ?step, ?result, "memory step"),
                false => tracing::warn!(sandbox, ?step, ?result, "cannot free memory"),
            }
            Some((sandbox.clone(), step, result.unwrap_or(false)))
        });
    }

    /// Notes how steps end. It never returns.
    async fn note_results(&mut self) {
        while let Some(ended) = self.steps.join_next().await {
            if let Ok(Some((id, step, was_taken))) = ended {
                self.tracked.entry(id).and_modify(|tracked| tracked.finish(step, was_taken));
            }
        }
        std::future::pending().await
    }
}
