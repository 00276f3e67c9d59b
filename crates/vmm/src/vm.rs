//! A running VM.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use coppice_protocol::records::Verdict;
use rustix::fs::OFlags;

use crate::confinement::Label;
use crate::engine::EngineKind;
use crate::memory::{Dirty, Pages};
use crate::meter::Meter;
use crate::process::Process;
use crate::root::{DIRTY, SPILL, STATE};
use crate::{Error, blocking};

/// How long a VMM may take over one request. Saving much memory under emulation is slow.
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// Below this much, Firecracker copies its dirty pages sooner than we would find them.
const WORTH_READING_IN_PLACE: u64 = 128 << 20;

/// How a VM's pages are saved.
#[derive(Clone, Copy, Default)]
pub struct Saving {
    /// The VM stays paused until they have been read, so they may need no copy.
    pub in_place: bool,
    /// A copy goes to the disk, which is slower and takes no memory.
    pub on_disk: bool,
}

/// Ends when dropped.
pub struct Vm {
    pub(crate) label: Label,
    pub(crate) process: Process,
    /// Whether this server has saved it before.
    pub(crate) was_saved: AtomicBool,
}

impl Vm {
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
        let pidfd = self.process.pidfd.clone();
        crate::Switch(Arc::new(move |signal| {
            let _ = rustix::process::pidfd_send_signal(&*pidfd, signal);
        }))
    }

    pub fn meter(&self) -> Meter {
        Meter(self.process.pid)
    }

    /// Lets other VMs have a contended CPU first, or no longer. Without a cgroup it does nothing.
    pub fn set_low_priority(&self, is_low: bool) {
        let _ = self.process.cgroup.as_ref().map(|cgroup| cgroup.set_low_priority(is_low));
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
            let is_first = !self.was_saved.swap(true, Ordering::Relaxed);
            // Firecracker's own record of dirty pages leaves out what earlier saves have taken.
            let is_quicker = self.label.engine == EngineKind::Qemu
                || is_first && self.meter().private_bytes() >= Some(WORTH_READING_IN_PLACE);
            let mapping = if how.in_place && is_quicker {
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

    /// Waits for the VMM to end, and returns the last that it or its guest printed.
    pub async fn exited(&self) -> String {
        self.process.exited().await;
        self.process.console.console_excerpt()
    }

    /// Who ended the VMM, once it has exited.
    pub fn verdict(&self) -> Verdict {
        crate::exit::verdict(&*self.process.pidfd)
    }

    /// Ends the VMM and waits until it is gone.
    pub async fn kill(&self) {
        self.process.kill();
        self.process.exited().await;
    }

    /// Runs one step, unless the VMM ends first or takes too long.
    pub(crate) async fn watch<T>(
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
        let console_excerpt = tokio::time::timeout(Duration::from_millis(250), self.exited()).await;
        Err(Error { step, source, console_excerpt: console_excerpt.unwrap_or_default() })
    }
}
