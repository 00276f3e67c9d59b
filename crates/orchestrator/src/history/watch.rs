//! Follows what one sandbox's guest reports. All of it is untrusted, and bounded.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use coppice_protocol::control::{self, Event as Reported};
use coppice_protocol::envd::Metrics;
use coppice_protocol::records::{Event, Metric};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::History;
use crate::guest;
use crate::link::Link;

/// For each sandbox, since the node started. A command makes two reports.
const MAX_REPORTS: u32 = 40_000;
const MAX_REFUSALS: u32 = 2000;
/// An hour of work.
const MAX_SAMPLES: usize = 720;
const MAX_LINE: usize = 16 << 10;
/// A guest that reports without pause gets only so much of the node's time.
const BURST: usize = 256;
const REST: Duration = Duration::from_millis(50);

pub(crate) struct Watch {
    sandbox: String,
    history: Arc<History>,
    reports: AtomicU32,
    refusals: AtomicU32,
    pub(super) samples: Mutex<VecDeque<Metric>>,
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

    pub(crate) fn refused(&self, target: String) {
        self.note(&self.refusals, MAX_REFUSALS, Event::Refused { target });
    }

    fn note(&self, count: &AtomicU32, most: u32, event: Event) {
        let next = |count: u32| (count <= most).then_some(count + 1);
        if let Ok(before) = count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next) {
            self.history.note(&self.sandbox, if before < most { event } else { Event::Truncated });
        }
    }

    pub(super) fn sample(&self, metrics: &Metrics) {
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

    /// Reads `stream`, or asks for one if the VM was adopted.
    pub(crate) async fn follow(
        self: Arc<Self>,
        link: Arc<Link>,
        stream: Option<Incoming>,
    ) -> Option<()> {
        let stream = match stream {
            Some(stream) => stream,
            None => {
                link.control(guest::get(control::EVENTS_ROUTE, "").ok()?).await.ok()?.into_body()
            }
        };
        let bytes = StreamReader::new(stream.into_data_stream().map_err(std::io::Error::other));
        let mut lines =
            FramedRead::with_capacity(bytes, LinesCodec::new_with_max_length(MAX_LINE), 512);
        loop {
            for _ in 0..BURST {
                // A newer envd may report what this node does not know.
                if let Ok(reported) = serde_json::from_str(&lines.next().await?.ok()?) {
                    self.take(reported);
                }
            }
            tokio::time::sleep(REST).await;
        }
    }

    fn take(&self, reported: Reported) {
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
