//! How a VMM ended, as the host's kernel tells it. A guest cannot forge that.

use std::io;
use std::os::fd::AsFd;

use coppice_protocol::records::Verdict;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

/// Who ended a VMM that has exited and has not been reaped.
///
/// A guest's root can make its VMM give up, with a triple fault or a malformed virtio queue. If
/// that were the machine's fault, a policy could crash its way out of a bad reward.
pub(crate) fn verdict(pidfd: impl AsFd) -> Verdict {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = waitid(WaitId::PidFd(pidfd.as_fd()), options).ok().flatten();
    match status.map_or((None, None), |it| (it.exit_status(), it.terminating_signal())) {
        (Some(0), _) => Verdict::guest(
            "the guest reset or powered off its VM, as a reboot and a kernel panic do",
        ),
        (Some(1), _) | (_, Some(libc::SIGABRT)) => {
            Verdict::guest("its VMM gave up on what the guest asked of its CPU or a device")
        }
        (Some(status), _) => Verdict::machine(format!("its VMM failed with status {status}")),
        (_, Some(signal)) => Verdict::machine(format!("its VMM was killed by signal {signal}")),
        _ => Verdict::machine("its VMM ended, and the node could not see how"),
    }
}

/// Lets this process see how adopted VMMs end. They are not its children, and only a process's
/// parent and its tracer are told. The tracing ends with this process.
pub(crate) fn trace(pids: Vec<Pid>) -> io::Result<()> {
    let request = |request, pid: libc::pid_t, signal: libc::c_int| {
        // SAFETY: none of the requests below reads or writes through its arguments.
        unsafe { libc::ptrace(request, pid, 0usize, libc::c_long::from(signal)) == 0 }
    };
    let (seized, is_ready) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("tracer".into()).spawn(move || {
        let seize = |pid: &Pid| {
            (!request(libc::PTRACE_SEIZE, pid.as_raw_pid(), 0)).then(io::Error::last_os_error)
        };
        let mut errors: Vec<_> = pids.iter().filter_map(seize).collect();
        let _ = seized.send(errors.pop().map_or(Ok(()), Err));
        // A traced process stops at each signal, until it is told to take it.
        loop {
            match next_stop() {
                Ok((pid, status)) => {
                    let (action, signal) = match (status >> 8, status & 0xff) {
                        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => (libc::PTRACE_CONT, 0),
                        (libc::PTRACE_EVENT_STOP, _) => (libc::PTRACE_LISTEN, 0),
                        (_, signal) => (libc::PTRACE_CONT, signal),
                    };
                    request(action, pid, signal);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // All have ended. If this thread did too, their parent would reap them unread.
                Err(_) => std::thread::park(),
            }
        }
    })?;
    is_ready.recv().map_err(io::Error::other)?
}

/// The next of this thread's tracees to stop, with its signal and, above that, its event.
fn next_stop() -> io::Result<(libc::pid_t, libc::c_int)> {
    let options = libc::WSTOPPED | libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: zeros are a valid `siginfo_t`, which the call fills in as that of a child.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        match libc::waitid(libc::P_ALL, 0, &raw mut info, options) {
            0 => Ok((info.si_pid(), info.si_status())),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
