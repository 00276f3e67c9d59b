//! A running VM.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_net::Namespace;
use rustix::fs::{FileType, OFlags};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroups, Limits};
use crate::console::Console;
use crate::engine::{EngineKind, Machine, Start};
use crate::jail::{self, Bounds, Entry};
use crate::memory::{Dirty, Pages};
use crate::meter::Meter;
use crate::process::Process;
use crate::root::{CONSOLE, DIRTY, INITRAMFS, KERNEL, LABEL, MEMORY, Root, SPILL, STATE};
use crate::{Error, blocking};

/// How long a VMM may take over one request. Saving much memory under emulation is slow.
const TIME_LIMIT: Duration = Duration::from_secs(300);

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

/// How a VM's pages are saved.
#[derive(Clone, Copy, Default)]
pub struct Saving {
    /// The VM stays paused until they have been read, so they may need no copy.
    pub in_place: bool,
    /// A copy goes to the disk, which is slower and takes no memory.
    pub on_disk: bool,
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
    pub baseline: Option<crate::Baseline>,
    pub confinement: Confinement,
    pub network: Arc<Namespace>,
    /// Block devices or regular files: the root disk, then those of the first spare drives.
    pub disks: Vec<PathBuf>,
    pub start: Start,
}

/// What a jail's label holds after the node's name.
#[derive(Serialize, Deserialize)]
struct Label {
    version: u32,
    id: String,
    engine: EngineKind,
    machine: Machine,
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

/// Ends when dropped.
pub struct Vm {
    label: Label,
    process: Process,
}

impl Vm {
    /// Starts a VMM, and returns once its vCPUs run. `spawned` is called once it has a process.
    pub async fn launch(launch: Launch, spawned: impl FnOnce()) -> Result<Self, Error> {
        let (start, baseline) = (launch.start.clone(), launch.baseline);
        let vm = blocking(move || Self::spawn(launch)).await.map_err(Error::at("start the VMM"))?;
        spawned();
        let step = match start {
            Start::Boot { .. } => "boot the VM",
            Start::Restore { .. } => "restore the VM",
        };
        let Label { engine, machine, .. } = &vm.label;
        vm.watch(step, engine.engine().start(&vm.process, machine, baseline, &start)).await?;
        Ok(vm)
    }

    fn spawn(launch: Launch) -> io::Result<Self> {
        let needs = launch.engine.engine().needs(&launch)?;
        let Launch { id, engine, program, machine, confinement, network, disks, start, .. } =
            launch;
        let label = Label { version: 1, id, engine, machine };
        let network = network.as_fd().try_clone_to_owned()?;

        let read_only = |name: &str, source: &Path| Entry {
            name: name.into(),
            source: source.into(),
            writable: false,
        };
        let mut entries = match &start {
            Start::Boot { kernel, initramfs, .. } => vec![
                read_only(KERNEL, kernel),
                read_only(INITRAMFS, initramfs),
                read_only(MEMORY, Path::new("/dev/zero")),
            ],
            Start::Restore { memory, .. } => vec![read_only(MEMORY, memory)],
        };
        let mut drives = machine.drive_names();
        let disks = disks.into_iter().zip(&mut drives);
        entries.extend(disks.map(|(source, name)| Entry { name, source, writable: true }));

        let (mut cgroup, mut spill) = (None, None);
        let (mut command, root) = match confinement {
            Confinement::Jail(jailer) => {
                // Every page of the guest may be dirty.
                let saved_bytes = machine.memory_bytes() + STATE_BYTES;
                let root = Root::tmpfs(saved_bytes)?;
                let text = format!("{}\n{}", jailer.node, serde_json::to_string(&label)?);
                root.write(LABEL, text.as_bytes(), 0o400)?;
                // A VM starts on a full disk too.
                spill =
                    jailer.scratch.as_ref().and_then(|it| tempfile::NamedTempFile::new_in(it).ok());
                if let Some(file) = &spill {
                    rustix::fs::fchmod(file, 0o666.into())?;
                    entries.push(Entry { writable: true, ..read_only(SPILL, file.path()) });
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

    /// Every jailed VM that an earlier run of the node left. A VM may be paused or half started.
    pub fn adopt(Jailer { node, cgroups, .. }: &Jailer) -> Result<Vec<Self>, Error> {
        let found = Process::find(&format!("{node}\n")).map_err(Error::at("look for VMs"))?;
        let labelled = |(label, mut process): (String, Process)| {
            let label: Label = serde_json::from_str(&label).ok()?;
            process.cgroup = cgroups.as_ref().map(|cgroups| cgroups.of(&label.id));
            Some(Self { label, process })
        };
        Ok(found.into_iter().filter_map(labelled).collect())
    }

    pub fn id(&self) -> &str {
        &self.label.id
    }

    /// The network namespace that the VMM is in.
    pub fn network(&self) -> Result<OwnedFd, Error> {
        let file = File::open(self.process.proc_path("ns/net"));
        Ok(file.map_err(Error::at("open the VM's network namespace"))?.into())
    }

    /// Tells the guest the size of the disks behind its first spare drives.
    pub async fn announce(&self, sizes: impl Iterator<Item = u64>) -> Result<(), Error> {
        let Label { engine, machine, .. } = &self.label;
        for (name, bytes) in machine.spare_drive_names().zip(sizes) {
            let announce = engine.engine().announce(&self.process, &name, bytes);
            self.watch("attach a drive", announce).await?;
        }
        Ok(())
    }

    pub fn switch(&self) -> crate::Switch {
        crate::Switch(self.process.pidfd.clone())
    }

    pub fn meter(&self) -> Meter {
        Meter(self.process.pid)
    }

    /// Lets other VMs have a contended CPU first, or no longer. Without a cgroup it does nothing.
    pub fn give_way(&self, gives_way: bool) {
        let _ = self.process.cgroup.as_ref().map(|cgroup| cgroup.give_way(gives_way));
    }

    /// See [`crate::Engine::balloon`].
    pub async fn balloon(&self, mib: u32) -> Result<(), Error> {
        let Label { engine, machine, .. } = &self.label;
        self.watch("size the balloon", engine.engine().balloon(&self.process, machine, mib)).await
    }

    pub async fn pause(&self) -> Result<(), Error> {
        self.watch("stop the VM", self.label.engine.engine().pause(&self.process)).await
    }

    pub async fn resume(&self) -> Result<(), Error> {
        self.watch("let the VM run", self.label.engine.engine().resume(&self.process)).await
    }

    /// Saves a paused VM, and returns its device state and its dirty pages.
    ///
    /// Pages stay in the jail until [`Self::forget_dirty`], and later saves add to them. So none
    /// is lost to a capture that fails afterwards, or to the death of the node.
    pub async fn save(&self, how: Saving) -> Result<(Arc<[u8]>, Dirty), Error> {
        let (root, machine) = (&self.process.root, &self.label.machine);
        self.watch("save the VM", async {
            root.remove(STATE)?;
            let engine = self.label.engine.engine();
            let file = self.file_for_pages(how.on_disk)?;
            // Writes past a file's end may make a file system fill the gaps.
            if file == SPILL {
                root.file(SPILL, OFlags::WRONLY)?.set_len(machine.memory_bytes())?;
            }
            let mapping = if how.in_place {
                engine.save_in_place(&self.process, machine, file).await?
            } else {
                engine.save(&self.process, machine, file).await.map(|()| None)?
            };
            let pages = match mapping {
                Some(mapping) => Pages::InPlace(mapping),
                None => Pages::Copied(root.file(file, OFlags::RDONLY)?),
            };
            let state = crate::state::pack(&root.read(STATE)?)?;
            Ok((state, Dirty { pages, size: machine.memory_bytes() }))
        })
        .await
    }

    /// Pages that are not yet forgotten decide, since the new ones must join them.
    fn file_for_pages(&self, on_disk: bool) -> io::Result<&'static str> {
        let len = |name| match self.process.root.file(name, OFlags::RDONLY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file?.metadata().map(|file| Some(file.len())),
        };
        Ok(match (len(DIRTY)?, len(SPILL)?) {
            (None, Some(len)) if len > 0 || on_disk => SPILL,
            _ => DIRTY,
        })
    }

    /// Whether its last save can do without a copy in memory.
    pub fn can_spill(&self) -> bool {
        self.label.engine == EngineKind::Qemu
            || self.file_for_pages(true).is_ok_and(|it| it == SPILL)
    }

    /// Call this once the saved pages are recorded elsewhere.
    pub async fn forget_dirty(&self) -> Result<(), Error> {
        let root = self.process.root.clone();
        let forget = move || {
            root.file(SPILL, OFlags::WRONLY).map_or(Ok(()), |file| file.set_len(0))?;
            root.remove(DIRTY)
        };
        blocking(forget).await.map_err(Error::at("free saved pages"))
    }

    /// See [`crate::Engine::save_full`].
    pub async fn save_full(&self) -> Result<(), Error> {
        self.watch("save the whole VM", self.label.engine.engine().save_full(&self.process)).await
    }

    /// Waits for the VMM to end, and returns the last that it or its guest printed.
    pub async fn exited(&self) -> String {
        self.process.exited().await;
        self.process.console.last_words()
    }

    /// Ends the VMM and waits until it is gone.
    pub async fn kill(&self) {
        self.process.kill();
        self.process.exited().await;
    }

    /// Runs one step, unless the VMM ends first or takes too long.
    async fn watch<T>(
        &self,
        step: &'static str,
        work: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Error> {
        let result = tokio::select! {
            biased;
            result = tokio::time::timeout(TIME_LIMIT, work) => result.unwrap_or_else(|e| Err(e.into())),
            () = self.process.exited() => Err(io::Error::other("the VMM ended")),
        };
        let source = match result {
            Ok(value) => return Ok(value),
            Err(source) => source,
        };
        // A VMM that is dying closes its socket a moment before it is gone.
        let last_words = tokio::time::timeout(Duration::from_millis(250), self.exited()).await;
        Err(Error { step, source, last_words: last_words.unwrap_or_default() })
    }
}
