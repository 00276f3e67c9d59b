//! What the governor remembers of each VM between its readings.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::Link;
use coppice_vmm::Meter;
use tokio::time::Instant;

use super::gauge::mib;
use super::policy::{Guest, Step};
use crate::table::Status;

/// A guest is quiet over a window in which it used at most one part in this many of a core.
const QUIET: u32 = 8;
/// On a crowded host a busy guest gets less than that, so one that used more than this part must
/// also have waited for a core for under half the window. That takes longer to find out.
const STILL: u32 = 100;
/// It is a hog from a window in which it used the first percentage until one under the second.
const HOG: (u32, u32) = (70, 30);
const SMALL_MIB: u32 = 16;
const LONGEST_UNREAD: Duration = Duration::from_secs(60);
const SHORTEST_WINDOW: Duration = Duration::from_millis(900);
/// The longest that a guest which is never quiet keeps second copies in the page cache.
const UNCACHE_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct Tracked {
    pub(super) status: Status,
    pub(super) link: Arc<Link>,
    meter: Meter,
    /// Its CPU time, and when that was read.
    cpu: (Duration, Instant),
    /// Its time in the queue for a core, and when that was read.
    stalled: (Duration, Instant),
    quiet_since: Option<Instant>,
    pub(super) is_hog: bool,
    private_mib: u32,
    /// When that was read.
    read: Instant,
    pub(super) peak_mib: u32,
    floor_mib: u32,
    done: Option<Step>,
    stepped: Option<Instant>,
    refused: Option<Instant>,
    kept_awake: Option<Instant>,
    failed_spill: Option<Instant>,
    under_way: Vec<Step>,
    /// Since when it may have brought memory layers into the page cache.
    stirred: Option<Instant>,
}

impl Tracked {
    /// `None` for a sandbox that has no VM.
    pub(super) fn new(status: Status) -> Option<Self> {
        let (link, meter, now) = (status.link.clone()?, status.meter?, Instant::now());
        Some(Self {
            cpu: (meter.cpu()?, now),
            stalled: (meter.stalled(), now),
            stirred: Some(now),
            status,
            link,
            meter,
            quiet_since: None,
            is_hog: false,
            private_mib: 0,
            read: now.checked_sub(2 * LONGEST_UNREAD).unwrap_or(now),
            peak_mib: 0,
            floor_mib: 0,
            done: None,
            stepped: None,
            refused: None,
            kept_awake: None,
            failed_spill: None,
            under_way: Vec::new(),
        })
    }

    /// Reads its VMM, and says whether its memory layers should now leave the page cache.
    pub(super) fn measure(&mut self, overhead_mib: u32) -> bool {
        let (Some(cpu), (used, since), now) = (self.meter.cpu(), self.cpu, Instant::now()) else {
            return false;
        };
        let (used, window) = (cpu.saturating_sub(used), now - since);
        // Most VMs are small and do nothing, and so cannot have grown much.
        if used * STILL > window
            || self.private_mib > SMALL_MIB
            || self.read.elapsed() > LONGEST_UNREAD
        {
            self.private_mib =
                self.meter.private_bytes().map_or(0, mib).saturating_sub(overhead_mib);
            self.floor_mib = self.floor_mib.min(self.private_mib);
            (self.peak_mib, self.read) = (self.peak_mib.max(self.private_mib), now);
        }
        // What a step costs is not the guest's own work, and a guest that stands still is not quiet.
        if window < SHORTEST_WINDOW || !self.under_way.is_empty() {
            return false;
        }
        self.cpu = (cpu, now);
        self.is_hog = used * 100 >= window * if self.is_hog { HOG.1 } else { HOG.0 };
        if used * STILL <= window {
            // It has hardly waited either.
            self.stalled.1 = now;
        }
        let is_quiet = used * STILL <= window || (!self.is_starved() && used * QUIET <= window);
        self.quiet_since = self.quiet_since.or(Some(since)).filter(|_| is_quiet);
        if !is_quiet || self.link.unused_for().is_some_and(|time| time < window) {
            self.stirred.get_or_insert(now);
        }
        self.stirred.take_if(|since| is_quiet || since.elapsed() > UNCACHE_INTERVAL).is_some()
    }

    fn is_starved(&mut self) -> bool {
        let reading = (self.meter.stalled(), Instant::now());
        let (before, since) = std::mem::replace(&mut self.stalled, reading);
        reading.0.saturating_sub(before) * 2 > reading.1 - since
    }

    pub(super) fn is_in_hand(&self) -> bool {
        !self.under_way.is_empty()
    }

    pub(super) fn is_current(&self, status: &Status) -> bool {
        status.meter == Some(self.meter)
    }

    pub(super) fn begin(&mut self, step: Step) {
        self.under_way.push(step);
        self.stepped = Some(Instant::now());
    }

    pub(super) fn finish(&mut self, step: Step, was_taken: bool) {
        let now = Instant::now();
        self.under_way.retain(|&other| other != step);
        self.cpu = (self.meter.cpu().unwrap_or_default(), now);
        self.stalled = (self.meter.stalled(), now);
        self.stirred.get_or_insert(now);
        match step {
            Step::Hibernate => self.kept_awake = Some(now),
            Step::Spill if !was_taken => self.failed_spill = Some(now),
            Step::Stall | Step::Spill => {}
            _ if was_taken => {
                (self.done, self.stepped, self.floor_mib) =
                    (Some(step), Some(now), self.private_mib);
            }
            _ => self.refused = Some(now),
        }
    }

    pub(super) fn guest(&self) -> Guest {
        let ms = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        let since = |at: Option<Instant>| at.map(|at| ms(at.elapsed()));
        Guest {
            private_mib: self.private_mib,
            peak_mib: self.peak_mib,
            floor_mib: self.floor_mib,
            since_failed_spill_ms: since(self.failed_spill),
            quiet_ms: self.quiet_since.map_or(0, |since| ms(self.cpu.1 - since)),
            unused_ms: self.link.unused_for().map_or(0, ms),
            done: self.done,
            since_step_ms: since(self.stepped),
            since_refusal_ms: since(self.refused),
            since_kept_awake_ms: since(self.kept_awake),
            under_way: self.under_way.iter().copied().max(),
        }
    }
}
