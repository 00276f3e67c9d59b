//! What to do about memory: a pure function from one reading to one plan.
//!
//! Marks are counted in units of a twentieth of the memory. Each one that the spare memory falls
//! below adds a step to those before it.
//!
//! ```text
//! 5  reclaim     guests that wait drop their file cache and swap out cold memory
//! 4  balloon     their balloons take what is free and has not been reported
//! 3  hibernate   idle sandboxes' VMs end
//! 2  hold        new VMs wait
//! 1  brake       the largest VMs move their memory to disk, while others that work stand still
//! ```

use coppice_protocol::memory::{Hibernate, Pressure};
use serde::{Deserialize, Serialize};

/// Below this much, a step costs a guest more than it gains the host.
const WORTH_MIB: u32 = 16;
const WORTH_SQUEEZING_MIB: u32 = 32;
/// A guest that has been quiet for this long has no warm cache, whatever the pressure.
const COLD_MS: u64 = 8000;
/// The memory that one step frees takes a moment to reach the host.
const BETWEEN_STEPS_MS: u64 = 3000;
/// How long a guest that has refused a step is left alone.
const AFTER_REFUSAL_MS: u64 = 15_000;
/// What the brake frees is for the guests that it stopped, which will take some of it back.
const AFTER_BRAKE_MS: u64 = 15_000;
/// A host whose tasks all wait for memory this much is evicting pages that are in use.
const THRASHING_PERCENT: u32 = 10;
/// On a large host a unit is what its guests can fill in a quarter of a second, so that the brake
/// has the time to notice them and stop them.
const MIB_FOR_EACH_CORE: u32 = 256;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rules {
    /// Whether guests are asked for memory.
    pub reclaim: bool,
    pub hibernate: Hibernate,
    pub hibernate_after_seconds: u32,
}

/// What may be done to one VM. The first three leave it running, and each frees more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    Trim,
    PageOut,
    Balloon,
    Hibernate,
    Stall,
    Spill,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Reading {
    pub(crate) total_mib: u32,
    pub(crate) available_mib: u32,
    pub(crate) thrashing_percent: u32,
    pub(crate) cores: u32,
    /// What VMs that have just started are yet to take.
    pub(crate) reserved_mib: u32,
    pub(crate) since_brake_ms: Option<u64>,
    /// Starts that are held back.
    pub(crate) waiting: u32,
    pub(crate) reports_free_pages: bool,
    /// Of a VMM, apart from its guest.
    pub(crate) overhead_mib: u32,
    pub(crate) guests: Vec<Guest>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Guest {
    /// What it holds that is neither shared nor evictable.
    pub(crate) private_mib: u32,
    /// The most that this has been, in any VM since its sandbox was last paused or hibernated.
    pub(crate) peak_mib: u32,
    /// The least that this has been since `done`.
    pub(crate) floor_mib: u32,
    /// How long it has used next to no CPU.
    pub(crate) quiet_ms: u64,
    /// How long no request to it has been open.
    pub(crate) unused_ms: u64,
    /// The latest of the first three steps that it took.
    pub(crate) done: Option<Step>,
    /// Since any step began, or one of those ended.
    pub(crate) since_step_ms: Option<u64>,
    pub(crate) since_refusal_ms: Option<u64>,
    /// Since it was found to have processes.
    pub(crate) since_kept_awake_ms: Option<u64>,
    pub(crate) since_failed_spill_ms: Option<u64>,
    /// The strongest step under way.
    pub(crate) under_way: Option<Step>,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) pressure: Pressure,
    /// By index in [`Reading::guests`].
    pub(crate) steps: Vec<(usize, Step)>,
    /// What a new VM is expected to take, and how many may start.
    pub(crate) cost_mib: u32,
    pub(crate) starts: u32,
}

impl Reading {
    pub(crate) fn unit_mib(&self) -> u32 {
        (self.total_mib / 20).clamp(64, (self.cores * MIB_FOR_EACH_CORE).max(4096))
    }
}

fn has_passed(since_ms: Option<u64>, ms: u64) -> bool {
    since_ms.is_none_or(|since| since >= ms)
}

impl Guest {
    fn may_hibernate(&self, rules: &Rules) -> bool {
        self.quiet_ms.min(self.unused_ms)
            >= (u64::from(rules.hibernate_after_seconds) * 1000).max(1)
            && has_passed(self.since_kept_awake_ms, AFTER_REFUSAL_MS)
    }

    /// The next step that would leave it running, if one would help.
    fn squeeze(&self, reading: &Reading, pressure: Pressure) -> Option<Step> {
        let is_ready = self.quiet_ms > 0
            && has_passed(self.since_step_ms, BETWEEN_STEPS_MS)
            && has_passed(self.since_refusal_ms, AFTER_REFUSAL_MS);
        let has_grown = self.private_mib >= self.floor_mib + WORTH_MIB;
        let is_large = self.private_mib >= WORTH_SQUEEZING_MIB;
        match self.done.filter(|_| !has_grown) {
            _ if !is_ready => None,
            None | Some(Step::Trim) if is_large && pressure >= Pressure::Reclaim => {
                Some(Step::PageOut)
            }
            Some(Step::PageOut) if is_large && pressure >= Pressure::Balloon => Some(Step::Balloon),
            None if has_grown && reading.reports_free_pages => {
                (self.quiet_ms >= COLD_MS || pressure >= Pressure::Reclaim).then_some(Step::Trim)
            }
            _ => None,
        }
    }
}

pub(crate) fn decide(rules: &Rules, reading: &Reading) -> Plan {
    let Reading { guests, overhead_mib, .. } = reading;
    let (unit, available) = (i64::from(reading.unit_mib()), i64::from(reading.available_mib));
    let held: u64 = guests.iter().map(|guest| u64::from(guest.peak_mib)).sum();
    let usual = u32::try_from(held / guests.len().max(1) as u64).unwrap_or(u32::MAX);
    // One large guest must not make every start look too large for the room between two marks.
    let usual = usual.clamp(WORTH_SQUEEZING_MIB, 2 * reading.unit_mib());
    let cost_mib = usual + overhead_mib;
    // On a crowded host a guest may take long to reach its size.
    let at_work = guests.iter().filter(|guest| guest.quiet_ms == 0);
    let growth: i64 = at_work.map(|guest| i64::from(usual.saturating_sub(guest.private_mib))).sum();
    let free = available - i64::from(reading.reserved_mib) - growth;
    let spare = free - i64::from(reading.waiting) * i64::from(cost_mib);
    let pressure = match spare / unit {
        _ if available < unit => Pressure::Brake,
        _ if !has_passed(reading.since_brake_ms, AFTER_BRAKE_MS) => Pressure::Hold,
        ..2 => Pressure::Hold,
        2 => Pressure::Hibernate,
        _ if reading.thrashing_percent >= THRASHING_PERCENT => Pressure::Hibernate,
        3 => Pressure::Balloon,
        4 => Pressure::Reclaim,
        _ => Pressure::None,
    };

    let mut order: Vec<_> = (0..guests.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(guests[index].private_mib));
    let steps = match pressure {
        Pressure::Brake => brake(guests, &order, 3 * unit - available),
        _ => Vec::new(),
    };
    let steps = relieve(rules, reading, &order, pressure, (5 * unit - spare).max(unit), steps);

    let mut starts = u32::try_from((free - 2 * unit) / i64::from(cost_mib)).unwrap_or(0);
    if !has_passed(reading.since_brake_ms, AFTER_BRAKE_MS) {
        starts = 0;
    }
    // A node that holds nothing can free nothing, so waiting would not help.
    if guests.is_empty() && reading.reserved_mib == 0 && pressure < Pressure::Brake {
        starts = starts.max(1);
    }
    Plan { pressure, steps, cost_mib, starts }
}

/// Adds steps that guests do not notice, largest guest first, until they should free `lacking_mib`.
fn relieve(
    rules: &Rules,
    reading: &Reading,
    order: &[usize],
    pressure: Pressure,
    mut lacking_mib: i64,
    mut steps: Vec<(usize, Step)>,
) -> Vec<(usize, Step)> {
    let gain = |guest: &Guest| i64::from(guest.private_mib + reading.overhead_mib);
    // A guest that drags its step out must not keep the others from being asked.
    let in_hand = reading.guests.iter().filter(|guest| {
        guest.under_way.is_some() && !has_passed(guest.since_step_ms, AFTER_REFUSAL_MS)
    });
    lacking_mib -= in_hand.map(gain).sum::<i64>();
    let braked: std::collections::HashSet<_> = steps.iter().map(|&(index, _)| index).collect();
    for &index in order {
        let guest = &reading.guests[index];
        let pressure = if lacking_mib > 0 { pressure } else { Pressure::None };
        let hibernates = match rules.hibernate {
            Hibernate::Never => false,
            Hibernate::Pressure => pressure >= Pressure::Hibernate,
            Hibernate::Always => true,
        };
        let step = match hibernates && guest.may_hibernate(rules) {
            _ if guest.under_way.is_some() || braked.contains(&index) => None,
            true => Some(Step::Hibernate),
            false => guest.squeeze(reading, pressure).filter(|_| rules.reclaim),
        };
        if let Some(step) = step {
            lacking_mib -= gain(guest);
            steps.push((index, step));
        }
    }
    steps
}

/// The last resort, which needs no help from any guest. Without it one of them would be killed.
fn brake(guests: &[Guest], order: &[usize], mut lacking_mib: i64) -> Vec<(usize, Step)> {
    let is_leaving = |guest: &&Guest| guest.under_way == Some(Step::Spill);
    lacking_mib -=
        guests.iter().filter(is_leaving).map(|it| i64::from(it.private_mib)).sum::<i64>();
    let (mut steps, mut others) = (Vec::new(), Vec::new());
    for (index, guest) in order.iter().map(|&index| (index, &guests[index])) {
        if is_leaving(&guest) {
            continue;
        }
        let may_spill = has_passed(guest.since_failed_spill_ms, AFTER_REFUSAL_MS);
        if lacking_mib > 0 && guest.private_mib >= WORTH_MIB && may_spill {
            lacking_mib -= i64::from(guest.private_mib);
            steps.push((index, Step::Spill));
        } else if guest.quiet_ms == 0 && guest.under_way != Some(Step::Stall) {
            others.push((index, Step::Stall));
        }
    }
    // Standing still helps only while memory is on its way back.
    if !steps.is_empty() || guests.iter().any(|guest| is_leaving(&guest)) {
        steps.extend(others);
    }
    steps
}

#[cfg(test)]
mod tests;
