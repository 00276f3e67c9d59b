//! Prepares a VMM's jail, and has the spawner start the VMM in it.
//!
//! The jail is a tmpfs root in a mount namespace of its own, the sandbox's network namespace, a
//! uid of its own with no capabilities, a cgroup and a seccomp filter. Programs and memory are bind
//! mounts, not copies, so all VMMs share their pages. Only the cgroup outlasts the VMM.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType};
use rustix::mount::OpenTreeFlags;
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use crate::cgroup::{Cgroup, Cgroups, Limits};
use crate::confine::{Bind, Fd, Order};
use crate::confinement::{Confinement, Entry, Invocation, Label, Spawned};
use crate::process::Process;
use crate::root::{LABEL, MEMORY, Root, SPILL};
use crate::spawner::Spawner;

/// Room in a jail for device state.
const STATE_BYTES: u64 = 32 << 20;

/// What the jails of one node have in common.
pub struct Jailer {
    /// Tells them from other nodes' jails.
    pub(crate) node: String,
    /// Absent on a host that has none to give.
    pub cgroups: Option<Cgroups>,
    scratch: Option<PathBuf>,
    spawner: Spawner,
}

impl Jailer {
    /// `scratch` is a folder that [`crate::keeps_holes`]. Its files lose their names as soon as a
    /// jail has them.
    pub fn new(
        node: String,
        cgroups: Option<Cgroups>,
        scratch: Option<PathBuf>,
    ) -> io::Result<Self> {
        Ok(Self { node, cgroups, scratch, spawner: Spawner::start()? })
    }
}

/// A snapshot is written into the jail, which so needs room for every page of the guest.
fn saved_bytes(label: &Label) -> u64 {
    label.machine.memory_bytes() + STATE_BYTES
}

/// Its guest's memory, a saved copy of all of that, and what the VMM and the kernel need for it.
fn limits(Label { engine, machine, .. }: &Label) -> Limits {
    let (guest, cpus) = (machine.memory_bytes(), u64::from(machine.cpus));
    let own = (128 + 8 * u64::from(engine.overhead_mib())) << 20;
    Limits {
        memory_bytes: 2 * guest + guest / 32 + own,
        cpu_percent: 100 * cpus + 50,
        threads: cpus + 128,
    }
}

impl Confinement for Jailer {
    fn make_root(&self, label: &Label) -> io::Result<Root> {
        let root = Root::tmpfs(saved_bytes(label))?;
        let text = format!("{}\n{}", self.node, serde_json::to_string(label)?);
        root.write(LABEL, text.as_bytes(), 0o400).map(|()| root)
    }

    fn spawn(&self, label: &Label, root: &Root, invocation: Invocation) -> io::Result<Spawned> {
        let Invocation { program, needs, mut entries, network, output } = invocation;
        // A VM must start on a full disk too, so it does without this file if need be.
        let spill = self.scratch.as_ref().and_then(|it| tempfile::NamedTempFile::new_in(it).ok());
        if let Some(file) = &spill {
            rustix::fs::fchmod(file, 0o666.into())?;
            entries.push(Entry { name: SPILL.into(), source: file.path().into(), writable: true });
        }
        let mut contents = Contents::of(root);
        let program = contents.add_program(&program, needs.host_paths)?;
        contents.add_entries(&entries)?;
        let Contents { binds, mut descriptors, largest_file, .. } = contents;

        let cgroup = self.cgroups.as_ref().map(|cgroups| cgroups.of(&label.id));
        let (v2, v1) = cgroup.as_ref().map(Cgroup::make).transpose()?.unwrap_or_default();
        let memory = entries.iter().find(|entry| needs.memory_on_stdin && entry.name == MEMORY);
        let memory = memory.map(|entry| File::open(&entry.source)).transpose()?;
        let mut add = |fd: OwnedFd| Fd::add(&mut descriptors, fd);
        let order = Order {
            program,
            args: needs.args,
            root: add(root.as_fd().try_clone_to_owned()?),
            binds,
            network: add(network),
            cgroup: v2.map(|folder| add(folder.into())),
            tasks: v1.into_iter().map(|file| add(file.into())).collect(),
            memory_on_stdin: memory.map(|file| add(file.into())),
            output: add(output.into()),
            inherited: needs.inherited.map(add),
            largest_file: largest_file.max(saved_bytes(label)),
        };
        let report = self.spawner.order(&order, &descriptors)?;
        // Setting a CPU quota goes through every cgroup, so it is done while the process starts.
        let limited = cgroup.iter().try_for_each(|it| it.limit(&limits(label)));
        let (pid, outcome) = report.wait()?;
        Ok(Spawned { pid, cgroup, outcome: outcome.and(limited) })
    }
}

/// The files of the host that a jail gets: devices as new nodes, and all else as bind mounts.
struct Contents<'a> {
    root: &'a Root,
    binds: Vec<Bind>,
    descriptors: Vec<OwnedFd>,
    largest_file: u64,
}

impl<'a> Contents<'a> {
    fn of(root: &'a Root) -> Self {
        Self { root, binds: Vec::new(), descriptors: Vec::new(), largest_file: 0 }
    }

    /// Adds a program and what it needs, and returns its path in the jail.
    fn add_program(&mut self, program: &Path, mut host_paths: Vec<PathBuf>) -> io::Result<PathBuf> {
        if is_dynamic(program)? {
            let libraries = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"].map(PathBuf::from);
            host_paths.extend(libraries.into_iter().filter(|path| path.exists()));
        }
        host_paths.sort();
        host_paths.dedup_by(|later, earlier| later.starts_with(earlier));
        for path in &host_paths {
            let name = path.strip_prefix("/").unwrap_or(path);
            self.root.mkdirs(name.parent().unwrap_or(name))?;
            match std::fs::read_link(path) {
                Ok(target) => rustix::fs::symlinkat(target, self.root, name)?,
                Err(_) => self.add(path, name, false)?,
            }
        }
        if host_paths.iter().any(|path| program.starts_with(path)) {
            return Ok(program.into());
        }
        // Named like the engine, for `ps`.
        self.add(program, Path::new("firecracker"), false).map(|()| "/firecracker".into())
    }

    fn add_entries(&mut self, entries: &[Entry]) -> io::Result<()> {
        entries.iter().try_for_each(|it| self.add(&it.source, Path::new(&it.name), it.writable))
    }

    fn add(&mut self, source: &Path, name: &Path, writable: bool) -> io::Result<()> {
        let named = |error: io::Error| io::Error::other(format!("{}: {error}", source.display()));
        let metadata = source.metadata().map_err(named)?;
        match FileType::from_raw_mode(metadata.mode()) {
            kind @ (FileType::BlockDevice | FileType::CharacterDevice) => {
                return self.root.mknod(name, kind, metadata.rdev());
            }
            FileType::Directory => self.root.mkdirs(name)?,
            _ => rustix::fs::mknodat(self.root, name, FileType::RegularFile, 0.into(), 0)?,
        }
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = Fd::add(&mut self.descriptors, rustix::mount::open_tree(CWD, source, flags)?);
        self.binds.push(Bind { tree, target: name.into(), writable });
        self.largest_file = self.largest_file.max(metadata.len());
        Ok(())
    }
}

/// Adds entries to the jail of a VMM that has run no guest, and so has not tampered with it.
pub(crate) fn add_entries(process: &Process, entries: &[Entry]) -> io::Result<()> {
    let mut contents = Contents::of(&process.root);
    contents.add_entries(entries)?;
    let mount = || {
        // SAFETY: only the root and the working folder are unshared, not the descriptor table.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
        let pidfd = process.pidfd.as_fd();
        rustix::thread::move_into_thread_name_spaces(pidfd, ThreadNameSpaceType::MOUNT)?;
        rustix::process::fchdir(&*process.root)?;
        contents.binds.iter().try_for_each(|bind| bind.attach(&contents.descriptors))
    };
    // A thread of its own, since it stays in the jail.
    std::thread::scope(|scope| {
        let mounted = std::thread::Builder::new().spawn_scoped(scope, mount)?.join();
        mounted.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Whether a 64-bit ELF program names a dynamic loader.
fn is_dynamic(program: &Path) -> io::Result<bool> {
    const PT_INTERP: [u8; 4] = 3u32.to_ne_bytes();
    let mut head = [0; 1024];
    File::open(program)?.read_exact(&mut head)?;
    let count = usize::from(u16::from_ne_bytes([head[56], head[57]]));
    Ok(head[64..].chunks_exact(56).take(count).any(|header| header.starts_with(&PT_INTERP)))
}
