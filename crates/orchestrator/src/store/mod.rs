//! A node's layers. They are kept for as long as a record or a running operation uses them.
//!
//! With a repository, a layer is uploaded once it is durable, and its file is a cache from then on.

mod collect;
mod origins;
mod peers;
mod prefetch;
pub(crate) mod repository;
mod space;
mod upload;

pub(crate) use collect::SHARED_SWEEP_INTERVAL;
pub use upload::Safety;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use coppice_blockd::Blockd;
use coppice_catalog::Catalog;
use coppice_image::{Access, Connections};
use coppice_layers::{LayerDir, LayerId};
use coppice_store::{Cache, Limits, Location, Repository};
use coppice_supervise::supervise;
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};
use tokio::task::JoinSet;

use self::collect::Freed;
use self::upload::Outbox;
use crate::blocking;
use crate::error::{Context, Error, Result};
use crate::locks::Locks;
use crate::manifest::Manifest;
use crate::member::{Exclusive, Member, Peers};

/// Where a node keeps what it stores, besides its data folder.
#[derive(Clone, Default)]
pub struct Storage {
    /// The catalog remembers it.
    pub repository: Option<Location>,
    /// The data folder remembers it.
    pub catalog: Option<PathBuf>,
    /// If absent, half of the file system.
    pub cache_bytes: Option<u64>,
    /// How long a read waits for what is not cached, if not five minutes.
    pub fetch_seconds: Option<u32>,
}

pub(crate) struct Store {
    /// Reading it may wait for a fetch.
    pub(crate) dir: LayerDir,
    /// The same folder, for work that must not wait. What is not here reads as damage.
    pub(crate) local: LayerDir,
    pub(crate) catalog: Arc<Catalog>,
    /// Present in a cluster.
    pub(crate) member: Option<Arc<Member>>,
    /// Read-locked from reading a record until its layers are pinned.
    pub(crate) reading: RwLock<()>,
    /// Write-locked from removing a layer's file until the catalog has forgotten its copies.
    forgetting: RwLock<()>,
    uses: Mutex<Uses>,
    released: Notify,
    has_garbage: Notify,
    freed: Freed,
    cache: Arc<Cache>,
    repository: Option<Arc<Repository>>,
    outbox: Outbox,
    registries: Access,
    connections: Connections,
    /// Absent while the running daemon is from before layers had holes, and once the node closes.
    blockd: Mutex<Option<Blockd>>,
    /// The memory layers whose starts are being recorded.
    recording: Mutex<HashSet<LayerId>>,
    locks: Locks,
}

#[derive(Default)]
struct Uses {
    /// The sandboxes that the last run left have pinned their layers.
    is_complete: bool,
    pins: HashMap<LayerId, usize>,
    /// Not pinned, and not yet looked up in the catalog.
    loose: HashSet<LayerId>,
    /// Being collected. A pin takes a layer out again.
    condemned: HashSet<LayerId>,
}

/// Layers that stay for as long as this lives, whatever the catalog says.
pub(crate) struct Pins {
    store: Arc<Store>,
    layers: Vec<LayerId>,
}

/// A manifest whose layers are pinned, and the device state that goes with its memory.
pub struct Snapshot {
    pub manifest: Manifest,
    pub state: Arc<[u8]>,
    _pins: Pins,
}

impl Store {
    pub(crate) async fn open(
        data_dir: &Path,
        catalog: Arc<Catalog>,
        member: Option<Arc<Member>>,
        storage: &Storage,
        registries: Access,
    ) -> Result<Arc<Self>> {
        let repository = repository::open(data_dir, &catalog, storage).await?;
        let plain = LayerDir::open(data_dir.join("layers"))?;
        let disk = rustix::fs::statvfs(plain.path()).step("measure the disk")?;
        let limits = Limits {
            bytes: storage.cache_bytes.unwrap_or(disk.f_blocks * disk.f_frsize / 2),
            patience: Duration::from_secs(storage.fetch_seconds.unwrap_or(300).into()),
        };
        let store = Arc::new_cyclic(|store: &Weak<Self>| {
            let cache = Cache::new(plain.clone(), limits, store.clone());
            Self {
                dir: plain.fetching(cache.fetcher()),
                local: plain,
                catalog,
                member,
                reading: RwLock::default(),
                forgetting: RwLock::default(),
                uses: Mutex::default(),
                released: Notify::new(),
                has_garbage: Notify::new(),
                freed: Freed::default(),
                cache,
                repository,
                outbox: Outbox::default(),
                registries,
                connections: Connections::default(),
                blockd: Mutex::default(),
                recording: Mutex::default(),
                locks: Locks::default(),
            }
        });
        store.cache.load().await.step("survey the cache")?;
        Ok(store)
    }

    /// Starts the block daemon, or finds it, and the work that has no end.
    pub(crate) async fn serve(
        self: &Arc<Self>,
        daemon: coppice_blockd::Config,
        chores: &mut JoinSet<()>,
    ) -> Result<Blockd> {
        let cache = self.cache.clone();
        chores.spawn(coppice_blockd::supply(&daemon.dir, move |wanted| {
            let cache = cache.clone();
            async move { cache.serve(wanted).await }
        })?);
        let blockd = Blockd::start(daemon).await?;
        match blockd.touched().await {
            Ok(_) => *self.blockd.lock() = Some(blockd.clone()),
            Err(_) => tracing::warn!("{}", prefetch::OLD_DAEMON),
        }
        let (collector, deleter) = (self.clone(), self.clone());
        chores.spawn(supervise("the collector", move || collector.clone().keep_collecting()));
        chores.spawn(supervise("the sweep", move || deleter.clone().keep_deleting()));
        self.start_uploads(chores).await?;
        Ok(blockd)
    }

    /// Frees what nothing uses before any request comes, since the cache of a layer that another
    /// node has freed would pass for that layer.
    pub(crate) async fn recovered(self: &Arc<Self>) {
        self.uses.lock().is_complete = true;
        // A node must start on a full disk. The background collector tries again.
        let _ = self.collect().await;
    }

    pub(crate) async fn close(self: &Arc<Self>) -> Result<()> {
        self.blockd.lock().take();
        let Some(member) = &self.member else {
            self.collect().await?;
            return Ok(self.catalog.sync().await?);
        };
        // A node must stop while its catalog is away.
        if member.has_lease() && self.collect().await.is_ok() {
            member.leave().await;
        }
        Ok(())
    }

    /// A lock that holds on this node, and in its cluster if it has one.
    pub(crate) async fn exclusive(&self, name: String) -> Result<Exclusive> {
        Exclusive::take(self.locks.lock(name.clone()).await, self.member.as_ref(), name).await
    }

    pub(crate) fn peers(&self) -> Option<&dyn Peers> {
        self.member.as_ref()?.peers.get().map(Box::as_ref)
    }

    pub(crate) fn pin(self: &Arc<Self>, layers: &[LayerId]) -> Pins {
        let mut uses = self.uses.lock();
        for layer in layers {
            *uses.pins.entry(*layer).or_default() += 1;
            uses.loose.remove(layer);
            uses.condemned.remove(layer);
        }
        Pins { store: self.clone(), layers: layers.to_vec() }
    }

    pub(crate) fn snapshot(
        self: &Arc<Self>,
        manifest: Manifest,
        state: Arc<[u8]>,
    ) -> Arc<Snapshot> {
        Arc::new(Snapshot { _pins: self.pin(&manifest.layers()), manifest, state })
    }

    /// Makes layers durable, and has them uploaded. This must come before the record that names them.
    pub(crate) async fn sync(self: &Arc<Self>, layers: Vec<LayerId>) -> Result<()> {
        let store = self.clone();
        blocking(move || store.dir.sync(&layers).map(|()| store.post(&layers))).await
    }

    /// Like [`Self::sync`], for a record that other nodes may read: it waits for the uploads.
    pub(crate) async fn publish(self: &Arc<Self>, layers: Vec<LayerId>) -> Result<()> {
        self.sync(layers.clone()).await?;
        if self.member.is_none() {
            return Ok(());
        }
        self.catalog.vouch(&layers).await?;
        self.send_all(&layers).await?;
        match self.catalog.without_copy(&layers).await?.first() {
            Some(layer) => {
                Err(Error::Unavailable(format!("layer {layer} was freed meanwhile; try again")))
            }
            None => Ok(()),
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        let Uses { pins, loose, .. } = &mut *self.store.uses.lock();
        for layer in &self.layers {
            let count = pins.entry(*layer).or_insert(1);
            *count -= 1;
            if *count == 0 {
                pins.remove(layer);
                loose.insert(*layer);
                self.store.released.notify_one();
            }
        }
    }
}
