//! Frees memory when the node asks. The guest itself sets no timer for that, and a busy one refuses.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::spawn_blocking;

use crate::accounts::read_text;
use crate::boot::Guest;
use crate::container::keep_alive;
use crate::metrics::meminfo;
use crate::process::Command;

/// A guest that goes back to work waits for at most this much to be written.
const STEP: u64 = 16 << 20;
/// One part in this many of a cgroup's memory stays: the most recently used.
const KEPT: u64 = 16;

/// Whether anything but envd and the kernel's own threads is there, asleep or not. Processes that
/// only keep the container of `main` alive do not count.
pub fn has_work(main: Option<&Command>) -> bool {
    const KERNEL_THREAD: u64 = 0x20_0000;
    let newest = || read_text("proc/loadavg").rsplit(' ').next().map(str::to_owned);
    let (before, Ok(entries)) = (newest(), fs::read_dir("proc")) else { return true };
    let pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_idle = |pid: u32| {
        let stat = read_text(format!("proc/{pid}/stat"));
        // A process that has just ended counts too: it may have left a child that is not listed.
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.splitn(8, ' ').collect();
        let [state, _, _, session, _, _, flags, _] = fields[..] else { return None };
        let is_kept = |main: &Command| match state {
            // A keep-alive reaps no orphan. One that had forked meanwhile shows in `newest`.
            "Z" => newest() == before,
            "S" => session.parse() == Ok(main.pid.as_raw_pid()) && keep_alive::is_one(pid, main),
            _ => false,
        };
        Some(flags.parse::<u64>().ok()? & KERNEL_THREAD != 0 || main.is_some_and(is_kept))
    };
    pids.filter(|&pid| pid != 1).any(|pid| is_idle(pid) != Some(true))
}

/// Fails if something besides this thread wants a CPU at each of a few looks.
async fn ensure_idle() -> io::Result<()> {
    for _ in 0..4 {
        if read_text("proc/loadavg").split(' ').nth(3).is_some_and(|it| it.starts_with("1/")) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    Err(io::Error::new(io::ErrorKind::ResourceBusy, "the guest is busy"))
}

/// Drops the file cache that no process maps.
///
/// Reclaim by age would take the mapped pages of the template's own programs first. Those are the
/// oldest, and cost the host nothing, since all of the template's sandboxes share them.
pub async fn trim() -> io::Result<()> {
    ensure_idle().await?;
    crate::sync::sync(vec!["/".into()]).await?;
    spawn_blocking(|| {
        // 3 drops the caches. The 4 before it stops the kernel from logging each drop.
        ["4", "3"].into_iter().try_for_each(|what| fs::write("proc/sys/vm/drop_caches", what))
    })
    .await?
}

/// Has the kernel reclaim from each cgroup, coldest pages first, with swap for what is no file's.
pub async fn page_out(guest: &Guest) -> io::Result<()> {
    ensure_idle().await?;
    let memory = read_text("proc/meminfo");
    let anonymous = meminfo(&memory, "Active(anon)") + meminfo(&memory, "Inactive(anon)");
    let swap = guest.image.get().and_then(|image| image.swap.clone());
    if let Some(swap) = swap.filter(|_| anonymous >= STEP) {
        spawn_blocking(move || swap.provide(anonymous)).await??;
        // envd is in the root, and stays in memory.
        for cgroup in fs::read_dir("sys/fs/cgroup")?.flatten() {
            shrink(cgroup.path()).await?;
        }
    }
    trim().await
}

async fn shrink(cgroup: PathBuf) -> io::Result<()> {
    let used = || read_text(cgroup.join("memory.current")).trim().parse::<u64>().unwrap_or(0);
    let (goal, mut least, mut failures) = ((used() / KEPT).max(STEP / 4), u64::MAX, 0);
    // A page is freed by the round after the one that wrote it.
    while used() > goal && failures < 4 {
        ensure_idle().await?;
        let (path, bytes) = (cgroup.clone(), used().saturating_sub(goal).min(STEP));
        spawn_blocking(move || reclaim(&path, bytes)).await?;
        failures = if used() + STEP / 16 < least { 0 } else { failures + 1 };
        least = least.min(used());
        tokio::time::sleep(Duration::from_millis(100) * failures).await;
    }
    Ok(())
}

/// The kernel fails a request that it has met in part, so only the cgroup's size tells the result.
fn reclaim(cgroup: &Path, bytes: u64) {
    static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = ALONE.lock();
    let (limit, request) = (cgroup.join("memory.swap.max"), cgroup.join("memory.reclaim"));
    let usual = read_text(&limit);
    let _ = fs::write(&limit, "max").and_then(|()| fs::write(request, bytes.to_string()));
    let _ = fs::write(limit, usual);
}
