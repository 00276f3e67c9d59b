//! Readings of the whole host.

use std::fs::read_to_string;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// Longer than a node puts off any of its background work.
const DEFERRED_WORK: Duration = Duration::from_millis(600);

/// The kernel starts to evict cached pages well before nothing is free.
const RESERVE_MIB: f64 = 1024.0;
pub const POLL: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn until(what: &str, is_so: impl Fn() -> bool) -> Result<()> {
    let start = Instant::now();
    while !is_so() {
        ensure!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

/// Waits until the CPUs are nearly idle, or for five seconds.
pub async fn settle() -> Result<()> {
    tokio::time::sleep(DEFERRED_WORK).await;
    for _ in 0..25 {
        let (busy, all) = cpu_ticks()?;
        tokio::time::sleep(Duration::from_millis(200)).await;
        let (busy_now, all_now) = cpu_ticks()?;
        if busy_now.saturating_sub(busy) * 5 <= all_now.saturating_sub(all) {
            break;
        }
    }
    Ok(())
}

/// The CPU time that the whole host has used, in milliseconds.
pub fn busy_ms() -> Result<f64> {
    Ok(cpu_ticks()?.0 as f64 * 1e3 / rustix::param::clock_ticks_per_second() as f64)
}

/// Ticks that were not idle, and all ticks. A ublk server at rest counts as waiting for I/O, so
/// that is idle too.
fn cpu_ticks() -> Result<(u64, u64)> {
    let stat = read_to_string("/proc/stat")?;
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).take(8).flat_map(str::parse).collect();
    let all: u64 = ticks.iter().sum();
    Ok((all - ticks.get(3..5).context("/proc/stat is short")?.iter().sum::<u64>(), all))
}

/// MiB that nothing uses, not even the page cache or the kernel. Free pages on the CPUs' own
/// lists are missing from `MemFree`, and vary by tens of MiB.
fn free_mib() -> Result<f64> {
    let sum = |file, key| -> Result<f64> {
        let text = read_to_string(file)?;
        let values = text.lines().filter_map(|line| line.trim_start().strip_prefix(key));
        Ok(values.filter_map(|rest| rest.split_whitespace().next()?.parse::<f64>().ok()).sum())
    };
    Ok((sum("/proc/meminfo", "MemFree:")? + sum("/proc/zoneinfo", "count:")? * 4.0) / 1024.0)
}

pub fn drop_page_cache() -> Result<()> {
    rustix::fs::sync();
    std::fs::write("/proc/sys/vm/drop_caches", "1").context("cannot drop the page cache")
}

/// Measures how much more of the host's memory is in use.
pub struct Gauge(f64);

impl Gauge {
    pub fn start(expected_mib: f64) -> Result<Self> {
        // Or sandboxes would take their memory from the page cache, and seem to cost nothing.
        let (free, needed) = (free_mib()?, RESERVE_MIB + expected_mib);
        ensure!(free > needed, "measuring memory needs {needed} MiB free: drop the page cache");
        Ok(Self(free))
    }

    pub fn change_mib(&self) -> Result<f64> {
        Ok(self.0 - free_mib()?)
    }

    pub fn growth_mib(&self) -> Result<f64> {
        let growth = self.change_mib()?;
        ensure!(growth > 0.0, "another program freed memory during the measure: use a quiet host");
        Ok(growth)
    }
}

/// The CPU time of this process, which is the node, and of the block daemon that serves `layers`.
pub fn own_cpu(layers: &Path) -> Result<Duration> {
    let is_daemon = |process: &std::path::PathBuf| {
        let line = read_to_string(process.join("cmdline")).unwrap_or_default();
        line.split('\0').any(|word| Path::new(word) == layers)
    };
    let daemons = std::fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(is_daemon);
    let mut hundredths = 0;
    for process in daemons.chain(["/proc/self".into()]) {
        let stat = read_to_string(process.join("stat"))?;
        let fields = stat.rsplit_once(") ").context("a process has no name")?.1.split(' ');
        hundredths += fields.skip(11).take(2).flat_map(str::parse::<u64>).sum::<u64>();
    }
    Ok(Duration::from_millis(10 * hundredths))
}
