//! Whether the host has the memory and the disk space for more. The governor keeps this up to date.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use coppice_layers::Space;
use coppice_model::{Error, Result};
use coppice_protocol::memory::{NodeMemory, Pressure};
use coppice_store::Store;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::gate::{Gate, Pass};
use crate::queue::{MemoryQueue, Ticket};

/// How long a guest stands still for the brake.
const STALL_LIMIT: Duration = Duration::from_secs(30);
/// At most one part in this many of the file system is kept for pauses.
const PAUSE_SHARE: u64 = 8;

pub struct Capacity {
    pub gate: Gate,
    pub queue: MemoryQueue,
    /// The latest reading. It has no counts of sandboxes.
    pub memory: watch::Sender<NodeMemory>,
    /// The private memory of all guests, which is about what pausing them all would write.
    pub guests_bytes: AtomicU64,
    pub store: Arc<Store>,
}

/// The file system of the data folder.
#[derive(Clone, Copy)]
pub struct DiskReading {
    pub space: Space,
    pub kept_for_pauses: u64,
}

impl DiskReading {
    pub fn low_mark(self) -> u64 {
        self.space.low_mark(self.kept_for_pauses)
    }

    /// New work stops a unit above the low mark, so that it never makes a guest wait.
    pub fn reserved(self) -> u64 {
        self.low_mark() + self.space.unit()
    }

    pub fn is_short(self) -> bool {
        self.space.available < self.reserved()
    }

    fn ensure(self, what: &str, needed: u64) -> Result<()> {
        if self.space.available >= needed {
            return Ok(());
        }
        let (available, needed) = (self.space.available >> 20, needed.div_ceil(1 << 20));
        Err(Error::DiskFull(format!(
            "the host's disk is nearly full: {available} MiB of space is left, and {what} needs \
             {needed} MiB; try again, or remove sandboxes, snapshots or volumes"
        )))
    }
}

impl Capacity {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        let (gate, memory, guests_bytes) = Default::default();
        Arc::new(Self { gate, queue: MemoryQueue::new(), memory, guests_bytes, store })
    }

    /// Fails while the node drains or closes.
    pub fn pass(&self) -> Result<Pass> {
        self.gate.enter().ok_or_else(|| self.store.ownership.refusal())
    }

    /// Whether a start would neither have to wait for memory nor lack disk space.
    pub fn has_room(&self) -> bool {
        self.queue.is_clear() && self.ensure_disk_room().is_ok()
    }

    /// Whether there is room for what nobody has asked for yet.
    pub(crate) fn is_at_ease(&self) -> bool {
        self.memory.borrow().pressure == Pressure::None && self.has_room()
    }

    /// Whether a copy of this much memory could bring the host near its end.
    pub(crate) fn is_short_of(&self, mib: u32) -> bool {
        let latest = self.memory.borrow();
        latest.pressure > Pressure::None
            || (1..mib.saturating_mul(4)).contains(&latest.available_mib)
    }

    /// Returns when the brake is off, or after a limit.
    pub async fn brake_released(&self) {
        let mut latest = self.memory.subscribe();
        let released = latest.wait_for(|latest| latest.pressure < Pressure::Brake);
        let _ = tokio::time::timeout(STALL_LIMIT, released).await;
    }

    /// Waits in `owner`'s line for the memory that a new VM needs.
    pub async fn wait_for_memory(&self, owner: &str, deadline: Instant) -> Result<Ticket> {
        let turn = self.queue.enter(owner, deadline);
        self.store.tasks.until_closing(async { turn.await.ok_or(Error::Full) }).await
    }

    /// A file system that cannot be measured reads as empty, and so has no marks.
    pub fn disk(&self) -> DiskReading {
        let space = Space::of(self.store.dir.path()).unwrap_or_default();
        let guests = self.guests_bytes.load(Relaxed);
        DiskReading { space, kept_for_pauses: guests.min(space.total / PAUSE_SHARE) }
    }

    /// Fails if the disk has no room for new sandboxes, snapshots, pulls and builds.
    pub fn ensure_disk_room(&self) -> Result<()> {
        let reading = self.disk();
        reading.ensure("new work", reading.reserved())
    }

    /// Pauses and resumes may use the room that new work may not. Only the last reserve stops
    /// them, with a margin for the writes that a guest has in flight.
    pub fn ensure_above_last_reserve(&self, what: &str) -> Result<()> {
        let reading = self.disk();
        reading.ensure(what, reading.space.unit() + reading.space.unit() / 4)
    }
}
