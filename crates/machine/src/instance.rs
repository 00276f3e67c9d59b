//! What can be done with one VM.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_model::{Manifest, Memory, Result};
use coppice_net::Policy;
use coppice_store::{Learn, Snapshot};
use coppice_vmm::{Meter, Switch};
use futures_util::future::BoxFuture;

use crate::condition::{Condition, Loss};
use crate::events::Observer;
use crate::link::Link;

/// How a snapshot is to be started.
#[derive(Clone, Copy)]
pub enum Mode {
    /// Boot from its disk, even if it has memory.
    Boot,
    /// It is a template, so any number of VMs will map its memory.
    Shared,
    /// The same, for the pool.
    Warm,
    /// The same, for a generic guest on an image's disk.
    Image,
    /// This many VMs start from it, and no more.
    Copies(u32),
}

impl Mode {
    /// The memory to restore, unless the disk is to be booted.
    pub fn memory_of(self, snapshot: &Snapshot) -> Option<&Memory> {
        snapshot.manifest.memory.as_ref().filter(|_| !matches!(self, Self::Boot))
    }

    pub(crate) fn learning(self) -> Learn {
        match self {
            Self::Shared => Learn::Template,
            Self::Image => Learn::Image,
            _ => Learn::Nothing,
        }
    }

    /// What the stages of such a start are listed under.
    pub(crate) fn operation(self, snapshot: &Snapshot) -> &'static str {
        match self {
            Self::Warm => "warm",
            _ if self.memory_of(snapshot).is_some() => "start",
            _ => "boot",
        }
    }
}

/// What a capture keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    Everything,
    Disk,
}

impl Keep {
    pub fn memory_if(memory: bool) -> Self {
        if memory { Self::Everything } else { Self::Disk }
    }
}

/// What becomes of the VM after a capture that succeeded. After one that failed it runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Then {
    Run,
    StayStopped,
}

/// What leaves the page cache. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Uncache {
    /// The VM's memory layers.
    Layers,
    /// The zeros that its view gave for memory that the guest had not used before.
    FreeMemory,
    /// What it has written to its root disk, where its swap files are.
    Swap,
}

/// A VM with all that it runs on. Dropping it ends the VM, and releases the rest.
#[async_trait]
pub trait Instance: Send + Sync {
    /// The name of its VMM, its disk and its memory view.
    fn id(&self) -> &str;

    /// What the next capture builds on. It always has memory, perhaps of no layers.
    fn manifest(&self) -> &Manifest;

    fn link(&self) -> &Arc<Link>;

    fn switch(&self) -> Switch;

    /// Absent if it is no process of this host.
    fn meter(&self) -> Option<Meter>;

    /// Has what happens in the guest reported from here on.
    fn observe(&mut self, observer: Arc<dyn Observer>);

    async fn enforce(&mut self, policy: Policy) -> Result<()>;

    /// Stops the vCPUs.
    async fn pause(&self) -> Result<()>;

    /// Lets the VM run again. If it cannot, it is ended, and so will be reported as lost.
    async fn thaw(&self);

    /// Lets the guest's writes through on a nearly full disk. Neither its flush nor its VMM's stop
    /// can end while a write waits, so this fails if there is no room to give.
    async fn make_room(&self) -> Result<()>;

    /// Makes a snapshot of what changed since [`Self::rebase`], and says how long the guest stood
    /// still. Nothing is synced.
    ///
    /// The VM keeps the saved pages until [`Self::forget_saved`], so a caller that cannot record
    /// the snapshot just drops it.
    async fn capture(&mut self, keep: Keep, then: Then) -> Result<(Arc<Snapshot>, Duration)>;

    /// Takes `memory` and the disks' present stacks as what the next capture builds on.
    fn rebase(&mut self, memory: Option<Memory>);

    async fn forget_saved(&self) -> Result<()>;

    /// Makes what has been written to the disks part of the manifest.
    async fn seal(&mut self) -> Result<()>;

    /// Swaps the disks' sealed layers for those of `manifest`, which hold the same.
    async fn restack(&mut self, manifest: &Manifest) -> Result<()>;

    /// Whether a capture can do without a copy of the guest's pages in memory.
    fn can_spill(&self) -> bool;

    /// Carries the guest on from `saved`, its latest capture, with its identity and connections.
    async fn replace_vmm(self: Box<Self>, id: &str, saved: &Snapshot) -> Result<Box<dyn Instance>>;

    /// Lets other VMs have a contended CPU first, or no longer.
    fn set_low_priority(&self, is_low: bool);

    async fn balloon(&mut self, mib: u32) -> Result<()>;

    /// The work of dropping second copies from the page cache, which needs nothing more of this.
    fn uncache(&self, what: Uncache) -> BoxFuture<'static, Result<()>>;

    /// Waits until the guest cannot go on, and says why.
    async fn lost(&self) -> Loss;

    async fn condition(&self) -> Condition {
        Condition::default()
    }

    /// Ends the VM, and returns when its process is gone. The rest is released in the background.
    async fn end(self: Box<Self>);

    /// Lets go without ending anything, for the next run of the node to adopt.
    fn leave(self: Box<Self>);
}
