//! Starts a program with one `vfork` and one `exec`.
//!
//! The standard library falls back to `fork` when it has to change the user. That would
//! write-protect all of envd's memory for every command, and faults are dear in a guest.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use coppice_protocol::envd::process::{Config, Size};
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{CapabilitySet, move_into_link_name_space};
use rustix::{stdio, thread};

use crate::accounts::User;

/// envd's ends of a command's standard streams. They do not block.
pub enum Ends {
    Pipes { stdin: Option<OwnedFd>, stdout: OwnedFd, stderr: OwnedFd },
    Terminal(OwnedFd),
}

/// Both ends of a command's standard streams. The user owns them, or could not open `/dev/stdout`.
pub struct Streams {
    ours: Ends,
    theirs: [OwnedFd; 3],
}

impl Streams {
    pub fn pipes(user: &User, with_stdin: bool) -> io::Result<Self> {
        let pipe = |we_read| {
            let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
            let (ours, theirs) = if we_read { (read, write) } else { (write, read) };
            rustix::fs::fcntl_setfl(&ours, OFlags::NONBLOCK)?;
            std::os::unix::fs::fchown(&theirs, Some(user.uid), None)?;
            io::Result::Ok((ours, theirs))
        };
        let (stdin, input) = match with_stdin {
            true => pipe(false).map(|(ours, theirs)| (Some(ours), theirs))?,
            false => (None, File::open("dev/null")?.into()),
        };
        let ((stdout, output), (stderr, errors)) = (pipe(true)?, pipe(true)?);
        Ok(Self { ours: Ends::Pipes { stdin, stdout, stderr }, theirs: [input, output, errors] })
    }

    pub fn terminal(user: &User, size: Size) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::fs::open("dev/pts/ptmx", flags.into(), Mode::empty())?;
        pty::unlockpt(&master)?;
        resize(&master, size)?;
        rustix::fs::fcntl_setfl(&master, OFlags::NONBLOCK)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        // This fails if root has made `/dev/pts` read-only, and the terminal works all the same.
        let _ = std::os::unix::fs::fchown(&slave, Some(user.uid), None);
        let theirs = [slave.try_clone()?, slave.try_clone()?, slave];
        Ok(Self { ours: Ends::Terminal(master), theirs })
    }
}

pub fn resize(terminal: impl AsFd, size: Size) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

pub struct Spawned {
    /// Also the ID of its session and its process group.
    pub pid: Pid,
    /// Its ID as commands see it.
    pub inner_pid: u32,
    pub ends: Ends,
    /// Why the program could not be run. The process has then exited as a shell would.
    pub failure: Option<Errno>,
}

/// Where a process runs, and what it may not do.
#[derive(Default)]
pub struct Confinement<'a> {
    /// Its `cgroup.procs`.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// The PID namespace to join.
    pub namespace: Option<BorrowedFd<'a>>,
    /// It is PID 1 of a new namespace, whose `/proc` it mounts over the present one.
    pub is_main: bool,
    pub dropped_capabilities: u64,
    pub no_new_privileges: bool,
    pub ulimits: &'a [(u8, i64, i64)],
}

/// All that the child needs, made ahead because it may not allocate.
struct Plan<'a> {
    /// Where the program may be, in order.
    candidates: Vec<CString>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    cwd: CString,
    streams: &'a Streams,
    confinement: &'a Confinement<'a>,
    user: &'a User,
    groups: Vec<Gid>,
    inner_pid: u32,
    failure: Option<Errno>,
}

pub fn spawn(
    config: &Config,
    env: &BTreeMap<String, String>,
    cwd: &Path,
    user: &User,
    streams: Streams,
    confinement: &Confinement<'_>,
) -> io::Result<Spawned> {
    crate::boot::restore_tools();
    let args = c_strings([&config.cmd].into_iter().chain(&config.args).cloned())?;
    let variables = c_strings(env.iter().map(|(name, value)| [name, "=", value].concat()))?;
    let candidates = match env.get("PATH").filter(|_| !config.cmd.contains('/')) {
        Some(path) => c_strings(path.split(':').map(|place| [place, "/", &config.cmd].concat()))?,
        None => vec![args[0].clone()],
    };
    let mut plan = Plan {
        candidates,
        argv: pointers(&args),
        envp: pointers(&variables),
        cwd: CString::new(cwd.as_os_str().as_bytes())?,
        streams: &streams,
        confinement,
        inner_pid: 0,
        user,
        groups: user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect(),
        failure: None,
    };
    let mut stack = [MaybeUninit::<u128>::uninit(); 1024];
    let apart = if confinement.is_main { libc::CLONE_NEWPID } else { 0 };
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD | apart;
    // This decides only where children go. The thread could start no other until it is undone.
    let own = confinement.namespace.map(|namespace| {
        let own = File::open("proc/1/ns/pid")?;
        io::Result::Ok(move_into_link_name_space(namespace, None).map(|()| own)?)
    });
    let own = own.transpose()?;
    // SAFETY: this thread sleeps until the child has called exec or exited, so the child has `plan`
    // and `stack` to itself while they live. It makes only system calls, which need little stack,
    // and envd has no signal handler that could run in it.
    let pid = unsafe {
        libc::clone(child, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut plan).cast())
    };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error);
    own.map_or(Ok(()), |own| move_into_link_name_space(own.as_fd(), None))?;
    let Plan { inner_pid, failure, .. } = plan;
    Ok(Spawned { pid: pid?, inner_pid, ends: streams.ours, failure })
}

fn c_strings(texts: impl Iterator<Item = String>) -> io::Result<Vec<CString>> {
    Ok(texts.map(CString::new).collect::<Result<_, _>>()?)
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

extern "C" fn child(plan: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its plan, and does not touch it until this function is done.
    let plan = unsafe { &mut *plan.cast::<Plan<'_>>() };
    plan.inner_pid = rustix::process::getpid().as_raw_pid().unsigned_abs();
    let Err(errno) = plan.exec();
    plan.failure = Some(errno);
    if errno == Errno::NOENT { 127 } else { 126 }
}

impl Confinement<'_> {
    fn apply(&self) -> Result<(), Errno> {
        if let Some(cgroup) = self.cgroup {
            // Root may have rearranged the cgroups, and commands must run all the same.
            let _ = rustix::io::write(cgroup, b"0");
        }
        if self.is_main {
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            rustix::mount::mount(c"proc", c"/proc", c"proc", flags, c"")?;
            // The working directory is still envd's, where `Names` keeps this file.
            let _ = rustix::mount::mount_bind(c"boot_id", c"/proc/sys/kernel/random/boot_id");
        }
        for &(resource, soft, hard) in self.ulimits {
            let limit =
                libc::rlimit { rlim_cur: soft.cast_unsigned(), rlim_max: hard.cast_unsigned() };
            // SAFETY: the call only reads `limit`.
            if unsafe { libc::setrlimit(resource.into(), &raw const limit) } < 0 {
                return Err(Errno::INVAL);
            }
        }
        for bit in (0..64).map(|number| self.dropped_capabilities & 1 << number) {
            match bit {
                0 => {}
                // The kernel refuses only those that it does not know.
                _ => {
                    _ = thread::remove_capability_from_bounding_set(
                        CapabilitySet::from_bits_retain(bit),
                    )
                }
            }
        }
        if self.no_new_privileges { thread::set_no_new_privs(true) } else { Ok(()) }
    }
}

impl Plan<'_> {
    fn exec(&self) -> Result<Infallible, Errno> {
        rustix::process::setsid()?;
        let [input, output, errors] = &self.streams.theirs;
        if matches!(self.streams.ours, Ends::Terminal(_)) {
            rustix::process::ioctl_tiocsctty(input)?;
        }
        stdio::dup2_stdin(input)?;
        stdio::dup2_stdout(output)?;
        stdio::dup2_stderr(errors)?;
        self.confinement.apply()?;
        rustix::process::chdir(self.cwd.as_c_str())?;
        // Unlike libc's, these calls leave envd's threads alone.
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_gid(Gid::from_raw(self.user.gid))?;
        thread::set_thread_uid(Uid::from_raw(self.user.uid))?;
        // SAFETY: a zeroed set is an empty one, and both calls change only this process.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), ptr::null_mut());
        }
        let mut failure = Errno::NOENT;
        for candidate in &self.candidates {
            // SAFETY: both arrays end in null, and point to strings that `spawn` keeps alive.
            unsafe { libc::execve(candidate.as_ptr(), self.argv.as_ptr(), self.envp.as_ptr()) };
            match Errno::from_io_error(&io::Error::last_os_error()) {
                None | Some(Errno::NOENT | Errno::NOTDIR) => {}
                Some(errno) => failure = errno,
            }
        }
        Err(failure)
    }
}
