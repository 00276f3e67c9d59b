//! How long a create holds the locks that all creates share.
//!
//! A kernel's lock is measured from outside. A thread makes a cheap call that takes it, over and
//! over, and adds up how long those calls had to wait.

use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_net::Namespace;

use super::Run;
use crate::host;
use crate::report::{Stages, median};

const CREATES: u32 = 100;

type Probe = Box<dyn Fn() -> io::Result<()> + Send>;

/// Lists the addresses of a namespace that has only one.
fn rtnl() -> Result<Probe> {
    let socket = Namespace::isolated()?.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    Ok(Box::new(move || {
        // A `struct ifconf` with no buffer, which asks only for the length.
        let mut request = [0usize; 2];
        // SAFETY: the call writes only that length.
        match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF, request.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }))
}

fn reading(path: &str) -> Result<Probe> {
    let file = File::open(path)?;
    Ok(Box::new(move || file.read_at(&mut [0], 0).map(drop)))
}

/// The time that the calling thread has waited for a core.
fn time_queued() -> io::Result<Duration> {
    let times = std::fs::read_to_string("/proc/thread-self/schedstat")?;
    Ok(Duration::from_nanos(times.split(' ').nth(1).and_then(|it| it.parse().ok()).unwrap_or(0)))
}

/// The milliseconds that `probe` spent in calls that took far longer than is usual.
fn waits(probe: &Probe, is_over: &AtomicBool) -> io::Result<f64> {
    let (mut quickest, mut waited, queued) = (Duration::MAX, Duration::ZERO, time_queued()?);
    while !is_over.load(Relaxed) {
        let start = Instant::now();
        probe()?;
        let time = start.elapsed();
        quickest = quickest.min(time);
        waited += if time > 4 * quickest { time - quickest } else { Duration::ZERO };
    }
    Ok(waited.saturating_sub(time_queued()? - queued).as_secs_f64() * 1e3)
}

impl Run<'_> {
    /// The locks are apart from each other, so the longest of them bounds the creates in a second.
    pub(super) async fn locks(&mut self) -> Result<()> {
        let probes = [
            ("rtnl", rtnl()?),
            ("cgroups", reading("/proc/self/cgroup")?),
            ("mounts", reading("/proc/self/mounts")?),
        ];
        let (mut held, mut records, api) = (Stages::default(), Stages::default(), &self.served.api);
        for (name, probe) in probes {
            let (is_over, mut made) = (Arc::new(AtomicBool::new(false)), Vec::new());
            host::settle().await?;
            let flag = is_over.clone();
            let prober = tokio::task::spawn_blocking(move || waits(&probe, &flag));
            let creates = async {
                for _ in 0..CREATES {
                    made.push(api.create().await?);
                }
                Ok(())
            };
            let done = self.served.staged(creates).await;
            is_over.store(true, Relaxed);
            held.0.push((["lock", name], vec![prober.await?? / f64::from(CREATES)]));
            records.add(done?.2.0);
            for sandbox in &made {
                api.kill(sandbox).await?;
            }
        }
        let writes = records.0.iter().filter(|(name, _)| *name == ["record", "write"]);
        held.0.extend(writes.map(|(_, ms)| (["lock", "catalog"], vec![median(ms)])));
        let all = held.0.iter().flat_map(|(_, ms)| ms).sum();
        self.report
            .add("stand-in: a create's time under node-wide locks", "ms", &[all])
            .staged(&held)
            .at_most(0.5);
        Ok(())
    }
}
