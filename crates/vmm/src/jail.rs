//! Starts a VMM in its jail.
//!
//! The jail is a tmpfs root in a mount namespace of its own, the sandbox's network namespace, a
//! uid of its own with no capabilities, a cgroup and a seccomp filter. Programs and memory are bind
//! mounts, not copies, so all VMMs share their pages. Only the cgroup outlasts the VMM.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{CWD, FileType};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use crate::process::Process;
use crate::root::{MEMORY, Root};
use crate::seccomp;

/// A VMM's uid and gid are this plus its PID, which no other living process has.
const FIRST_UID: u32 = 2_000_000_000;

pub(crate) fn uid_of(pid: Pid) -> u32 {
    FIRST_UID + pid.as_raw_pid().cast_unsigned()
}

/// What an engine asks of its jail.
#[derive(Default)]
pub struct Needs {
    pub(crate) args: Vec<OsString>,
    /// Devices and folders of the host that appear under the same path, folders read-only.
    pub(crate) host_paths: Vec<PathBuf>,
    /// See [`seccomp::filter`].
    pub(crate) memory_on_stdin: bool,
    /// A descriptor that the VMM gets under the same number.
    pub(crate) inherited: Option<OwnedFd>,
}

/// A file of the host that the VMM gets under a fixed name.
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) source: PathBuf,
    pub(crate) writable: bool,
}

struct Bind {
    source: CString,
    target: CString,
    flags: MountFlags,
}

/// What bounds a jailed VMM.
pub(crate) struct Bounds {
    pub(crate) network: OwnedFd,
    /// See [`crate::cgroup::Cgroup::make`].
    pub(crate) cgroups: Vec<File>,
    pub(crate) largest_file: u64,
}

/// A command that runs `program` in a jail on `root`.
pub(crate) fn jailed(
    program: &Path,
    root: &Root,
    needs: &Needs,
    entries: &[Entry],
    bounds: Bounds,
) -> io::Result<Command> {
    let mut host_paths = needs.host_paths.clone();
    if is_dynamic(program)? {
        let libraries = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"].map(PathBuf::from);
        host_paths.extend(libraries.into_iter().filter(|path| path.exists()));
    }
    host_paths.sort();
    host_paths.dedup_by(|later, earlier| later.starts_with(earlier));

    let mut binds = Vec::new();
    for path in &host_paths {
        let name = path.strip_prefix("/").unwrap_or(path);
        root.mkdirs(name.parent().unwrap_or(name))?;
        match std::fs::read_link(path) {
            Ok(target) => rustix::fs::symlinkat(target, root, name)?,
            Err(_) => binds.extend(place(root, path, name, false)?),
        }
    }
    let mut inside = program;
    if !host_paths.iter().any(|path| program.starts_with(path)) {
        // Named like the engine, for `ps`.
        inside = Path::new("/firecracker");
        binds.extend(place(root, program, Path::new("firecracker"), false)?);
    }
    let mut command = Command::new(inside);
    for entry in entries {
        binds.extend(place(root, &entry.source, Path::new(&entry.name), entry.writable)?);
        if needs.memory_on_stdin && entry.name == MEMORY {
            command.stdin(File::open(&entry.source)?);
        }
    }

    let root = root.as_fd().try_clone_to_owned()?;
    let filter = seccomp::filter(needs.memory_on_stdin);
    // SAFETY: between fork and exec the closure only makes system calls on values that were
    // prepared above. It neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(move || {
            for cgroup in &bounds.cgroups {
                rustix::io::write(cgroup, b"0")?;
            }
            join(&bounds.network)?;
            change_root(&root, &binds)?;
            drop_privileges(&filter, bounds.largest_file)
        });
    }
    Ok(command)
}

/// Adds entries to the jail of a VMM that has run no guest, and so has not tampered with it.
pub(crate) fn add_entries(process: &Process, entries: &[Entry]) -> io::Result<()> {
    let mut mounts = Vec::new();
    for Entry { name, source, writable } in entries {
        if let Some(bind) = place(&process.root, source, Path::new(name), *writable)? {
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            mounts.push((rustix::mount::open_tree(CWD, &*bind.source, flags)?, bind));
        }
    }
    let mount = || {
        // SAFETY: only the root and the working folder are unshared, not the descriptor table.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
        let pidfd = process.pidfd.as_fd();
        rustix::thread::move_into_thread_name_spaces(pidfd, ThreadNameSpaceType::MOUNT)?;
        rustix::process::fchdir(&*process.root)?;
        for (tree, Bind { target, flags, .. }) in &mounts {
            let whole = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            rustix::mount::move_mount(tree, c"", CWD, &**target, whole)?;
            rustix::mount::mount_change(&**target, MountPropagationFlags::PRIVATE)?;
            rustix::mount::mount_remount(&**target, *flags, c"")?;
        }
        Ok(())
    };
    // A thread of its own, since it stays in the jail.
    std::thread::scope(|scope| {
        let mounted = std::thread::Builder::new().spawn_scoped(scope, mount)?.join();
        mounted.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// A command that runs `program` with no jail, in `dir`, where links stand for the entries.
pub(crate) fn bare(
    program: &Path,
    dir: &Path,
    entries: &[Entry],
    network: OwnedFd,
) -> io::Result<Command> {
    for entry in entries {
        std::os::unix::fs::symlink(&entry.source, dir.join(&entry.name))?;
    }
    let mut command = Command::new(program);
    // SAFETY: between fork and exec the closure only makes system calls.
    unsafe { command.current_dir(dir).pre_exec(move || join(&network)) };
    Ok(command)
}

/// Keeps `fd` open in the VMM. This must be the command's last step before exec.
pub(crate) fn inherit(command: &mut Command, fd: OwnedFd) {
    let keep = move || Ok(rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::empty())?);
    // SAFETY: between fork and exec the closure only makes a system call.
    unsafe { command.pre_exec(keep) };
}

/// Makes `source` appear as `name`: a device as a new node, anything else by the returned mount.
fn place(root: &Root, source: &Path, name: &Path, writable: bool) -> io::Result<Option<Bind>> {
    let named = |error: io::Error| io::Error::other(format!("{}: {error}", source.display()));
    let metadata = source.metadata().map_err(named)?;
    match FileType::from_raw_mode(metadata.mode()) {
        kind @ (FileType::BlockDevice | FileType::CharacterDevice) => {
            return root.mknod(name, kind, metadata.rdev()).map(|()| None);
        }
        FileType::Directory => root.mkdirs(name)?,
        _ => rustix::fs::mknodat(root, name, FileType::RegularFile, 0.into(), 0)?,
    }
    let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, !writable);
    let c_string = |path: &Path| CString::new(path.as_os_str().as_bytes());
    Ok(Some(Bind { source: c_string(source)?, target: c_string(name)?, flags }))
}

/// Whether a 64-bit ELF program names a dynamic loader.
fn is_dynamic(program: &Path) -> io::Result<bool> {
    const PT_INTERP: [u8; 4] = 3u32.to_ne_bytes();
    let mut head = [0; 1024];
    File::open(program)?.read_exact(&mut head)?;
    let count = usize::from(u16::from_ne_bytes([head[56], head[57]]));
    Ok(head[64..].chunks_exact(56).take(count).any(|header| header.starts_with(&PT_INTERP)))
}

/// Leaves the node's session, so as to outlive it, and enters the sandbox's network.
fn join(network: &OwnedFd) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::thread::move_into_link_name_space(network.as_fd(), None)?;
    // Huge pages would make a VMM's small heaps cost 2 MiB apiece.
    Ok(rustix::thread::disable_transparent_huge_pages(true)?)
}

fn change_root(root: &OwnedFd, binds: &[Bind]) -> io::Result<()> {
    // SAFETY: only the mount namespace is unshared, not the descriptor table.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    rustix::mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // Any folder will do that exists everywhere and holds nothing that is bound below.
    rustix::mount::move_mount(root, c"", CWD, c"/proc", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    rustix::process::fchdir(root)?;
    for bind in binds {
        rustix::mount::mount_bind(&*bind.source, &*bind.target)?;
        rustix::mount::mount_remount(&*bind.target, bind.flags, c"")?;
    }
    rustix::process::pivot_root(c".", c".")?;
    Ok(rustix::mount::unmount(c".", UnmountFlags::DETACH)?)
}

fn drop_privileges(filter: &[libc::sock_filter], largest_file: u64) -> io::Result<()> {
    let limits = [(Resource::Core, 0), (Resource::Nofile, 1024), (Resource::Fsize, largest_file)];
    for (resource, limit) in limits {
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

    let len = u16::try_from(filter.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut() };
    // SAFETY: `close_range` only marks descriptors, such as any that the node itself inherited.
    // `program` describes `filter`, which the kernel copies and does not change.
    let failed = unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) < 0
            || libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
