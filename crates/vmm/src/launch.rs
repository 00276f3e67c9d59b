//! Starts a VMM, with its VM or ahead of it, and finds those that an earlier run started.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_net::Namespace;
use rustix::fs::{FileType, OFlags};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroups, Limits};
use crate::console::Console;
use crate::engine::{EngineKind, Machine, Start};
use crate::jail::{self, Bounds, Entry};
use crate::process::Process;
use crate::root::{CONSOLE, INITRAMFS, KERNEL, LABEL, MEMORY, Root, SPILL};
use crate::{Baseline, Error, Vm, blocking};

/// Room in a jail for device state.
const STATE_BYTES: u64 = 32 << 20;

/// What the jails of one node have in common.
pub struct Jailer {
    /// Tells them from other nodes' jails.
    pub node: String,
    /// Absent on a host that has none to give.
    pub cgroups: Option<Cgroups>,
    /// A folder that [`crate::keeps_holes`]. Its files lose their names as soon as a jail has them.
    pub scratch: Option<PathBuf>,
}

pub enum Confinement {
    /// In a jail, where [`Vm::adopt`] finds it again.
    Jail(Arc<Jailer>),
    /// Unconfined, in an empty folder. The benchmark compares against this.
    Bare { dir: PathBuf },
}

pub struct Launch {
    /// Letters, digits and hyphens.
    pub id: String,
    pub engine: EngineKind,
    pub program: PathBuf,
    pub machine: Machine,
    /// For a restore, the one that the guest booted with.
    pub baseline: Option<Baseline>,
    pub confinement: Confinement,
    pub network: Arc<Namespace>,
    /// Block devices or regular files: the root disk, then those of the first spare drives.
    pub disks: Vec<PathBuf>,
}

/// What a jail's label holds after the node's name.
#[derive(Serialize, Deserialize)]
pub(crate) struct Label {
    version: u32,
    pub(crate) id: String,
    pub(crate) engine: EngineKind,
    pub(crate) machine: Machine,
}

impl Label {
    /// Its guest's memory, a saved copy of all of that, and what the VMM and the kernel need for it.
    fn limits(&self) -> Limits {
        let (guest, cpus) = (self.machine.memory_bytes(), u64::from(self.machine.cpus));
        let own = (128 + 8 * u64::from(self.engine.overhead_mib())) << 20;
        Limits {
            memory_bytes: 2 * guest + guest / 32 + own,
            cpu_percent: 100 * cpus + 50,
            threads: cpus + 128,
        }
    }
}

/// A jailed VMM that has no VM yet. It ends when dropped.
pub struct Vacant(Vm);

impl Vacant {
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

        let (mut cgroup, mut spill) = (None, None);
        let (mut command, root) = match confinement {
            Confinement::Jail(jailer) => {
                // A snapshot is written into the jail, which so needs room for every page of the
                // guest.
                let saved_bytes = machine.memory_bytes() + STATE_BYTES;
                let root = Root::tmpfs(saved_bytes)?;
                let text = format!("{}\n{}", jailer.node, serde_json::to_string(&label)?);
                root.write(LABEL, text.as_bytes(), 0o400)?;
                // A VM must start on a full disk too, so it does without this file if need be.
                spill =
                    jailer.scratch.as_ref().and_then(|it| tempfile::NamedTempFile::new_in(it).ok());
                if let Some(file) = &spill {
                    rustix::fs::fchmod(file, 0o666.into())?;
                    let source = file.path().into();
                    entries.push(Entry { name: SPILL.into(), source, writable: true });
                }
                cgroup = jailer.cgroups.as_ref().map(|cgroups| cgroups.of(&label.id));
                let cgroups = cgroup.as_ref().map(|it| it.make(&label.limits())).transpose()?;
                let sizes = entries.iter().flat_map(|entry| entry.source.metadata());
                let largest_file = sizes.map(|file| file.len()).fold(saved_bytes, u64::max);
                let bounds = Bounds { network, cgroups: cgroups.unwrap_or_default(), largest_file };
                (jail::jailed(&program, &root, &needs, &entries, bounds)?, root)
            }
            Confinement::Bare { dir } => {
                (jail::bare(&program, &dir, &entries, network)?, Root::open(&dir)?)
            }
        };
        for name in drives {
            root.write(&name, &[], 0o666)?;
        }
        root.mknod(Path::new(CONSOLE), FileType::Fifo, 0)?;
        let console = Console::open(&root)?;
        let output = root.entry(CONSOLE, FileType::Fifo, OFlags::RDWR)?;
        if !needs.memory_on_stdin {
            command.stdin(std::process::Stdio::null());
        }
        command.args(&needs.args).env_clear().stdout(output.try_clone()?).stderr(output);
        if let Some(fd) = needs.inherited {
            jail::inherit(&mut command, fd);
        }
        let mut child = command.spawn()?;
        drop(spill);
        match Process::new(Pid::from_child(&child), root, console) {
            Ok(mut process) => {
                process.cgroup = cgroup;
                // If the host's OOM killer does fire, one guest is a smaller loss than the node.
                let _ = std::fs::write(process.proc_path("oom_score_adj"), "500");
                Ok(Self { label, process })
            }
            Err(error) => child.kill().and_then(|()| child.wait()).and(Err(error)),
        }
    }

    /// Every jailed VM that an earlier run of the node left. A VM may be paused or half started,
    /// or be a [`Vacant`] VMM.
    pub fn adopt(Jailer { node, cgroups, .. }: &Jailer) -> Result<Vec<Self>, Error> {
        let found = Process::find(&format!("{node}\n")).map_err(Error::at("look for VMs"))?;
        let labelled = |(label, mut process): (String, Process)| {
            let label: Label = serde_json::from_str(&label).ok()?;
            process.cgroup = cgroups.as_ref().map(|cgroups| cgroups.of(&label.id));
            Some(Self { label, process })
        };
        Ok(found.into_iter().filter_map(labelled).collect())
    }
}
