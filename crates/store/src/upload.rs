//! Sends durable layers to the repository, in the background and for as long as it takes.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use coppice_layers::{LayerId, is_damage};
use coppice_model::{Context, Error, Manifest, Result};
use coppice_protocol::error_chain;
use coppice_repository::{Object, Repository};
use coppice_supervise::catch;
use coppice_tasks::blocking;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::store::{Store, Unsent};

const UPLOADS_IN_FLIGHT: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const COPIES_IN_FLIGHT: usize = 2;
/// Between the tries of a copy in the background.
const COPY_PAUSE: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(300);

impl Store {
    /// Makes layers durable, and has them uploaded. This must come before the record that names them.
    pub async fn sync(self: &Arc<Self>, layers: Vec<LayerId>) -> Result<()> {
        // Here the wait for a layer that has no file holds no thread.
        for &layer in &layers {
            self.cache.summon(layer).await.step("find a layer")?;
        }
        let store = self.clone();
        blocking(move || store.dir.sync(&layers).map(|()| store.post(&layers))).await
    }

    /// Like [`Self::sync`], for a record that other nodes may read: it waits for the uploads.
    pub async fn publish(self: &Arc<Self>, layers: Vec<LayerId>) -> Result<()> {
        self.sync(layers.clone()).await?;
        if !self.ownership.is_shared() {
            return Ok(());
        }
        self.ownership.vouch(&layers).await?;
        self.send_all(&layers).await?;
        match self.catalog.without_copy(&layers).await?.first() {
            Some(layer) => {
                Err(Error::Unavailable(format!("layer {layer} was freed meanwhile; try again")))
            }
            None => Ok(()),
        }
    }

    pub async fn start_uploads(self: &Arc<Self>) -> Result<()> {
        if self.repository.is_some() {
            let mut layers = self.dir.list()?;
            let unused: HashSet<_> = self.catalog.unused(&layers).await?.into_iter().collect();
            layers.retain(|layer| !unused.contains(layer));
            self.post(&layers);
            for _ in 0..UPLOADS_IN_FLIGHT {
                self.tasks.start_loop("an upload", self, Self::keep_uploading);
            }
            // An earlier run of the node did not finish these copies.
            for layer in self.catalog.saved_and_only_in_registries().await? {
                self.copy_from_registries_later(vec![layer]);
            }
        }
        self.cache.trim().await.step("bring the cache within its bound")
    }

    pub fn post(&self, layers: &[LayerId]) {
        for &layer in
            layers.iter().filter(|&&it| self.repository.is_some() && self.dir.is_whole(it))
        {
            let size = self.dir.stored_bytes(layer).unwrap_or(0);
            self.outbox.unsent.send_modify(|unsent| {
                if unsent.sizes.insert(layer, size).is_none() {
                    unsent.bytes += size;
                    self.cache.set_unsent(unsent.bytes);
                    self.outbox.order.lock().push_back(layer);
                    self.outbox.has_more.notify_one();
                }
            });
        }
    }

    pub fn unpost(&self, layer: LayerId) {
        self.outbox.unsent.send_modify(|unsent| {
            unsent.bytes = unsent.bytes.saturating_sub(unsent.sizes.remove(&layer).unwrap_or(0));
            self.cache.set_unsent(unsent.bytes);
        });
    }

    /// Waits while more is on its way than the cache has room for, unless uploads are failing.
    pub async fn keep_pace(&self) {
        let most = self.cache.limits.bytes / 4;
        let has_room = |unsent: &Unsent| unsent.bytes <= most || unsent.failure.is_some();
        let _ = self.outbox.unsent.subscribe().wait_for(has_room).await;
    }

    async fn keep_uploading(self: Arc<Self>) {
        let mut pause = Duration::ZERO;
        loop {
            let next = self.outbox.order.lock().pop_front();
            let Some(layer) = next else {
                self.outbox.has_more.notified().await;
                continue;
            };
            self.outbox.has_more.notify_one();
            let sent = self.cache.trim().await.step("make room").and(self.send(layer).await);
            let Err(error) = sent else {
                pause = Duration::ZERO;
                continue;
            };
            if let Error::Internal(cause) = &error
                && cause.downcast_ref().is_some_and(is_damage)
            {
                tracing::error!(error = error_chain(&error), "a layer will not be uploaded");
                self.unpost(layer);
                continue;
            }
            if pause.is_zero() {
                tracing::warn!(%layer, error = error_chain(&error), "cannot upload a layer yet");
            }
            self.outbox.order.lock().push_back(layer);
            pause = (2 * pause).clamp(Duration::from_millis(500), LONGEST_PAUSE);
            tokio::time::sleep(pause).await;
        }
    }

    pub async fn finish_uploads(self: &Arc<Self>) -> Result<()> {
        let layers: Vec<_> = self.outbox.unsent.borrow().sizes.keys().copied().collect();
        self.send_all(&layers).await
    }

    /// Uploads synced layers now, with one try.
    pub async fn send_all(self: &Arc<Self>, layers: &[LayerId]) -> Result<()> {
        let sends: Vec<_> = layers.iter().map(|&layer| self.send(layer)).collect();
        stream::iter(sends).buffer_unordered(UPLOADS_IN_FLIGHT).try_collect().await
    }

    async fn send(self: &Arc<Self>, layer: LayerId) -> Result<()> {
        let Some(repository) = &self.repository else { return Ok(()) };
        let (_pins, _alone) = (self.pin(&[layer]), self.tasks.locks.lock(layer.to_string()).await);
        if !self.dir.is_whole(layer) {
            self.unpost(layer);
            return Ok(());
        }
        if self.catalog.object(layer).await?.is_none() {
            let put = self.put(repository, layer).await;
            let failure = put.as_ref().err().map(|error| error_chain(error));
            self.outbox.unsent.send_modify(|unsent| unsent.failure = failure);
            put?;
        }
        // Only a row that survives a power cut may stand in for the file.
        self.catalog.sync().await?;
        self.unpost(layer);
        self.cache.adopt(layer).await.step("make a layer's file a cache")
    }

    async fn put(&self, repository: &Repository, layer: LayerId) -> Result<()> {
        let digest = Repository::digest(&self.dir, layer).await;
        let digest = digest.map_err(|error| Error::Internal(error.into()))?;
        let file = File::open(self.dir.file(layer)).step("open a layer")?;
        self.put_file(repository, layer, file, digest).await
    }

    /// Stores `file`, whose SHA-256 is `digest`, as the layer's object.
    pub async fn put_file(
        &self,
        repository: &Repository,
        layer: LayerId,
        file: File,
        digest: String,
    ) -> Result<()> {
        let alone = self.exclusive(digest.clone()).await?;
        let row = match self.catalog.object_of(&digest).await? {
            Some(row) => row,
            None => {
                self.catalog.put_garbage(&digest).await?;
                let put = repository.put(file, digest).await.map_err(|error| self.failed(&error));
                put.map(|Object { digest, size, stored_size }| (digest, size, stored_size))?
            }
        };
        // Another node that got the lock meanwhile may have deleted the object.
        alone.check().await?;
        self.ownership.offer(layer).await?;
        Ok(self.catalog.put_object(layer, row).await?)
    }

    /// Copies those of `layers` that only a registry has into the repository, if there is one. A
    /// registry may delete them at any time, and saved work must outlive that.
    pub async fn copy_from_registries(self: &Arc<Self>, layers: &[LayerId]) -> Result<()> {
        let Some(repository) = &self.repository else { return Ok(()) };
        for layer in self.catalog.only_in_registries(layers).await? {
            // The download needs scratch space for the whole blob, so few go at once.
            let _turn =
                self.tasks.locks.turn("copy from registries".into(), COPIES_IN_FLIGHT).await;
            let (_pins, _alone) =
                (self.pin(&[layer]), self.exclusive(format!("copy {layer}")).await?);
            if self.catalog.only_in_registries(&[layer]).await?.is_empty() {
                continue;
            }
            let (file, digest) = self.download(layer).await?;
            self.put_file(repository, layer, file, digest).await?;
            self.catalog.sync().await?;
            self.cache.moved(layer);
        }
        Ok(())
    }

    /// A layer's blob, and its SHA-256.
    async fn download(&self, layer: LayerId) -> Result<(File, String)> {
        let (_, places) = self.places(layer).await.step("find a layer's registry")?;
        let mut why = String::new();
        for (remote, blob) in &places {
            match blob.download(self.dir.path()).await {
                Ok(file) => return Ok((file, remote.sha256())),
                Err(error) => why = error_chain(&error),
            }
        }
        // With several places, the name of one may be another key's.
        let why = if places.len() == 1 { &why } else { "its registry failed" };
        Err(Error::Unavailable(format!("cannot copy layer {layer} into the repository: {why}")))
    }

    /// The same in the background, until it is done or the layers have been freed.
    pub fn copy_from_registries_later(self: &Arc<Self>, mut layers: Vec<LayerId>) {
        layers.retain(|&layer| self.repository.is_some() && !self.dir.is_whole(layer));
        if layers.is_empty() {
            return;
        }
        let store = Arc::downgrade(self);
        tokio::spawn(catch("a copy from a registry", async move {
            let mut pause = COPY_PAUSE.start;
            while let Some(store) = store.upgrade() {
                let Err(error) = store.copy_from_registries(&layers).await else { break };
                if pause == COPY_PAUSE.start {
                    tracing::warn!(error = error_chain(&error), "cannot copy a lazy layer yet");
                }
                drop(store);
                tokio::time::sleep(pause).await;
                pause = (2 * pause).min(COPY_PAUSE.end);
            }
        }));
    }

    /// Tells which of `manifests` would outlive this node's disk, and a registry's copy. Without a
    /// repository, the data folder counts as one.
    pub async fn safety(&self, manifests: Vec<&Manifest>) -> Result<Safety> {
        let layers: Vec<_> = manifests.into_iter().flat_map(Manifest::layers).collect();
        let outside = match self.repository {
            _ if layers.is_empty() => layers,
            Some(_) => self.catalog.without_object(&layers).await?,
            None => self.catalog.only_in_registries(&layers).await?,
        };
        Ok(Safety(outside.into_iter().collect()))
    }
}

/// Tells which snapshots would outlive this node's disk.
pub struct Safety(HashSet<LayerId>);

impl Safety {
    pub fn covers(&self, manifest: &Manifest) -> bool {
        self.0.is_empty() || manifest.layers().iter().all(|layer| !self.0.contains(layer))
    }
}
