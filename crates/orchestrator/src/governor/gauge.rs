//! How much memory the host, and the cgroups above the VMs, have left.

use std::fs::read_to_string;

use coppice_vmm::{Cgroups, Room};

use super::policy::Reading;

pub(super) fn mib(bytes: u64) -> u32 {
    u32::try_from(bytes >> 20).unwrap_or(u32::MAX)
}

/// The bound that has least left. `None` if the kernel does not say.
pub(super) fn read(cgroups: Option<&Cgroups>, cores: usize) -> Option<Reading> {
    let info = read_to_string("/proc/meminfo").ok()?;
    let bytes = |key| {
        let value = info.lines().find_map(|line| line.strip_prefix(key))?;
        Some(value.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    };
    let host = Room { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? };
    let rooms = cgroups.into_iter().flat_map(Cgroups::rooms);
    let room = rooms.chain([host]).min_by_key(|room| room.available)?;
    Some(Reading {
        total_mib: mib(room.total),
        available_mib: mib(room.available),
        thrashing_percent: thrashing_percent().unwrap_or(0),
        cores: cores.try_into().ok()?,
        ..Reading::default()
    })
}

/// Pages that VMs have mapped count as available, so only this shows a host that evicts them.
fn thrashing_percent() -> Option<u32> {
    let pressure = read_to_string("/proc/pressure/memory").ok()?;
    pressure.split_once("full avg10=")?.1.split_once('.')?.0.parse().ok()
}
