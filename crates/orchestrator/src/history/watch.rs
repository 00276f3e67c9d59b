//! Follows what one sandbox's guest reports. All of it is untrusted, and bounded.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use coppice_machine::Observer;
use coppice_model::{Record, Result};
use coppice_protocol::container::Status;
use coppice_protocol::control::Event as Reported;
use coppice_protocol::envd::Metrics;
use coppice_protocol::records::{Event, Metric};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::History;

/// For each sandbox, since the node started. A command makes two reports.
const MAX_REPORTS: u32 = 40_000;
const MAX_OUTPUT: usize = 8 << 20;
const MAX_REFUSALS: u32 = 2000;
/// An hour of work.
const MAX_SAMPLES: usize = 720;

/// Of the commands whose ends someone may wait for.
#[derive(Default)]
struct Ends {
    latest: Option<u32>,
    awaited: Option<(u32, Box<dyn FnOnce() + Send>)>,
}

pub(crate) struct Watch {
    sandbox: String,
    history: Arc<History>,
    reports: AtomicU32,
    refusals: AtomicU32,
    transcripts: AtomicU32,
    output_bytes: AtomicUsize,
    ends: Mutex<Ends>,
    pub(crate) samples: Mutex<VecDeque<Metric>>,
    /// What the guest said last of its main process, until the sandbox's task takes it.
    status: Mutex<Option<Box<Status>>>,
    reported: Notify,
    /// Present once a client has followed the sandbox's record.
    followers: Mutex<Option<watch::Sender<Arc<Record>>>>,
}

impl Watch {
    pub(crate) fn new(sandbox: &str, history: &Arc<History>) -> Arc<Self> {
        let (reports, refusals, samples, status, reported, followers) = Default::default();
        Arc::new(Self {
            sandbox: sandbox.to_owned(),
            history: history.clone(),
            reports,
            refusals,
            transcripts: AtomicU32::new(0),
            output_bytes: AtomicUsize::new(0),
            ends: Mutex::default(),
            samples,
            status,
            reported,
            followers,
        })
    }

    /// It loses nothing when it is cancelled.
    pub(crate) async fn next_status(&self) -> Box<Status> {
        loop {
            if let Some(status) = self.status.lock().take() {
                return status;
            }
            self.reported.notified().await;
        }
    }

    /// `current` reads the table, which is written before followers are told.
    pub(crate) fn subscribe(
        &self,
        current: impl FnOnce() -> Result<Arc<Record>>,
    ) -> Result<watch::Receiver<Arc<Record>>> {
        let mut followers = self.followers.lock();
        let record = current()?;
        let sender = followers.get_or_insert_with(|| watch::Sender::new(record.clone()));
        sender.send_if_modified(|known| {
            !Arc::ptr_eq(&std::mem::replace(known, record.clone()), &record)
        });
        Ok(sender.subscribe())
    }

    /// `None` says that the sandbox is no longer in the table.
    pub(crate) fn tell_followers(&self, record: Option<&Arc<Record>>) {
        let mut followers = self.followers.lock();
        followers.take_if(|sender| record.is_none_or(|it| sender.send(it.clone()).is_err()));
    }

    fn note(&self, count: &AtomicU32, most: u32, event: Event) {
        let next = |count: u32| (count <= most).then_some(count + 1);
        if let Ok(before) = count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next) {
            self.history.note(&self.sandbox, if before < most { event } else { Event::Truncated });
        }
    }

    pub(super) fn note_transcript(&self, event: Event) {
        self.note(&self.transcripts, MAX_REPORTS / 2, event);
    }

    /// Calls `then` once the guest has reported the end of a command. A later call takes its place.
    pub(super) fn after_command(&self, pid: u32, then: Box<dyn FnOnce() + Send>) {
        let mut ends = self.ends.lock();
        if ends.latest == Some(pid) { then() } else { ends.awaited = Some((pid, then)) }
    }

    /// Takes the room, if there is that much.
    pub(super) fn has_room_for_output(&self, bytes: usize) -> bool {
        let add = |kept| Some(kept + bytes).filter(|&kept| kept <= MAX_OUTPUT);
        self.output_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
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
        if let Reported::Ended { pid, .. } = reported {
            let mut ends = self.ends.lock();
            ends.latest = Some(pid);
            ends.awaited
                .take_if(|(awaited, _)| *awaited == pid)
                .into_iter()
                .for_each(|(_, then)| then());
        }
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
            Reported::Container(status) => {
                *self.status.lock() = Some(status);
                return self.reported.notify_one();
            }
        };
        self.note(&self.reports, MAX_REPORTS, event);
    }
}
