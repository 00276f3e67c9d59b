//! Keeps enough of the guest back for envd to answer while commands exhaust the rest.

use std::fs::{self, File};
use std::io;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::accounts::read_text;
use crate::metrics::meminfo;
use crate::{Result, Step};

pub const CGROUP: &str = "sys/fs/cgroup/commands";
const RESERVED_MEMORY: u64 = 24 << 20;
const RESERVED_TASKS: u64 = 256;

/// Puts the calling thread ahead of all others. What it starts does not inherit that.
pub fn prefer_this_thread() -> Result<()> {
    let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the parameter is a valid structure, which the call only reads.
    if unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }) } < 0
    {
        return Err(io::Error::last_os_error()).step("set the scheduling policy");
    }
    rustix::process::setpriority_process(None, -20).step("raise the priority")
}

/// Sets the limits that commands inherit, to those of Docker and of the hosts that it runs on.
pub fn raise_limits() -> Result<()> {
    // Some programs close every descriptor up to the soft limit, so that one stays moderate.
    let files = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };
    setrlimit(Resource::Nofile, files).step("raise the limit on open files")?;
    // The cgroup of commands limits their number.
    let unlimited = Rlimit { current: None, maximum: None };
    setrlimit(Resource::Nproc, unlimited).step("lift the limit on processes")?;
    for (name, value) in [
        ("fs/file-max", "9223372036854775807"),
        ("vm/max_map_count", "1048576"),
        ("net/ipv4/ip_unprivileged_port_start", "0"),
        ("fs/inotify/max_user_instances", "1024"),
        ("fs/inotify/max_user_watches", "524288"),
        ("net/ipv4/ping_group_range", "0 2147483647"),
    ] {
        fs::write(format!("proc/sys/{name}"), value).step(format_args!("set {name}"))?;
    }
    Ok(())
}

/// Settings that a kernel of the user's own may lack.
pub fn tune() {
    for (file, value) in [
        // Each command is a session, so a fork bomb gets one share of the CPU, as does the next command.
        ("proc/sys/kernel/sched_autogroup_enabled", "1"),
        // Free memory goes back to the host in pieces of 32 KiB rather than 2 MiB...
        ("sys/module/page_reporting/parameters/page_reporting_order", "3"),
        // ...and little of it waits on the CPUs' own lists, where it is never reported.
        ("proc/sys/vm/percpu_pagelist_high_fraction", "100000"),
    ] {
        let _ = fs::write(file, value);
    }
}

/// Makes the cgroup of all commands, and returns the file through which they join it.
pub fn make_cgroup() -> Result<File> {
    let make = || {
        fs::write("sys/fs/cgroup/cgroup.subtree_control", "+memory +pids")?;
        fs::create_dir(CGROUP)?;
        let limit = |name, total: u64, reserve: u64| {
            fs::write(format!("{CGROUP}/{name}"), (total - reserve.min(total / 4)).to_string())
        };
        let memory = meminfo(&read_text("proc/meminfo"), "MemAvailable");
        limit("memory.max", memory, RESERVED_MEMORY)?;
        // Swap is for the node to use. A command that outgrows the guest ends, with or without it.
        let _ = fs::write(format!("{CGROUP}/memory.swap.max"), "0");
        let kernel = |name| {
            let text = read_text(format!("proc/sys/kernel/{name}"));
            text.trim().parse::<u64>().map_err(io::Error::other)
        };
        limit("pids.max", kernel("threads-max")?.min(kernel("pid_max")?), RESERVED_TASKS)?;
        File::options().write(true).open(format!("{CGROUP}/cgroup.procs"))
    };
    make().step("make the cgroup of commands")
}
