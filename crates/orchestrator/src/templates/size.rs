//! How large a sandbox may be.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub cpus: u32,
    pub memory_mib: u32,
    /// Free space, on top of what the image holds.
    pub disk_mib: u64,
}

impl Size {
    pub const DEFAULT: Self = Self { cpus: 2, memory_mib: 1024, disk_mib: 20 << 10 };

    pub fn check(&self) -> Result<()> {
        let host = rustix::system::sysinfo();
        let host_mib = host.totalram.saturating_mul(host.mem_unit.into()) >> 20;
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
