//! Tells the node what happens in the guest, as it happens.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use coppice_protocol::control::Event;
use futures_util::stream::{self, Stream};
use tokio::io::Interest;
use tokio::sync::Notify;
use tokio::task::spawn_local;

use crate::metrics::Meter;

/// Of events that wait for a node that is down.
const MAX_WAITING: usize = 1024;
const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
/// With less than this free, ext4 may already refuse writes.
const NEARLY_FULL: u64 = 1 << 20;

#[derive(Default)]
pub struct Journal {
    pub meter: Meter,
    waiting: RefCell<VecDeque<Vec<u8>>>,
    /// Counts readers. Only the latest gets events.
    reader: Cell<u64>,
    changed: Notify,
    is_full: Cell<bool>,
    is_sampling: Cell<bool>,
}

impl Journal {
    pub fn new() -> Rc<Self> {
        let journal = Rc::new(Self::default());
        spawn_local(journal.clone().watch_memory());
        journal
    }

    pub fn note(&self, event: &Event) {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.len() == MAX_WAITING {
            waiting.pop_front();
        }
        waiting.extend(serde_json::to_vec(event).map(|line| [&line[..], b"\n"].concat()));
        self.changed.notify_waiters();
    }

    /// Forgets what belongs to the VM that this one was captured from.
    pub fn clear(&self) {
        self.waiting.take();
        self.is_full.take();
    }

    pub fn follow(self: &Rc<Self>) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        self.reader.update(|count| count + 1);
        self.changed.notify_waiters();
        stream::unfold((self.clone(), self.reader.get()), async |(journal, reader)| {
            while journal.reader.get() == reader {
                let lines = Vec::from(journal.waiting.take()).concat();
                if !lines.is_empty() {
                    return Some((Ok(lines.into()), (journal, reader)));
                }
                journal.changed.notified().await;
            }
            None
        })
    }

    pub fn check_disk(&self) {
        let free = rustix::fs::statvfs("/").map(|disk| disk.f_bavail * disk.f_frsize);
        let is_full = free.is_ok_and(|free| free < NEARLY_FULL);
        if !self.is_full.replace(is_full) && is_full {
            self.note(&Event::DiskFull);
        }
    }

    /// Takes samples while `is_busy`. An idle guest sets no timer.
    pub fn sample_while(self: &Rc<Self>, is_busy: impl Fn() -> bool + 'static) {
        if self.is_sampling.replace(true) {
            return;
        }
        let journal = self.clone();
        spawn_local(async move {
            loop {
                tokio::time::sleep(SAMPLE_INTERVAL).await;
                if !is_busy() {
                    return journal.is_sampling.set(false);
                }
                journal.check_disk();
                if let Ok(metrics) = journal.meter.read() {
                    journal.note(&Event::Metrics(metrics));
                }
            }
        });
    }

    /// The kernel counts a kill in its victim's cgroup, whichever limit was met.
    async fn watch_memory(self: Rc<Self>) -> io::Result<()> {
        let file = File::open(format!("{}/memory.events", crate::boot::reserve::CGROUP))?;
        let file = crate::poll::register(file.into(), Interest::PRIORITY)?;
        let (mut seen, mut buffer) = (0, [0; 256]);
        loop {
            file.ready(Interest::PRIORITY).await?.clear_ready();
            let len = rustix::io::pread(&file, &mut buffer, 0)?;
            let text = String::from_utf8_lossy(&buffer[..len]);
            let kills = text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
            if let Some(kills) = kills.filter(|&kills: &u32| kills > seen) {
                self.note(&Event::OomKill { count: kills - seen });
                seen = kills;
            }
        }
    }
}
