//! A VMM process, started here or found again after a restart.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use crate::cgroup::Cgroup;
use crate::confine::uid_of;
use crate::console::Console;
use crate::root::{API, LABEL, Root};

/// Killed when dropped.
pub struct Process {
    pub(crate) pid: Pid,
    pub(crate) pidfd: Arc<AsyncFd<OwnedFd>>,
    pub(crate) root: Arc<Root>,
    pub(crate) console: Console,
    pub(crate) cgroup: Option<Cgroup>,
}

impl Process {
    pub(crate) fn new(pid: Pid, root: Root, console: Console) -> io::Result<Self> {
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
        let pidfd =
            Arc::new(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?);
        Ok(Self { pid, pidfd, root: Arc::new(root), console, cgroup: None })
    }

    /// Every jailed VMM whose label starts with `prefix`, and the rest of that label.
    pub(crate) fn find(prefix: &str) -> io::Result<Vec<(String, Self)>> {
        let jailed = |entry: io::Result<std::fs::DirEntry>| {
            let entry = entry.ok()?;
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            // The folder's owner is the process's even when its files are root's.
            (entry.metadata().ok()?.uid() == uid_of(pid)).then_some(())?;
            let root = Root::open(&entry.path().join("root")).ok()?;
            let label = String::from_utf8(root.read(LABEL).ok()?).ok()?;
            Some((label.strip_prefix(prefix)?.to_owned(), pid, root))
        };
        // Dropping a `Process` kills it, so an error below must not drop those already found.
        let mut found = std::mem::ManuallyDrop::new(Vec::new());
        for (label, pid, root) in std::fs::read_dir("/proc")?.filter_map(jailed) {
            let console = Console::open(&root)?;
            match Self::new(pid, root, console) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                process => found.push((label, process?)),
            }
        }
        Ok(std::mem::ManuallyDrop::into_inner(found))
    }

    pub(crate) fn proc_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid.as_raw_pid()).into()
    }

    /// Connects to the VMM's control socket, waiting for it to appear. Callers set the time limit.
    pub(crate) async fn connect(&self) -> io::Result<UnixStream> {
        use io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
        let start = Instant::now();
        loop {
            match self.root.connect(API).await {
                Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | WouldBlock) => {
                    tokio::time::sleep((start.elapsed() / 32).min(Duration::from_millis(20))).await;
                }
                result => return result,
            }
        }
    }

    pub(crate) async fn exited(&self) {
        let _ = self.pidfd.readable().await;
    }

    pub(crate) fn kill(&self) {
        // It can only fail because the process is gone.
        let _ = rustix::process::pidfd_send_signal(&*self.pidfd, Signal::KILL);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let (pidfd, cgroup) = (self.pidfd.clone(), self.cgroup.take());
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                let _ = pidfd.readable().await;
                // An adopted VMM is only traced, and this leaves it to its own parent.
                let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
                let _ = rustix::process::waitid(WaitId::PidFd(pidfd.as_fd()), options);
                for _ in 0..50 {
                    if cgroup.as_ref().is_none_or(Cgroup::remove) {
                        break;
                    }
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            });
        }
    }
}
