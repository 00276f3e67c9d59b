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

use crate::console::Console;
use crate::engine::{EngineKind, Machine, Start};
use crate::jail::{self, Entry};
use crate::memory::{Dirty, Pages};
use crate::process::Process;
use crate::root::{CONSOLE, DIRTY, DISK, INITRAMFS, KERNEL, LABEL, MEMORY, Root, STATE};
use crate::{Error, blocking};

/// How long a VMM may take over one request. Saving much memory under emulation is slow.
const TIME_LIMIT: Duration = Duration::from_secs(300);

pub enum Confinement {
    /// In a jail, where [`Vm::adopt`] finds it again for the same `node`.
    Jail { node: String },
    /// Unconfined, in an empty folder. The benchmark compares against this.
    Bare { dir: PathBuf },
}

pub struct Launch {
    /// Letters, digits and hyphens.
    pub id: String,
    pub engine: EngineKind,
    pub program: PathBuf,
    pub machine: Machine,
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

/// Ends when dropped.
pub struct Vm {
    label: Label,
    process: Process,
}

impl Vm {
    /// Starts a VMM, and returns once its vCPUs run.
    pub async fn launch(launch: Launch) -> Result<Self, Error> {
        let start = launch.start.clone();
        let vm = blocking(move || Self::spawn(launch)).await.map_err(Error::at("start the VMM"))?;
        let step = match start {
            Start::Boot { .. } => "boot the VM",
            Start::Restore { .. } => "restore the VM",
        };
        let Label { engine, machine, .. } = &vm.label;
        vm.watch(step, engine.engine().start(&vm.process, machine, &start)).await?;
        Ok(vm)
    }

    fn spawn(launch: Launch) -> io::Result<Self> {
        let needs = launch.engine.engine().needs(&launch)?;
        let Launch { id, engine, program, machine, confinement, network, disks, start } = launch;
        let label = Label { version: 1, id, engine, machine };
        let network = network.as_fd().try_clone_to_owned()?;

        let read_only = |name: &str, source: &Path| Entry {
            name: name.into(),
            source: source.into(),
            writable: false,
        };
        let mut entries = match &start {
            Start::Boot { kernel, initramfs } => vec![
                read_only(KERNEL, kernel),
                read_only(INITRAMFS, initramfs),
                read_only(MEMORY, Path::new("/dev/zero")),
            ],
            Start::Restore { memory, .. } => vec![read_only(MEMORY, memory)],
        };
        let mut drives = std::iter::once(DISK.to_owned()).chain(machine.spare_drive_names());
        let disks = disks.into_iter().zip(&mut drives);
        entries.extend(disks.map(|(source, name)| Entry { name, source, writable: true }));

        let (mut command, root) = match confinement {
            Confinement::Jail { node } => {
                // Room for every page of the guest to be dirty, and for its device state.
                let root = Root::tmpfs(machine.memory_bytes() + (32 << 20))?;
                let text = format!("{node}\n{}", serde_json::to_string(&label)?);
                root.write(LABEL, text.as_bytes(), 0o400)?;
                (jail::jailed(&program, &root, &needs, &entries, network)?, root)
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
        match Process::new(Pid::from_child(&child), root, console) {
            Ok(process) => Ok(Self { label, process }),
            Err(error) => child.kill().and_then(|()| child.wait()).and(Err(error)),
        }
    }

    /// Every jailed VM that an earlier run of `node` left. A VM may be paused or half started.
    pub fn adopt(node: &str) -> Result<Vec<Self>, Error> {
        let found = Process::find(&format!("{node}\n")).map_err(Error::at("look for VMs"))?;
        let labelled = |(label, process): (String, Process)| {
            Some(Self { label: serde_json::from_str(&label).ok()?, process })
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

    /// How long the VMM's most hindered thread has waited for one of the host's CPUs.
    pub fn stalled(&self) -> Duration {
        let threads = std::fs::read_dir(self.process.proc_path("task")).into_iter().flatten();
        let waited = |thread: std::fs::DirEntry| {
            let times = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
            times.split(' ').nth(1)?.parse().ok()
        };
        Duration::from_nanos(threads.flatten().filter_map(waited).max().unwrap_or(0))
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
    pub async fn save(&self) -> Result<(Arc<[u8]>, Dirty), Error> {
        self.save_pages(false).await
    }

    /// A cheaper [`Self::save`], for a VM that stays paused until its pages have been read.
    pub async fn save_in_place(&self) -> Result<(Arc<[u8]>, Dirty), Error> {
        self.save_pages(true).await
    }

    async fn save_pages(&self, in_place: bool) -> Result<(Arc<[u8]>, Dirty), Error> {
        let (root, machine) = (&self.process.root, &self.label.machine);
        self.watch("save the VM", async {
            root.remove(STATE)?;
            let engine = self.label.engine.engine();
            let mapping = if in_place {
                engine.save_in_place(&self.process, machine).await?
            } else {
                engine.save(&self.process, machine).await.map(|()| None)?
            };
            let pages = match mapping {
                Some(mapping) => Pages::InPlace(mapping),
                None => Pages::Copied(root.file(DIRTY, OFlags::RDONLY)?),
            };
            Ok((root.read(STATE)?.into(), Dirty { pages, size: machine.memory_bytes() }))
        })
        .await
    }

    /// Call this once the saved pages are recorded elsewhere.
    pub async fn forget_dirty(&self) -> Result<(), Error> {
        let root = self.process.root.clone();
        blocking(move || root.remove(DIRTY)).await.map_err(Error::at("free saved pages"))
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
