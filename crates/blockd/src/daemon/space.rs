//! Shares out the rest of a nearly full file system among the disks.
//!
//! A guest can write faster than the server's governor can look, so this is decided for each write.
//! Below the low mark a disk may grow by a fraction of the room that is still left. One that floods
//! soon has to wait, and always leaves room for those that write little.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use coppice_layers::Space;
use parking_lot::Mutex;

/// In a shortage a disk waits once it has grown by one part in this many of the remaining room.
const SHARE: u64 = 4;
/// How long a favoured disk may instead grow by as much as remains. It covers a guest's flush.
const FAVOUR: Duration = Duration::from_secs(60);
const HALF_LIFE_SECONDS: u64 = 60;

pub struct Gauge {
    folder: PathBuf,
    kept_for_pauses: AtomicU64,
    /// The bytes that may be written before the file system is measured again.
    unchecked: AtomicU64,
    /// Counts the measurements above the low mark, so it stays the same throughout one shortage.
    era: AtomicU64,
}

struct Shortage {
    era: u64,
    /// What is available above the last reserve.
    room: u64,
}

impl Gauge {
    pub fn new(folder: PathBuf) -> Arc<Self> {
        let (kept_for_pauses, unchecked, era) = Default::default();
        Arc::new(Self { folder, kept_for_pauses, unchecked, era })
    }

    pub fn keep_for_pauses(&self, bytes: u64) {
        self.kept_for_pauses.store(bytes, Relaxed);
        self.measure();
    }

    /// The shortage that a write of `bytes` meets, if any.
    fn shortage(&self, bytes: u64) -> Option<Shortage> {
        self.unchecked.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).err()?;
        self.measure()
    }

    /// A file system that cannot be measured counts as having room, until a write finds none.
    fn measure(&self) -> Option<Shortage> {
        let space = Space::of(&self.folder).ok()?;
        let spare = space.available.checked_sub(space.low_mark(self.kept_for_pauses.load(Relaxed)));
        self.unchecked.store(spare.unwrap_or(0).min(space.unit() / 16), Relaxed);
        let era = self.era.fetch_add(spare.is_some().into(), Relaxed);
        let room = space.available.saturating_sub(space.unit());
        spare.is_none().then_some(Shortage { era, room })
    }
}

/// What one disk has taken.
pub struct Share {
    gauge: Arc<Gauge>,
    taken: Mutex<Taken>,
}

struct Taken {
    stored: u64,
    /// The era of the latest shortage that it met, and what it had stored by then.
    before_shortage: Option<(u64, u64)>,
    favoured_until: Option<Instant>,
    recent: u64,
    halved_at: Instant,
}

impl Share {
    pub fn new(gauge: Arc<Gauge>, stored: u64) -> Self {
        let (before_shortage, favoured_until, halved_at) = (None, None, Instant::now());
        let taken = Taken { stored, before_shortage, favoured_until, recent: stored, halved_at };
        Self { gauge, taken: taken.into() }
    }

    /// Whether the disk may grow by `bytes` now.
    pub fn admits(&self, bytes: u64) -> bool {
        let Some(Shortage { era, room }) = self.gauge.shortage(bytes) else { return true };
        let mut taken = self.taken.lock();
        let known = taken.before_shortage.filter(|&(known, _)| known == era);
        let before = known.map_or(taken.stored, |(_, stored)| stored);
        taken.before_shortage = Some((era, before));
        let is_favoured = taken.favoured_until.is_some_and(|until| Instant::now() < until);
        taken.stored.saturating_sub(before) < if is_favoured { room } else { room / SHARE }
    }

    /// Starts its share afresh, and a larger one, so that its guest can flush and be stopped.
    pub fn favour(&self) {
        let mut taken = self.taken.lock();
        (taken.before_shortage, taken.favoured_until) = (None, Some(Instant::now() + FAVOUR));
    }

    /// Takes note of what the disk stores after a change.
    pub fn note(&self, stored: u64) {
        let mut taken = self.taken.lock();
        taken.recent = taken.decayed() + stored.saturating_sub(taken.stored);
        taken.stored = stored;
    }

    pub fn recent_bytes(&self) -> u64 {
        self.taken.lock().decayed()
    }
}

impl Taken {
    fn decayed(&mut self) -> u64 {
        let halvings = self.halved_at.elapsed().as_secs() / HALF_LIFE_SECONDS;
        self.halved_at += Duration::from_secs(halvings * HALF_LIFE_SECONDS);
        self.recent >>= halvings.min(63);
        self.recent
    }
}
