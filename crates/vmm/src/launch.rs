//! Starts a VMM, with its VM or ahead of it, and finds those that an earlier run started.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_net::Namespace;
use rustix::fs::{FileType, OFlags};
use rustix::process::{Signal, WaitOptions};

use crate::confinement::{Confinement, Entry, Invocation, Label, Spawned};
use crate::console::Console;
use crate::engine::{EngineKind, Machine, Start};
use crate::jail::{self, Jailer};
use crate::process::Process;
use crate::root::{CONSOLE, INITRAMFS, KERNEL, MEMORY};
use crate::{Baseline, Error, Vm, blocking};

pub struct Launch {
    /// Letters, digits and hyphens.
    pub id: String,
    pub engine: EngineKind,
    pub program: PathBuf,
    pub machine: Machine,
    /// For a restore, the one that the guest booted with.
    pub baseline: Option<Baseline>,
    pub confinement: Arc<dyn Confinement>,
    pub network: Arc<Namespace>,
    /// Block devices or regular files: the root disk, then those of the first spare drives.
    pub disks: Vec<PathBuf>,
}

/// A jailed VMM that has no VM yet. It ends when dropped.
pub struct IdleVmm(Vm);

impl IdleVmm {
    /// Returns once the VMM takes requests. Its engine must be one that [`EngineKind::can_wait`].
    pub async fn new(launch: Launch) -> Result<Self, Error> {
        const STEP: &str = "start a spare VMM";
        let vm = blocking(move || Vm::spawn(launch, None)).await.map_err(Error::at(STEP))?;
        vm.watch(STEP, vm.process.connect()).await?;
        Ok(Self(vm))
    }

    /// Like [`Vm::launch`], for a restore. Its CPU's features come from the snapshot.
    pub async fn start(self, start: Start, jailed: impl FnOnce()) -> Result<Vm, Error> {
        let (Self(vm), entries) = (self, entries_of(&start));
        let add_entries = move || jail::add_entries(&vm.process, &entries).map(|()| vm);
        let vm = blocking(add_entries).await.map_err(Error::at("give a spare VMM its memory"))?;
        jailed();
        vm.start(None, &start).await
    }

    pub async fn exited(&self) {
        self.0.process.exited().await;
    }

    pub async fn kill(self) {
        self.0.kill().await;
    }
}

fn entries_of(start: &Start) -> Vec<Entry> {
    let read_only = |name: &str, source: &Path| Entry {
        name: name.into(),
        source: source.into(),
        writable: false,
    };
    match start {
        Start::Boot { kernel, initramfs, .. } => vec![
            read_only(KERNEL, kernel),
            read_only(INITRAMFS, initramfs),
            read_only(MEMORY, Path::new("/dev/zero")),
        ],
        Start::Restore { memory, .. } => vec![read_only(MEMORY, memory)],
    }
}

impl Vm {
    /// Starts a VMM, and returns once its vCPUs run. `jailed` is called once it has all its files.
    pub async fn launch(
        launch: Launch,
        start: Start,
        jailed: impl FnOnce(),
    ) -> Result<Self, Error> {
        let (given, baseline) = (start.clone(), launch.baseline);
        let spawn = move || Self::spawn(launch, Some(&given));
        let vm = blocking(spawn).await.map_err(Error::at("start the VMM"))?;
        jailed();
        vm.start(baseline, &start).await
    }

    async fn start(self, baseline: Option<Baseline>, start: &Start) -> Result<Self, Error> {
        let step = match start {
            Start::Boot { .. } => "boot the VM",
            Start::Restore { .. } => "restore the VM",
        };
        let Label { engine, machine, .. } = &self.label;
        self.watch(step, engine.engine().start(&self.process, machine, baseline, start)).await?;
        Ok(self)
    }

    fn spawn(launch: Launch, start: Option<&Start>) -> io::Result<Self> {
        let needs = launch.engine.engine().needs(&launch, start)?;
        let Launch { id, engine, program, machine, confinement, network, disks, .. } = launch;
        let label = Label { version: 1, id, engine, machine };
        let network = network.as_fd().try_clone_to_owned()?;

        let mut entries = start.map_or_else(Vec::new, entries_of);
        let mut drives = machine.drive_names();
        let disks = disks.into_iter().zip(&mut drives);
        entries.extend(disks.map(|(source, name)| Entry { name, source, writable: true }));

        let root = confinement.make_root(&label)?;
        for name in drives {
            root.write(&name, &[], 0o666)?;
        }
        root.mknod(Path::new(CONSOLE), FileType::Fifo, 0)?;
        let console = Console::open(&root)?;
        let output = root.entry(CONSOLE, FileType::Fifo, OFlags::RDWR)?;
        let invocation = Invocation { program, needs, entries, network, output };
        let Spawned { pid, cgroup, outcome } = confinement.spawn(&label, &root, invocation)?;
        let mut process = Process::new(pid, root, console).inspect_err(|_| {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
            let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
        })?;
        process.cgroup = cgroup;
        outcome.map(|()| Self { label, process, was_saved: false.into() })
    }

    /// Every jailed VM that an earlier run of the node left. A VM may be paused or half started,
    /// or be an [`IdleVmm`].
    pub fn adopt(Jailer { node, cgroups, .. }: &Jailer) -> Result<Vec<Self>, Error> {
        let found = Process::find(&format!("{node}\n")).map_err(Error::at("look for VMs"))?;
        let pids: Vec<_> = found.iter().map(|(_, process)| process.pid).collect();
        if let Some(Err(error)) = (!pids.is_empty()).then(|| crate::exit::trace(pids)) {
            tracing::warn!(%error, "cannot watch how adopted VMs end");
        }
        let labelled = |(label, mut process): (String, Process)| {
            let label: Label = serde_json::from_str(&label).ok()?;
            process.cgroup = cgroups.as_ref().map(|cgroups| cgroups.of(&label.id));
            Some(Self { label, process, was_saved: false.into() })
        };
        Ok(found.into_iter().filter_map(labelled).collect())
    }
}
