//! Sends durable layers to the repository, in the background and for as long as it takes.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use coppice_layers::{LayerId, is_damage};
use coppice_protocol::error_chain;
use coppice_store::{Object, Repository};
use coppice_supervise::supervise;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::Store;
use crate::error::{Context, Error, Result};
use crate::manifest::Manifest;
use crate::node::Node;

const UPLOADS_IN_FLIGHT: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// It is filled again from the layer folder when a node starts.
#[derive(Default)]
pub(super) struct Outbox {
    order: Mutex<VecDeque<LayerId>>,
    has_more: Notify,
    pub(super) unsent: watch::Sender<Unsent>,
}

#[derive(Default)]
pub(super) struct Unsent {
    pub(super) sizes: HashMap<LayerId, u64>,
    pub(super) bytes: u64,
    /// Of the latest upload.
    pub(super) failure: Option<String>,
}

impl Store {
    pub(super) async fn start_uploads(self: &Arc<Self>, chores: &mut JoinSet<()>) -> Result<()> {
        if self.repository.is_some() {
            let mut layers = self.dir.list()?;
            let unused: HashSet<_> = self.catalog.unused(&layers).await?.into_iter().collect();
            layers.retain(|layer| !unused.contains(layer));
            self.post(&layers);
            for store in std::iter::repeat_n(self.clone(), UPLOADS_IN_FLIGHT) {
                chores.spawn(supervise("an upload", move || store.clone().keep_uploading()));
            }
            self.resume_copies().await?;
        }
        self.cache.trim().await.step("bring the cache within its bound")
    }

    pub(super) fn post(&self, layers: &[LayerId]) {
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

    pub(super) fn unpost(&self, layer: LayerId) {
        self.outbox.unsent.send_modify(|unsent| {
            unsent.bytes = unsent.bytes.saturating_sub(unsent.sizes.remove(&layer).unwrap_or(0));
            self.cache.set_unsent(unsent.bytes);
        });
    }

    /// Waits while more is on its way than the cache has room for, unless uploads are failing.
    pub(crate) async fn keep_pace(&self) {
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

    pub(crate) async fn finish_uploads(self: &Arc<Self>) -> Result<()> {
        let layers: Vec<_> = self.outbox.unsent.borrow().sizes.keys().copied().collect();
        self.send_all(&layers).await
    }

    /// Uploads synced layers now, with one try.
    pub(crate) async fn send_all(self: &Arc<Self>, layers: &[LayerId]) -> Result<()> {
        let sends: Vec<_> = layers.iter().map(|&layer| self.send(layer)).collect();
        stream::iter(sends).buffer_unordered(UPLOADS_IN_FLIGHT).try_collect().await
    }

    async fn send(self: &Arc<Self>, layer: LayerId) -> Result<()> {
        let Some(repository) = &self.repository else { return Ok(()) };
        let (_pins, _alone) = (self.pin(&[layer]), self.locks.lock(layer.to_string()).await);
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
        if self.blockd.lock().is_some() {
            self.cache.adopt(layer).await.step("make a layer's file a cache")?;
        }
        Ok(())
    }

    async fn put(&self, repository: &Repository, layer: LayerId) -> Result<()> {
        let digest = Repository::digest(&self.dir, layer).await;
        let digest = digest.map_err(|error| Error::Internal(error.into()))?;
        let file = File::open(self.dir.file(layer)).step("open a layer")?;
        self.put_file(repository, layer, file, digest).await
    }

    /// Stores `file`, whose SHA-256 is `digest`, as the layer's object.
    pub(super) async fn put_file(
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
        if let Some(member) = &self.member {
            self.catalog.join_readers(layer, member.name()).await?;
        }
        Ok(self.catalog.put_object(layer, row).await?)
    }
}

/// Tells which snapshots would outlive this node's disk.
pub struct Safety(HashSet<LayerId>);

impl Safety {
    pub fn covers(&self, manifest: &Manifest) -> bool {
        self.0.is_empty() || manifest.layers().iter().all(|layer| !self.0.contains(layer))
    }
}

impl Node {
    /// It knows of these manifests only. Without a repository, the data folder counts as one.
    pub async fn safety(&self, manifests: Vec<&Manifest>) -> Result<Safety> {
        if manifests.is_empty() {
            return Ok(Safety(HashSet::new()));
        }
        let layers: Vec<_> = manifests.into_iter().flat_map(Manifest::layers).collect();
        Ok(Safety(self.store.outside_repository(&layers).await?.into_iter().collect()))
    }
}
