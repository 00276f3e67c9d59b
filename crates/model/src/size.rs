//! How large a sandbox may be.

use std::ops::RangeInclusive;

use coppice_vmm::Machine;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const CONTAINER_MIB: u64 = 4096;

pub fn host_mib() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram.saturating_mul(host.mem_unit.into()) >> 20
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub cpus: u32,
    pub memory_mib: u32,
    /// Free space, on top of what the image holds.
    pub disk_mib: u64,
}

impl Size {
    pub const DEFAULT: Self = Self { cpus: 2, memory_mib: 1024, disk_mib: 20 << 10 };

    /// The VM of a container whose processes may use `limit` bytes, on a node with this default.
    ///
    /// Programs that are written for Docker expect the host's memory, and a guest costs only what it
    /// uses. The limit itself is a cgroup's, so most containers can share one generic guest.
    pub fn for_container(self, limit: Option<u64>) -> Self {
        // The guest's kernel and envd take some of it.
        let needed =
            limit.map_or(0, |bytes| ((bytes >> 20) * 33 / 32 + 160).next_multiple_of(1024));
        let mib = needed.max(CONTAINER_MIB).min(host_mib()).try_into().unwrap_or(u32::MAX);
        Self { memory_mib: self.memory_mib.max(mib), ..self }
    }

    pub fn check(&self) -> Result<()> {
        let host_mib = host_mib();
        let within = |what, value, range: RangeInclusive<u64>, unit| {
            let (least, most) = (range.start(), range.end());
            let refusal = || format!("{what} must be from {least} to {most}{unit}, not {value}");
            range.contains(&value).then_some(()).ok_or_else(|| Error::Invalid(refusal()))
        };
        within("the CPU count (cpuCount)", self.cpus.into(), 1..=32, "")?;
        within("memory (memoryMB)", self.memory_mib.into(), 128..=host_mib, " MiB on this host")?;
        within("free disk space (diskSizeMB)", self.disk_mib, 64..=1 << 20, " MiB")
    }
}

/// What is absent stays as the template has it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u64>,
}

impl Wanted {
    pub fn or(self, other: Size) -> Size {
        Size {
            cpus: self.cpus.unwrap_or(other.cpus),
            memory_mib: self.memory_mib.unwrap_or(other.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(other.disk_mib),
        }
    }

    /// `machine` with these CPUs and this memory, if the host can have that.
    pub fn machine(self, machine: Machine) -> Result<Machine> {
        let Machine { cpus, memory_mib, .. } = machine;
        let size = self.or(Size { cpus, memory_mib, ..Size::DEFAULT });
        if self.cpus.is_some() || self.memory_mib.is_some() || self.disk_mib.is_some() {
            size.check()?;
        }
        Ok(Machine { cpus: size.cpus, memory_mib: size.memory_mib, ..machine })
    }
}
