//! Keeps the host from running out of memory or disk space. `docs/memory.md` says how, and what
//! guests notice.

mod admission;
mod disk;
mod gauge;
mod policy;
mod relief;
mod rounds;
mod survey;

pub(crate) use admission::Ticket;
pub use policy::Rules;

use std::time::{Duration, Instant};

use coppice_protocol::memory::{NodeMemory, Pressure};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use self::admission::Admission;
use self::disk::DiskGovernor;
use crate::error::{Context, Error, Result};
use crate::node::Node;

/// How long a guest stands still for the brake, and a build waits for memory.
const STALL_LIMIT: Duration = Duration::from_secs(30);
const BUILD_LIMIT: Duration = Duration::from_secs(1800);

pub(crate) struct Governor {
    rules: Mutex<Rules>,
    admission: Admission,
    hibernations: Semaphore,
    disk: DiskGovernor,
    /// The latest reading. It has no counts of sandboxes.
    latest: watch::Sender<NodeMemory>,
}

impl Governor {
    pub(crate) fn new(rules: Rules, cores: usize) -> Self {
        let (hibernations, latest) = (Semaphore::new(cores), watch::Sender::default());
        let (admission, disk) = (Admission::new(), DiskGovernor::default());
        Self { rules: rules.into(), admission, hibernations, disk, latest }
    }

    fn rules(&self) -> Rules {
        *self.rules.lock()
    }

    /// Whether a copy of this much could bring the host near its end.
    pub(crate) fn is_short_of(&self, mib: u32) -> bool {
        let latest = self.latest.borrow();
        latest.pressure > Pressure::None
            || (1..mib.saturating_mul(4)).contains(&latest.available_mib)
    }

    /// Whether there is memory for what nobody has asked for yet.
    pub(crate) fn is_at_ease(&self) -> bool {
        self.latest.borrow().pressure == Pressure::None && self.admission.is_clear()
    }

    /// Returns when the brake is off, or after a limit.
    pub(crate) async fn released(&self) {
        let mut latest = self.latest.subscribe();
        let released = latest.wait_for(|latest| latest.pressure < Pressure::Brake);
        let _ = tokio::time::timeout(STALL_LIMIT, released).await;
    }

    /// A hibernated sandbox is in the middle of its episode, so it goes first and is never refused.
    pub(crate) async fn room_to_wake(&self) -> Ticket {
        self.released().await;
        self.admission.force()
    }
}

impl Node {
    /// Whether a start would neither have to wait for memory nor lack disk space.
    pub fn has_room(&self) -> bool {
        self.governor.admission.is_clear() && self.disk_refusal().is_none()
    }

    /// Waits for the memory that a new VM needs, for a request that came at `asked`. It fails at
    /// once if the disk is nearly full.
    pub(crate) async fn room(&self, owner: &str, asked: Instant) -> Result<Ticket> {
        self.ensure_disk_room()?;
        self.room_by(owner, asked + self.queue_time()).await
    }

    /// A paused sandbox has its place on the disk already, so a nearly full one does not stop it.
    pub(crate) async fn room_to_resume(&self, owner: &str) -> Result<Ticket> {
        self.ensure_above_last_reserve("a resume")?;
        self.room_by(owner, Instant::now() + self.queue_time()).await
    }

    fn queue_time(&self) -> Duration {
        Duration::from_secs(self.config.queue_seconds.into())
    }

    /// Builds take their turns together, as if they were one more owner.
    pub(crate) async fn room_to_build(&self) -> Result<Ticket> {
        self.ensure_disk_room()?;
        self.room_by("", Instant::now() + BUILD_LIMIT).await
    }

    async fn room_by(&self, owner: &str, deadline: Instant) -> Result<Ticket> {
        let turn = self.governor.admission.enter(owner, deadline);
        self.until_closing(async { turn.await.ok_or(Error::Full) }).await
    }

    /// Replaces the rules that the node was opened with, and the limit on its VMs' memory.
    pub fn govern(&self, rules: Rules, limit_mib: Option<u32>) -> Result<()> {
        let bytes = limit_mib.map(|mib| u64::from(mib) << 20);
        match &self.jailer.cgroups {
            Some(cgroups) => cgroups.limit_memory(bytes).step("limit the VMs' memory")?,
            None if bytes.is_none() => {}
            None => return Err(Error::Invalid("a memory limit needs cgroups".into())),
        }
        *self.governor.rules.lock() = rules;
        self.governor.admission.asked.notify_one();
        Ok(())
    }

    pub fn memory(&self) -> NodeMemory {
        let mut memory = self.governor.latest.borrow().clone();
        (memory.warm, memory.spares) = (self.pool.warm.len(), self.pool.spares.len());
        for status in self.table.all() {
            memory.hibernated += u32::from(status.record.is_hibernated());
            memory.awake += u32::from(status.meter.is_some());
            if !status.record.is_paused() {
                memory.allocated_mib += u64::from(status.record.manifest.machine.memory_mib);
            }
        }
        memory
    }
}
