//! What the cgroup of commands has counted.

use coppice_protocol::container::Stats;
use rustix::time::{ClockId, clock_gettime};

use crate::accounts::read_text;
use crate::boot::reserve::CGROUP;

/// The number that follows `name` in one of its files, or 0.
pub fn field(file: &str, name: &str) -> u64 {
    let text = read_text(format!("{CGROUP}/{file}"));
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap_or(0)
}

pub fn oom_kills() -> u64 {
    field("memory.events", "oom_kill ")
}

pub fn read() -> Stats {
    let traffic = |name| {
        read_text(format!("sys/class/net/eth0/statistics/{name}")).trim().parse().unwrap_or(0)
    };
    let uptime = std::time::Duration::try_from(clock_gettime(ClockId::Monotonic));
    Stats {
        cpus: rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count().into()),
        uptime_nanos: uptime.unwrap_or_default().as_nanos().try_into().unwrap_or(0),
        cpu_nanos: field("cpu.stat", "usage_usec ") * 1000,
        memory_bytes: field("memory.current", ""),
        inactive_file_bytes: field("memory.stat", "inactive_file "),
        memory_limit: field("memory.max", ""),
        pids: field("pids.current", ""),
        received_bytes: traffic("rx_bytes"),
        sent_bytes: traffic("tx_bytes"),
    }
}
