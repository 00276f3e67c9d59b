//! What a VMM takes of its host, as the host's kernel counts it. A guest cannot forge it.

use std::fs;
use std::time::Duration;

use rustix::process::Pid;

/// Reads one VMM. Its readings are `None` once that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meter(pub Pid);

impl Meter {
    /// Its resident memory that is no file's, and so is neither shared nor evictable.
    pub fn private_bytes(self) -> Option<u64> {
        let statm = fs::read_to_string(format!("/proc/{}/statm", self.0.as_raw_pid())).ok()?;
        let mut pages = statm.split(' ').skip(1).map(|field| field.parse::<u64>().ok());
        let (resident, shared) = (pages.next()??, pages.next()??);
        Some(resident.saturating_sub(shared) * rustix::param::page_size() as u64)
    }

    /// The CPU time of all its threads, with its guest's.
    pub fn cpu(self) -> Option<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes one value, through a pointer to a local of that type.
        let failed = unsafe {
            libc::clock_getcpuclockid(self.0.as_raw_pid(), &raw mut clock) != 0
                || libc::clock_gettime(clock, &raw mut time) != 0
        };
        let time = Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?);
        (!failed).then_some(time)
    }

    /// Whether a signal has stopped it.
    pub fn is_stopped(self) -> bool {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.as_raw_pid()));
        stat.is_ok_and(|it| {
            it.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['T', 't']))
        })
    }

    /// How long its most hindered thread has waited for one of the host's CPUs.
    pub fn stalled(self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0.as_raw_pid()));
        let waited = threads.into_iter().flatten().flatten().filter_map(|thread| {
            let times = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            times.split(' ').nth(1)?.parse().ok()
        });
        Duration::from_nanos(waited.max().unwrap_or(0))
    }
}
