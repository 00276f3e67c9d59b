//! The guest's figures, for `GET /metrics` and the journal.

use std::cell::Cell;
use std::io;

use coppice_protocol::envd::Metrics;

use crate::accounts::read_text;

/// Clock ticks since boot, over all CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Ticks {
    busy: u64,
    total: u64,
}

#[derive(Default)]
pub struct Meter {
    previous: Cell<Ticks>,
}

impl Meter {
    pub fn read(&self) -> io::Result<Metrics> {
        let (stat, memory) = (read_text("proc/stat"), read_text("proc/meminfo"));
        let disk = rustix::fs::statvfs("/")?;
        let now = ticks(&stat);
        let before = self.previous.replace(now);
        let busy = now.busy.saturating_sub(before.busy) as f64;
        let total = now.total.saturating_sub(before.total).max(1) as f64;
        let mem_total = meminfo(&memory, "MemTotal");
        let mem_used = mem_total.saturating_sub(meminfo(&memory, "MemAvailable"));
        let cpus = stat.lines().skip(1).filter(|line| line.starts_with("cpu"));
        Ok(Metrics {
            ts: jiff::Timestamp::now().as_second(),
            cpu_count: cpus.map(|_| 1).sum(),
            cpu_used_pct: (10_000.0 * busy / total).round() / 100.0,
            mem_total,
            mem_used,
            mem_cache: meminfo(&memory, "Cached"),
            mem_total_mib: mem_total >> 20,
            mem_used_mib: mem_used >> 20,
            disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            disk_total: disk.f_blocks * disk.f_frsize,
        })
    }
}

fn ticks(stat: &str) -> Ticks {
    // user, nice, system, idle, iowait, irq, softirq, steal
    let fields = stat.split_whitespace().skip(1).take(8).flat_map(str::parse::<u64>);
    fields.enumerate().fold(Ticks::default(), |sum, (index, count)| Ticks {
        busy: sum.busy + if matches!(index, 3 | 4) { 0 } else { count },
        total: sum.total + count,
    })
}

/// One figure of `/proc/meminfo`, in bytes.
pub fn meminfo(text: &str, name: &str) -> u64 {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.and_then(|value| value.split_whitespace().next()?.parse::<u64>().ok()).unwrap_or(0) << 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_tables_are_read() {
        assert_eq!(ticks("cpu  1 2 3 40 50 6 7 8 9 9\ncpu0 1"), Ticks { busy: 27, total: 117 });
        assert_eq!(meminfo("SwapCached: 1 kB\nCached:    2 kB\n", "Cached"), 2048);
    }
}
