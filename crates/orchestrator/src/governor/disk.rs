//! Keeps the host's disk from filling. `docs/memory.md` says how, and what guests notice.
//!
//! The block daemon makes a disk that floods wait, so nothing here has to be quick. This side
//! refuses new work, frees what it can, and ends the sandbox that caused a shortage.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coppice_blockd::DiskUsage;
use coppice_machine::{DiskReading, Launcher, disk_name};
use coppice_protocol::error_chain;
use coppice_protocol::records::Event;
use coppice_store::LEAST_FREED;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Governor;
use crate::request::Command;
use crate::table::Status;

const ROUND: Duration = Duration::from_secs(1);
/// How often the block daemon is asked while there is room.
const CALM_SURVEY: Duration = Duration::from_secs(10);
/// How long a disk waits before its sandbox may be ended, and how long the space of one that was
/// ended gets to come back before the next.
const GRACE: Duration = Duration::from_secs(5);

/// It never returns.
pub(super) async fn keep_governing(governor: Arc<Governor>) {
    let (waits, evicted, evicted_at, compactions) = Default::default();
    let mut run =
        Run { governor, surveyed: (Instant::now(), 0), waits, evicted, evicted_at, compactions };
    loop {
        run.round().await;
        tokio::time::sleep(ROUND).await;
    }
}

impl Governor {
    /// The sandbox that has this disk. A build's disk has none.
    fn holder_of(&self, disk: &DiskUsage) -> Option<Status> {
        self.sandboxes.services.table.awake().into_iter().find(|status| has_disk(status, disk))
    }
}

fn has_disk(status: &Status, disk: &DiskUsage) -> bool {
    let Some(vm) = status.record.vm() else { return false };
    disk.name.starts_with(vm)
        && (0..=status.record.manifest.drives.len()).any(|it| disk_name(vm, it) == disk.name)
}

struct Run {
    governor: Arc<Governor>,
    /// When the block daemon was last asked, and what it was told to keep for pauses.
    surveyed: (Instant, u64),
    /// The disks that wait, by name: since when.
    waits: HashMap<String, Instant>,
    /// Those of them whose VM is being ended.
    evicted: HashSet<String>,
    evicted_at: Option<Instant>,
    compactions: JoinSet<()>,
}

impl Run {
    async fn round(&mut self) {
        let Launcher { blockd, capacity, store, .. } = &*self.governor.launcher.clone();
        let reading = capacity.disk();
        store.dir.keep_free(reading.reserved());
        if reading.is_short() {
            let lacking = reading.reserved() + reading.space.unit() - reading.space.available;
            if let Err(error) = store.shed_cache(lacking).await {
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
        // The first release's block daemon refuses this, until the node is drained.
        let Ok(disks) = blockd.usage(reading.kept_for_pauses).await else { return };
        self.compact(&disks);
        let waiting: Vec<_> = disks.into_iter().filter(|disk| disk.is_waiting).collect();
        self.note_waits(&waiting);
        if self.evicted_at.is_none_or(|at| at.elapsed() >= GRACE) {
            let writers: Vec<_> = waiting.iter().map(|disk| self.writer(disk)).collect();
            if let Some(index) = culprit(capacity.disk(), &writers) {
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
        for status in wasteful.filter_map(|disk| self.governor.holder_of(disk)) {
            let sandboxes = self.governor.sandboxes.clone();
            self.compactions.spawn(async move {
                let compact = sandboxes.run(&status.record, Command::Compact);
                if let Ok(Err(error)) = tokio::time::timeout(3 * CALM_SURVEY, compact).await {
                    let (sandbox, error) = (&status.record.id, error_chain(&error));
                    tracing::debug!(sandbox, error, "cannot compact a disk");
                }
            });
        }
    }

    fn note_waits(&mut self, waiting: &[DiskUsage]) {
        let (governor, mut before) = (&self.governor, std::mem::take(&mut self.waits));
        governor.waiting_disks.store(waiting.len() as u64, Relaxed);
        for disk in waiting {
            let wait = before.remove(&disk.name).unwrap_or_else(|| {
                let sandbox = governor.holder_of(disk).map(|status| status.record.id.clone());
                tracing::warn!(
                    sandbox,
                    disk = disk.name,
                    "the host's disk is nearly full: writes wait"
                );
                sandbox.iter().for_each(|id| {
                    governor.sandboxes.services.history.note(id, Event::HostDiskFull)
                });
                Instant::now()
            });
            self.waits.insert(disk.name.clone(), wait);
        }
        self.evicted.retain(|name| !before.contains_key(name));
    }

    fn writer(&self, disk: &DiskUsage) -> Writer {
        Writer {
            stored_bytes: disk.stored_bytes,
            recent_bytes: disk.recent_bytes,
            waited: self.waits.get(&disk.name).map_or(Duration::ZERO, Instant::elapsed),
            is_evicted: self.evicted.contains(&disk.name),
        }
    }

    /// Ends the VM that has `disk`. It does not go through the sandbox's task, which may itself be
    /// held up by the write that waits.
    async fn evict(&mut self, disk: &DiskUsage, waiting: &[DiskUsage]) {
        let (governor, mib) = (&self.governor, disk.stored_bytes >> 20);
        let reason = format!("the host's disk was nearly full, and it had written {mib} MiB to it");
        let holder = governor.holder_of(disk);
        tracing::warn!(disk = disk.name, mib, "ending the VM that fills the host's disk");
        governor.evictions.fetch_add(1, Relaxed);
        self.evicted.insert(disk.name.clone());
        self.evicted_at = Some(Instant::now());
        governor.launcher.blockd.give_up(disk, &reason);
        let Some((switch, status)) = holder.and_then(|it| Some((it.switch.clone()?, it))) else {
            return;
        };
        // The kill comes first, so that the guest never learns of the writes that now fail.
        switch.kill();
        for disk in waiting.iter().filter(|disk| has_disk(&status, disk)) {
            // The sandbox's task may have released the disk already.
            let _ = governor.launcher.blockd.stop_waiting(disk).await;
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
fn culprit(reading: DiskReading, writers: &[Writer]) -> Option<usize> {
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
    use coppice_layers::Space;

    use super::*;

    /// A unit is 100 MiB here, and so the low mark 500 MiB.
    fn pick(available_mib: u64, writers: &[Writer]) -> Option<usize> {
        let space = Space { total: 3200 << 20, available: available_mib << 20 };
        culprit(DiskReading { space, kept_for_pauses: 200 << 20 }, writers)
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
