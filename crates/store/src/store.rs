//! The state of a node's layer store.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use coppice_blockd::Blockd;
use coppice_catalog::Catalog;
use coppice_image::{Access, Connections};
use coppice_layers::{LayerDir, LayerId};
use coppice_model::{Error, Manifest, Result};
use coppice_protocol::storage::Collected;
use coppice_repository::{Cache, Repository};
use coppice_tasks::{Tasks, blocking};
use coppice_vmm::Machine;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, watch};

use crate::data_dir::DataDir;
use crate::keyring::Keyring;
use crate::ownership::{Exclusive, Ownership};
use crate::pins::{PinTable, Pins, Snapshot};

pub struct Store {
    /// Reading it may wait for a fetch.
    pub dir: LayerDir,
    /// The same folder, for work that must not wait. What is not here reads as damage.
    pub local: LayerDir,
    pub cache: Arc<Cache>,
    pub catalog: Arc<Catalog>,
    pub ownership: Arc<dyn Ownership>,
    /// Read-locked from reading a record until its layers are pinned.
    pub reading: tokio::sync::RwLock<()>,
    /// Write-locked from removing a layer's file until the catalog has forgotten its copies.
    pub(crate) forgetting: tokio::sync::RwLock<()>,
    pub tasks: Arc<Tasks>,
    pub(crate) pins: Arc<PinTable>,
    pub(crate) has_garbage: Notify,
    /// Since the node started.
    pub(crate) freed: Mutex<Collected>,
    pub(crate) repository: Option<Arc<Repository>>,
    pub(crate) outbox: Outbox,
    pub(crate) registries: Access,
    pub(crate) connections: Connections,
    /// It tells the cache what guests have read. Absent until it has started.
    pub(crate) blockd: Mutex<Option<Blockd>>,
    /// The top layers of the templates and images whose starts are being recorded.
    pub(crate) recording: Mutex<HashSet<LayerId>>,
}

/// The layers that wait for their upload. It is filled again from the layer folder when a node starts.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) order: Mutex<VecDeque<LayerId>>,
    pub(crate) has_more: Notify,
    pub(crate) unsent: watch::Sender<Unsent>,
}

#[derive(Default)]
pub(crate) struct Unsent {
    pub(crate) sizes: HashMap<LayerId, u64>,
    pub(crate) bytes: u64,
    /// Of the latest upload.
    pub(crate) failure: Option<String>,
}

impl Store {
    /// A lock that holds on this node, and in its cluster if it has one.
    pub async fn exclusive(&self, name: String) -> Result<Exclusive> {
        self.ownership.lock(self.tasks.locks.lock(name.clone()).await, name).await
    }

    pub fn pin(&self, layers: &[LayerId]) -> Pins {
        self.pins.pin(layers)
    }

    /// Has `layers` freed soon, unless something still uses them.
    pub fn review(&self, layers: &[LayerId]) {
        drop(self.pin(layers));
    }

    /// A new stack of `bytes` that holds only zeros.
    pub async fn empty_stack(&self, bytes: u64) -> Result<(Vec<LayerId>, Pins)> {
        let (dir, id) = (self.dir.clone(), LayerId::random());
        let pins = self.pin(&[id]);
        blocking(move || dir.writer(id, bytes)?.finish().map(|layers| (layers, pins))).await
    }

    /// Checks the layers that this process has neither written nor checked since their files last
    /// changed. The others are a cache, which mends itself.
    pub async fn verify(&self, mut layers: Vec<LayerId>) -> Result<()> {
        let dir = self.dir.clone();
        layers.retain(|&layer| dir.is_whole(layer));
        blocking(move || layers.iter().rev().try_for_each(|&it| dir.verify_unless_known(it))).await
    }

    /// Bounds the work that reads whole layers, which would otherwise take all of the disk's time.
    pub async fn turn_to_read_all(&self) -> OwnedSemaphorePermit {
        self.tasks.locks.turn("read whole layers".into(), self.tasks.cores.div_ceil(4)).await
    }

    pub fn snapshot(&self, manifest: Manifest, state: Arc<[u8]>) -> Arc<Snapshot> {
        Arc::new(Snapshot { _pins: self.pin(&manifest.kept_layers()), manifest, state })
    }

    /// A snapshot's disks without its memory, to be booted on `machine`.
    pub fn to_boot(&self, disk: &Snapshot, machine: Machine) -> Arc<Snapshot> {
        self.snapshot(Manifest { machine, memory: None, ..disk.manifest.clone() }, Arc::default())
    }

    /// Saved memory has the size that it has. A disk can boot in any.
    pub fn resize(
        &self,
        saved: Arc<Snapshot>,
        machine: Machine,
        reboot: bool,
    ) -> Result<Arc<Snapshot>> {
        let Machine { cpus, memory_mib, spare_drives, .. } = saved.manifest.machine;
        if machine == saved.manifest.machine {
            Ok(saved)
        } else if reboot || saved.manifest.memory.is_none() {
            Ok(self.to_boot(&saved, machine))
        } else {
            Err(Error::Invalid(format!(
                "its saved memory has cpuCount {cpus}, memoryMB {memory_mib} and room for {spare_drives} \
                 drives: to boot its disk in another size, add `memory: false`"
            )))
        }
    }

    pub fn keyring(&self, data_dir: &DataDir) -> Keyring {
        Keyring::new(data_dir.path(), self.repository.clone())
    }

    pub fn failed(&self, error: &std::io::Error) -> Error {
        let name = self.repository.as_ref().map(|it| it.location.to_string()).unwrap_or_default();
        Error::Unavailable(format!("the repository {name} failed: {error}"))
    }
}
