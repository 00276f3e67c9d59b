//! What the two engines have in common.

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use coppice_layers::Stack;
use serde::{Deserialize, Serialize};

use crate::Baseline;
use crate::confinement::Needs;
use crate::firecracker::Firecracker;
use crate::launch::Launch;
use crate::memory::Mapping;
use crate::process::Process;
use crate::qemu::Qemu;

/// Kernel arguments for both engines. Huge pages are left to those who ask, because one touched
/// byte of a huge page would put 2 MiB into the next capture.
const KERNEL_ARGS: &str = "quiet loglevel=3 panic=-1 audit=0 \
    transparent_hugepage=madvise init_on_alloc=0 swiotlb=noforce cryptomgr.notests";

pub(crate) fn guest_mac() -> String {
    coppice_protocol::control::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}

pub(crate) fn kernel_args(start: &Start) -> String {
    match start {
        Start::Boot { args, .. } => format!("{KERNEL_ARGS} {args}"),
        _ => KERNEL_ARGS.to_owned(),
    }
}

/// Besides the root disk. Each takes one of a microVM's few interrupt lines.
pub const MAX_DRIVES: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EngineKind {
    Firecracker,
    Qemu,
}

impl EngineKind {
    /// Whether memory that a guest frees goes back to the host by itself.
    pub fn reports_free_pages(self) -> bool {
        self == Self::Firecracker
    }

    /// Whether its process can start before its VM is known. QEMU opens its memory as it starts.
    pub fn can_wait(self) -> bool {
        self == Self::Firecracker
    }

    /// The private memory of a VMM whose guest has changed nothing.
    pub fn overhead_mib(self) -> u32 {
        match self {
            Self::Firecracker => 2,
            Self::Qemu => 32,
        }
    }

    pub(crate) fn engine(self) -> &'static dyn Engine {
        match self {
            Self::Firecracker => &Firecracker,
            Self::Qemu => &Qemu,
        }
    }
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        })
    }
}

/// A VM's hardware besides its root disk and network card. A snapshot freezes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u32,
    pub memory_mib: u32,
    pub balloon: bool,
    /// Drives that are empty unless a launch puts a disk behind them.
    pub spare_drives: u8,
}

impl Machine {
    pub fn new(cpus: u32, memory_mib: u32) -> Self {
        Self { cpus, memory_mib, balloon: true, spare_drives: 2 }
    }

    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    /// In the order in which the guest finds them.
    pub(crate) fn drive_names(&self) -> impl Iterator<Item = String> + use<> {
        std::iter::once(crate::root::DISK.to_owned()).chain(self.spare_drive_names())
    }

    pub(crate) fn spare_drive_names(&self) -> impl Iterator<Item = String> + use<> {
        (0..self.spare_drives).map(|index| format!("spare{index}"))
    }
}

/// How a VM comes to life.
#[derive(Clone)]
pub enum Start {
    Boot {
        kernel: PathBuf,
        initramfs: PathBuf,
        /// Kernel arguments besides those that the engine needs.
        args: String,
    },
    Restore {
        /// What [`crate::Vm::save`] returned.
        state: Arc<[u8]>,
        /// A file of guest memory, which is mapped privately.
        memory: PathBuf,
        /// Pages to write over that mapping before the guest runs.
        delta: Option<Arc<Stack>>,
    },
}

/// One kind of VMM. Implementations keep no state and make a connection for each call, so a VM is
/// driven in the same way by the node that started it and by one that adopted it.
#[async_trait]
pub trait Engine: Send + Sync {
    /// The command line, and what the jail must offer. This may block. `start` is absent for an
    /// [`crate::IdleVmm`].
    fn needs(&self, launch: &Launch, start: Option<&Start>) -> io::Result<Needs>;

    /// Takes a new process to a running guest.
    async fn start(
        &self,
        process: &Process,
        machine: &Machine,
        baseline: Option<Baseline>,
        start: &Start,
    ) -> io::Result<()>;

    /// Tells a restored guest that a spare drive is no longer empty.
    async fn announce(&self, process: &Process, drive: &str, bytes: u64) -> io::Result<()>;

    /// Asks the guest to put `mib` of its memory into its balloon, where the host frees it.
    async fn balloon(&self, process: &Process, machine: &Machine, mib: u32) -> io::Result<()>;

    /// Stops the vCPUs.
    async fn pause(&self, process: &Process) -> io::Result<()>;

    /// Lets the vCPUs run. It does nothing if they are running.
    async fn resume(&self, process: &Process) -> io::Result<()>;

    /// Drains the disks of a paused VM and writes its device state, and its changed pages into
    /// the sparse `file`, keeping the pages that this holds already.
    async fn save(&self, process: &Process, machine: &Machine, file: &str) -> io::Result<()>;

    /// Like [`Self::save`], but returns the place of all pages that were written since the start,
    /// and does not copy them. The next save finds them again. `None` if it had to copy after all.
    async fn save_in_place(
        &self,
        process: &Process,
        machine: &Machine,
        file: &str,
    ) -> io::Result<Option<Mapping>>;
}
