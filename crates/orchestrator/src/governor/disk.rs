//! Keeps the host's disk from filling. `docs/memory.md` says how, and what guests notice.
//!
//! The block daemon makes a disk that floods wait, so nothing here has to be quick. This side
//! refuses new work, frees what it can, and ends the sandbox that caused a shortage.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use coppice_blockd::DiskUsage;
use coppice_layers::Space;
use coppice_protocol::error_chain;
use coppice_protocol::records::Event;
use tokio::task::JoinSet;

use crate::error::{Error, Result};
use crate::instance::Instance;
use crate::merge::LEAST_FREED;
use crate::node::Node;
use crate::parts::disk_name;
use crate::record::Phase;
use crate::table::Status;

const ROUND: Duration = Duration::from_secs(1);
/// How often the block daemon is asked while there is room.
const CALM_SURVEY: Duration = Duration::from_secs(10);
/// How long a disk waits before its sandbox may be ended, and how long the space of one that was
/// ended gets to come back before the next.
const GRACE: Duration = Duration::from_secs(5);
/// At most one part in this many of the file system is kept for pauses.
const PAUSE_SHARE: u64 = 8;

#[derive(Default)]
pub(super) struct DiskGovernor {
    /// The private memory of all guests, which is about what pausing them all would write.
    pub(super) guests_bytes: AtomicU64,
    waiting: AtomicU64,
    evictions: AtomicU64,
}

/// The file system of the data folder.
pub struct NodeDisk {
    pub total_bytes: u64,
    pub available_bytes: u64,
    /// New work is refused while less than this is available.
    pub reserved_bytes: u64,
    /// Disks whose writes wait for space.
    pub waiting: u64,
    /// VMs that were ended for filling it, since the node started.
    pub evictions: u64,
}

#[derive(Clone, Copy)]
struct Reading {
    space: Space,
    kept_for_pauses: u64,
}

impl Reading {
    fn low_mark(self) -> u64 {
        self.space.low_mark(self.kept_for_pauses)
    }

    /// New work stops a unit above the low mark, so that it never makes a guest wait.
    fn reserved(self) -> u64 {
        self.low_mark() + self.space.unit()
    }

    fn is_short(self) -> bool {
        self.space.available < self.reserved()
    }

    fn refusal(self, what: &str, needed: u64) -> Option<String> {
        let (available, needed_mib) = (self.space.available >> 20, needed.div_ceil(1 << 20));
        (self.space.available < needed).then(|| {
            format!(
                "the host's disk is nearly full: {available} MiB of space is left, and {what} \
                 needs {needed_mib} MiB; try again, or remove sandboxes, snapshots or volumes"
            )
        })
    }
}

impl Node {
    /// A file system that cannot be measured reads as empty, and so has no marks.
    fn read_disk(&self) -> Reading {
        let space = Space::of(self.store.dir.path()).unwrap_or_default();
        let guests = self.governor.disk.guests_bytes.load(Relaxed);
        Reading { space, kept_for_pauses: guests.min(space.total / PAUSE_SHARE) }
    }

    pub fn disk(&self) -> NodeDisk {
        let (reading, governor) = (self.read_disk(), &self.governor.disk);
        NodeDisk {
            total_bytes: reading.space.total,
            available_bytes: reading.space.available,
            reserved_bytes: reading.reserved(),
            waiting: governor.waiting.load(Relaxed),
            evictions: governor.evictions.load(Relaxed),
        }
    }

    /// Why the disk has no room for new sandboxes, snapshots, pulls and builds, if it has none.
    pub fn disk_refusal(&self) -> Option<String> {
        let reading = self.read_disk();
        reading.refusal("new work", reading.reserved())
    }

    pub(crate) fn ensure_disk_room(&self) -> Result<()> {
        self.disk_refusal().map_or(Ok(()), |why| Err(Error::DiskFull(why)))
    }

    /// Pauses and resumes may use the room that new work may not. Only the last reserve stops
    /// them, with a margin for the writes that a guest has in flight.
    pub(super) fn ensure_above_last_reserve(&self, what: &str) -> Result<()> {
        let reading = self.read_disk();
        let needed = reading.space.unit() + reading.space.unit() / 4;
        reading.refusal(what, needed).map_or(Ok(()), |why| Err(Error::DiskFull(why)))
    }

    /// Lets a guest's writes through for a capture. Neither its flush nor its VMM's stop can end
    /// while a write waits, so this fails if there is no room to give.
    pub(crate) async fn room_to_capture(&self, instance: &Instance) -> Result<()> {
        self.ensure_above_last_reserve("saving a sandbox")?;
        let reading = self.read_disk();
        if reading.space.available < reading.low_mark() + instance.manifest.machine.memory_bytes() {
            for disk in &instance.disks {
                // An older block daemon refuses this, and makes no write wait.
                let _ = disk.favour().await;
            }
        }
        Ok(())
    }

    /// It never returns.
    pub(super) async fn keep_governing_disk(self: Arc<Self>) {
        let mut run = Run {
            node: self,
            surveyed: (Instant::now(), 0),
            waits: HashMap::new(),
            evicted: HashSet::new(),
            evicted_at: None,
            compactions: JoinSet::new(),
        };
        loop {
            run.round().await;
            tokio::time::sleep(ROUND).await;
        }
    }

    /// The sandbox that has this disk. A build's disk has none.
    fn holder_of(&self, disk: &DiskUsage) -> Option<Status> {
        self.table.awake().into_iter().find(|status| has_disk(status, disk))
    }
}

fn has_disk(status: &Status, disk: &DiskUsage) -> bool {
    let Phase::Running { vm, .. } = &status.record.phase else { return false };
    disk.name.starts_with(vm)
        && (0..=status.record.manifest.drives.len()).any(|it| disk_name(vm, it) == disk.name)
}

struct Run {
    node: Arc<Node>,
    /// When the block daemon was last asked, and what it was told to keep for pauses.
    surveyed: (Instant, u64),
    /// The disks that wait, by name: since when, and their sandbox's ID.
    waits: HashMap<String, (Instant, Option<String>)>,
    /// Those of them whose VM is being ended.
    evicted: HashSet<String>,
    evicted_at: Option<Instant>,
    compactions: JoinSet<()>,
}

impl Run {
    async fn round(&mut self) {
        let node = self.node.clone();
        let reading = node.read_disk();
        node.store.dir.keep_free(reading.reserved());
        if reading.is_short() {
            let lacking = reading.reserved() + reading.space.unit() - reading.space.available;
            if let Err(error) = node.store.shed_cache(lacking).await {
                tracing::warn!(error = error_chain(&error), "cannot shrink the cache");
            }
        }
        let (at, told) = self.surveyed;
        let is_due = reading.is_short()
            || !self.waits.is_empty()
            || told.abs_diff(reading.kept_for_pauses) > reading.space.unit() / 4
            || at.elapsed() >= CALM_SURVEY;
        if !is_due {
            return;
        }
        self.surveyed = (Instant::now(), reading.kept_for_pauses);
        // An older block daemon refuses this, until the node is drained.
        let Ok(disks) = node.blockd.usage(reading.kept_for_pauses).await else { return };
        self.compact(&disks);
        let waiting: Vec<_> = disks.into_iter().filter(|disk| disk.is_waiting).collect();
        self.note_waits(&waiting);
        if self.evicted_at.is_none_or(|at| at.elapsed() >= GRACE) {
            let writers: Vec<_> = waiting.iter().map(|disk| self.writer(disk)).collect();
            if let Some(index) = culprit(node.read_disk(), &writers) {
                self.evict(&waiting[index], &waiting).await;
            }
        }
    }

    /// Has sandboxes that discarded much sealed data merge it out of their layers.
    fn compact(&mut self, disks: &[DiskUsage]) {
        while self.compactions.try_join_next().is_some() {}
        // A sandbox that is slow to get to it must not be asked over and over.
        if !self.compactions.is_empty() {
            return;
        }
        let wasteful = disks.iter().filter(|it| it.hidden_bytes >= LEAST_FREED && !it.is_waiting);
        for status in wasteful.filter_map(|disk| self.node.holder_of(disk)) {
            let node = self.node.clone();
            self.compactions.spawn(async move {
                let compact = status.ask(&node, |sandbox| Box::pin(sandbox.compact()));
                if let Ok(Err(error)) = tokio::time::timeout(3 * CALM_SURVEY, compact).await {
                    let (sandbox, error) = (&status.record.id, error_chain(&error));
                    tracing::debug!(sandbox, error, "cannot compact a disk");
                }
            });
        }
    }

    fn note_waits(&mut self, waiting: &[DiskUsage]) {
        let (node, mut before) = (&self.node, std::mem::take(&mut self.waits));
        node.governor.disk.waiting.store(waiting.len() as u64, Relaxed);
        for disk in waiting {
            let wait = before.remove(&disk.name).unwrap_or_else(|| {
                let sandbox = node.holder_of(disk).map(|status| status.record.id.clone());
                tracing::warn!(
                    sandbox,
                    disk = disk.name,
                    "the host's disk is nearly full: writes wait"
                );
                sandbox.iter().for_each(|id| node.history.note(id, Event::HostDiskFull));
                (Instant::now(), sandbox)
            });
            self.waits.insert(disk.name.clone(), wait);
        }
        for (name, (since, sandbox)) in before {
            self.evicted.remove(&name);
            let ms = since.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
            sandbox.iter().for_each(|id| node.history.note(id, Event::Stalled { ms }));
        }
    }

    fn writer(&self, disk: &DiskUsage) -> Writer {
        Writer {
            stored_bytes: disk.stored_bytes,
            recent_bytes: disk.recent_bytes,
            waited: self.waits.get(&disk.name).map_or(Duration::ZERO, |(since, _)| since.elapsed()),
            is_evicted: self.evicted.contains(&disk.name),
        }
    }

    /// Ends the VM that has `disk`. It does not go through the sandbox's task, which may itself be
    /// held up by the write that waits.
    async fn evict(&mut self, disk: &DiskUsage, waiting: &[DiskUsage]) {
        let (node, mib) = (&self.node, disk.stored_bytes >> 20);
        let reason = format!("the host's disk was nearly full, and it had written {mib} MiB to it");
        let holder = node.holder_of(disk);
        tracing::warn!(disk = disk.name, mib, "ending the VM that fills the host's disk");
        node.governor.disk.evictions.fetch_add(1, Relaxed);
        self.evicted.insert(disk.name.clone());
        self.evicted_at = Some(Instant::now());
        node.blockd.give_up(disk, &reason);
        let Some((switch, status)) = holder.and_then(|it| Some((it.switch.clone()?, it))) else {
            return;
        };
        // The kill comes first, so that the guest never learns of the writes that now fail.
        switch.kill();
        for disk in waiting.iter().filter(|disk| has_disk(&status, disk)) {
            // The sandbox's task may have released the disk already.
            let _ = node.blockd.stop_waiting(disk).await;
        }
    }
}

/// A disk whose writes wait.
#[derive(Clone, Copy)]
struct Writer {
    stored_bytes: u64,
    recent_bytes: u64,
    waited: Duration,
    is_evicted: bool,
}

/// The one to end, if any: of the large ones, that which has lately written most.
///
/// Nobody is ended for a shortage that would be there without these writers, as when another
/// program has filled the disk. They wait until there is room again.
fn culprit(reading: Reading, writers: &[Writer]) -> Option<usize> {
    let lacking = reading.low_mark().saturating_sub(reading.space.available);
    let (evicted, large): (Vec<_>, Vec<_>) = (writers.iter().enumerate())
        .filter(|(_, writer)| writer.stored_bytes >= reading.space.unit())
        .partition(|(_, writer)| writer.is_evicted);
    let stored =
        |some: &[(usize, &Writer)]| some.iter().map(|(_, it)| it.stored_bytes).sum::<u64>();
    let lacking = lacking.saturating_sub(stored(&evicted));
    let &(index, worst) = large.iter().max_by_key(|(_, writer)| writer.recent_bytes)?;
    ((1..=stored(&large)).contains(&lacking) && worst.waited >= GRACE).then_some(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A unit is 100 MiB here, and so the low mark 500 MiB.
    fn pick(available_mib: u64, writers: &[Writer]) -> Option<usize> {
        let space = Space { total: 3200 << 20, available: available_mib << 20 };
        culprit(Reading { space, kept_for_pauses: 200 << 20 }, writers)
    }

    fn writer(stored_mib: u64, recent_mib: u64) -> Writer {
        let (stored_bytes, recent_bytes) = (stored_mib << 20, recent_mib << 20);
        Writer { stored_bytes, recent_bytes, waited: GRACE, is_evicted: false }
    }

    #[test]
    fn the_one_that_floods_is_ended_and_not_one_that_is_only_large() {
        assert_eq!(pick(400, &[writer(1500, 20), writer(600, 600), writer(5, 5)]), Some(1));
    }

    #[test]
    fn many_that_fill_the_disk_together_are_ended_one_at_a_time() {
        assert_eq!(pick(150, &[writer(150, 140), writer(150, 150), writer(150, 100)]), Some(1));
    }

    #[test]
    fn nobody_is_ended_for_what_others_have_stored() {
        assert_eq!(
            pick(0, &[writer(300, 300), writer(99, 99), writer(99, 99), writer(9, 9)]),
            None
        );
        assert_eq!(pick(490, &[writer(99, 99)]), None);
        assert_eq!(pick(500, &[writer(900, 900)]), None);
    }

    #[test]
    fn nobody_is_ended_in_place_of_the_worst_or_while_its_space_is_coming_back() {
        let (worst, other) = (writer(900, 900), writer(300, 300));
        assert_eq!(pick(400, &[Writer { waited: ROUND, ..worst }, other]), None);
        assert_eq!(pick(400, &[Writer { is_evicted: true, ..worst }, other]), None);
    }
}
