//! Follows what one sandbox's guest reports. All of it is untrusted, and bounded.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use coppice_machine::Observer;
use coppice_protocol::control::Event as Reported;
use coppice_protocol::envd::Metrics;
use coppice_protocol::records::{Event, Metric};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::History;

/// For each sandbox, since the node started. A command makes two reports.
const MAX_REPORTS: u32 = 40_000;
const MAX_REFUSALS: u32 = 2000;
/// An hour of work.
const MAX_SAMPLES: usize = 720;

pub(crate) struct Watch {
    sandbox: String,
    history: Arc<History>,
    reports: AtomicU32,
    refusals: AtomicU32,
    pub(crate) samples: Mutex<VecDeque<Metric>>,
}

impl Watch {
    pub(crate) fn new(sandbox: &str, history: &Arc<History>) -> Arc<Self> {
        let (reports, refusals, samples) = Default::default();
        Arc::new(Self {
            sandbox: sandbox.to_owned(),
            history: history.clone(),
            reports,
            refusals,
            samples,
        })
    }

    fn note(&self, count: &AtomicU32, most: u32, event: Event) {
        let next = |count: u32| (count <= most).then_some(count + 1);
        if let Ok(before) = count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next) {
            self.history.note(&self.sandbox, if before < most { event } else { Event::Truncated });
        }
    }

    pub(crate) fn sample(&self, metrics: &Metrics) {
        let &Metrics {
            cpu_count,
            cpu_used_pct,
            mem_used,
            mem_total,
            mem_cache,
            disk_used,
            disk_total,
            ..
        } = metrics;
        let timestamp_unix = Timestamp::now().as_second();
        let timestamp = Timestamp::from_second(timestamp_unix).unwrap_or_default();
        let mut samples = self.samples.lock();
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Metric {
            timestamp,
            timestamp_unix,
            cpu_count,
            cpu_used_pct,
            mem_used,
            mem_total,
            mem_cache,
            disk_used,
            disk_total,
        });
    }
}

impl Observer for Watch {
    fn refused(&self, target: String) {
        self.note(&self.refusals, MAX_REFUSALS, Event::Refused { target });
    }

    fn report(&self, reported: Reported) {
        let event = match reported {
            Reported::Started { pid, command, user } => Event::CommandStarted {
                pid,
                command: format!("{command:.2000}"),
                user: format!("{user:.64}"),
            },
            Reported::Ended { pid, code, status, millis, late } => Event::CommandEnded {
                pid,
                exit_code: code,
                status: format!("{status:.64}"),
                duration_ms: millis,
                timed_out: late,
            },
            Reported::OomKill { count } => Event::OomKill { count },
            Reported::DiskFull => Event::DiskFull,
            Reported::Metrics(metrics) => return self.sample(&metrics),
        };
        self.note(&self.reports, MAX_REPORTS, event);
    }
}
