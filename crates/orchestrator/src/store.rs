//! Keeps layers for as long as a record or a running operation uses them, and frees the rest.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::Catalog;
use coppice_layers::{LayerDir, LayerId};
use coppice_protocol::error_chain;
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};

use crate::blocking;
use crate::error::Result;
use crate::manifest::Manifest;

pub(crate) struct Store {
    pub(crate) dir: LayerDir,
    pub(crate) catalog: Catalog,
    /// Read-locked from reading a record until its layers are pinned.
    pub(crate) reading: RwLock<()>,
    uses: Mutex<Uses>,
    released: Notify,
}

#[derive(Default)]
struct Uses {
    pins: HashMap<LayerId, usize>,
    /// Not pinned, and not yet looked up in the catalog.
    loose: HashSet<LayerId>,
    /// Being collected. A pin takes a layer out again.
    condemned: HashSet<LayerId>,
}

/// Layers that stay on disk for as long as this lives, whatever the catalog says.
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
    pub(crate) fn new(dir: LayerDir, catalog: Catalog) -> Arc<Self> {
        let (reading, uses, released) = Default::default();
        Arc::new(Self { dir, catalog, reading, uses, released })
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

    /// Makes a snapshot's data durable. This must come before the record that names it.
    pub(crate) async fn sync(&self, snapshot: &Snapshot) -> Result<()> {
        let (dir, layers) = (self.dir.clone(), snapshot.manifest.layers());
        blocking(move || dir.sync(&layers)).await
    }

    /// Collects whenever layers have been released. It never returns.
    pub(crate) async fn keep_collecting(self: Arc<Self>) {
        loop {
            self.released.notified().await;
            tokio::time::sleep(Duration::from_millis(500)).await;
            if let Err(error) = self.collect().await {
                tracing::warn!(error = error_chain(&error), "cannot free unused layers");
                tokio::time::sleep(Duration::from_secs(5)).await;
                self.released.notify_one();
            }
        }
    }

    pub(crate) async fn collect(self: &Arc<Self>) -> Result<()> {
        let candidates: Vec<_> = {
            let _no_reader = self.reading.write().await;
            let Uses { loose, condemned, .. } = &mut *self.uses.lock();
            condemned.extend(loose.drain());
            condemned.iter().copied().collect()
        };
        let unused = self.catalog.unused(&candidates).await?;
        if !unused.is_empty() {
            // Or a power cut could bring back a record whose layers are gone.
            self.catalog.sync().await?;
            let store = self.clone();
            blocking(move || unused.into_iter().try_for_each(|layer| store.remove(layer))).await?;
        }
        self.uses.lock().condemned.clear();
        Ok(())
    }

    fn remove(&self, layer: LayerId) -> Result<()> {
        // Freeing a file's blocks takes long, so that is left to closing it, outside the lock.
        let _open = std::fs::File::open(self.dir.file(layer));
        let uses = self.uses.lock();
        if uses.condemned.contains(&layer) {
            self.dir.remove(layer)?;
        }
        Ok(())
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
