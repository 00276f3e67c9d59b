//! What a new process does to itself before it runs a VMM. [`crate::jail`] prepares all of it.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::CWD;
use rustix::mount::{MountFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags};
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::root::Root;
use crate::seccomp;

/// A VMM's uid and gid are this plus its PID, which no other living process has.
const FIRST_UID: u32 = 2_000_000_000;
/// The number under which a VMM gets [`crate::Needs::inherited`].
pub const INHERITED: RawFd = 3;
const WHOLE_TREE: MoveMountFlags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;

pub(crate) fn uid_of(pid: Pid) -> u32 {
    FIRST_UID + pid.as_raw_pid().cast_unsigned()
}

/// One of the descriptors that come with an order.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Fd(usize);

impl Fd {
    pub(crate) fn add(descriptors: &mut Vec<OwnedFd>, fd: impl Into<OwnedFd>) -> Self {
        descriptors.push(fd.into());
        Self(descriptors.len() - 1)
    }

    pub(crate) fn of(self, descriptors: &[OwnedFd]) -> io::Result<BorrowedFd<'_>> {
        let missing = || io::Error::other("a descriptor did not reach the spawner");
        descriptors.get(self.0).map(AsFd::as_fd).ok_or_else(missing)
    }
}

/// A bind mount that is attached nowhere yet, and its place in the jail.
#[derive(Serialize, Deserialize)]
pub(crate) struct Bind {
    pub(crate) tree: Fd,
    pub(crate) target: PathBuf,
    pub(crate) writable: bool,
}

impl Bind {
    /// The calling thread must be in the jail's mount namespace, with the jail as its folder.
    pub(crate) fn attach(&self, descriptors: &[OwnedFd]) -> io::Result<()> {
        let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
        flags.set(MountFlags::RDONLY, !self.writable);
        rustix::mount::move_mount(self.tree.of(descriptors)?, c"", CWD, &self.target, WHOLE_TREE)?;
        rustix::mount::mount_change(&self.target, MountPropagationFlags::PRIVATE)?;
        Ok(rustix::mount::mount_remount(&self.target, flags, c"")?)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    /// As the jail has it.
    pub(crate) program: PathBuf,
    pub(crate) args: Vec<String>,
    pub(crate) root: Fd,
    pub(crate) binds: Vec<Bind>,
    pub(crate) network: Fd,
    /// The folder of its cgroup in v2, and the `tasks` files of those in v1.
    pub(crate) cgroup: Option<Fd>,
    pub(crate) tasks: Vec<Fd>,
    /// See [`seccomp::filter`].
    pub(crate) memory_on_stdin: Option<Fd>,
    pub(crate) output: Fd,
    pub(crate) inherited: Option<Fd>,
    pub(crate) largest_file: u64,
}

/// Does once, in the spawner, what all VMMs inherit.
pub(crate) fn prepare_spawner() -> io::Result<()> {
    rustix::thread::set_name(c"coppice-spawner")?;
    // If the host's OOM killer does fire, one guest is a smaller loss than the node.
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    // Huge pages would make a VMM's small heaps cost 2 MiB apiece.
    rustix::thread::disable_transparent_huge_pages(true)?;
    // SAFETY: only the mount namespace is unshared, not the descriptor table.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    rustix::mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // Any folder will do that exists everywhere.
    let empty = Root::tmpfs(4096)?;
    rustix::mount::move_mount(&empty, c"", CWD, c"/proc", WHOLE_TREE)?;
    rustix::process::fchdir(&empty)?;
    rustix::process::pivot_root(c".", c".")?;
    rustix::mount::unmount(c".", UnmountFlags::DETACH)?;
    Ok(rustix::mount::mount_remount(c"/", MountFlags::RDONLY, c"")?)
}

impl Order {
    /// For a new child of the spawner, which has a mount namespace of its own.
    pub(crate) fn carry_out(&self, descriptors: &[OwnedFd]) -> io::Result<Infallible> {
        let fd = |fd: Fd| fd.of(descriptors);
        for &tasks in &self.tasks {
            rustix::io::write(fd(tasks)?, b"0")?;
        }
        // It outlives the node, so it leaves the node's session.
        rustix::process::setsid()?;
        rustix::thread::move_into_link_name_space(fd(self.network)?, None)?;

        rustix::mount::move_mount(fd(self.root)?, c"", CWD, c"/", WHOLE_TREE)?;
        rustix::process::fchdir(fd(self.root)?)?;
        self.binds.iter().try_for_each(|bind| bind.attach(descriptors))?;
        // There is only an empty, read-only file system outside, so this is as safe as a
        // `pivot_root`, which would go through every thread on the host.
        rustix::process::chroot(c".")?;

        // Its standard input would otherwise be the spawner's socket.
        match self.memory_on_stdin {
            Some(memory) => rustix::stdio::dup2_stdin(fd(memory)?)?,
            None => rustix::stdio::dup2_stdin(io::pipe()?.0)?,
        }
        rustix::stdio::dup2_stdout(fd(self.output)?)?;
        rustix::stdio::dup2_stderr(fd(self.output)?)?;
        // SAFETY: this only marks descriptors, such as any that the node itself inherited.
        checked(unsafe {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
        })?;
        if let Some(inherited) = self.inherited {
            // SAFETY: the spawner keeps that number for a file which nothing uses.
            checked(unsafe { libc::dup2(fd(inherited)?.as_raw_fd(), INHERITED) }.into())?;
        }
        self.drop_privileges()?;
        Err(Command::new(&self.program).args(&self.args).exec())
    }

    fn drop_privileges(&self) -> io::Result<()> {
        for (resource, limit) in
            [(Resource::Core, 0), (Resource::Nofile, 1024), (Resource::Fsize, self.largest_file)]
        {
            rustix::process::setrlimit(
                resource,
                Rlimit { current: Some(limit), maximum: Some(limit) },
            )?;
        }
        let id = uid_of(rustix::process::getpid());
        let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
        rustix::thread::set_thread_groups(&[Gid::from_raw(coppice_net::TAP_GROUP)])?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        rustix::thread::set_no_new_privs(true)?;
        let filter = seccomp::filter(self.memory_on_stdin.is_some());
        let len = u16::try_from(filter.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
        let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut() };
        // SAFETY: `program` describes `filter`, which the kernel copies and does not change.
        checked(
            unsafe {
                libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
            }
            .into(),
        )
    }
}

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
