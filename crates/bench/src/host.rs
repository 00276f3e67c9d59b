//! Readings of the whole host.

use std::fs::read_to_string;
use std::time::Duration;

use anyhow::{Context, Result};

/// Longer than a node puts off any of its background work.
const DEFERRED_WORK: Duration = Duration::from_millis(600);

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
pub fn free_mib() -> Result<f64> {
    let sum = |file, key| -> Result<f64> {
        let text = read_to_string(file)?;
        let values = text.lines().filter_map(|line| line.trim_start().strip_prefix(key));
        Ok(values.filter_map(|rest| rest.split_whitespace().next()?.parse::<f64>().ok()).sum())
    };
    Ok((sum("/proc/meminfo", "MemFree:")? + sum("/proc/zoneinfo", "count:")? * 4.0) / 1024.0)
}
