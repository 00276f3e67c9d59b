//! Frees the layers that nothing uses: their files first, and then their objects.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use coppice_layers::LayerId;
use coppice_protocol::error_chain;
use coppice_protocol::storage::Collected;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Store, Uses};
use crate::blocking;
use crate::error::{Error, Result};
use crate::node::Node;

const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// In a cluster: how often each node vouches for its layers, and how long an unused one is kept.
pub(crate) const SHARED_SWEEP_INTERVAL: Duration = Duration::from_secs(600);
const SHARED_GRACE_SECONDS: u32 = 3600;
const RETRY: Duration = Duration::from_secs(5);
const DELETES_IN_FLIGHT: usize = 16;

/// Since the node started.
#[derive(Default)]
pub(super) struct Freed {
    layers: AtomicU64,
    bytes: AtomicU64,
    objects: AtomicU64,
}

impl Freed {
    fn read(&self) -> [u64; 3] {
        [&self.layers, &self.bytes, &self.objects].map(|count| count.load(Relaxed))
    }
}

impl Store {
    /// Collects whenever layers have been released. It never returns.
    pub(super) async fn keep_collecting(self: Arc<Self>) {
        loop {
            self.released.notified().await;
            sleep(Duration::from_millis(500)).await;
            if let Err(error) = self.collect().await {
                tracing::warn!(error = error_chain(&error), "cannot free unused layers");
                sleep(RETRY).await;
                self.released.notify_one();
            }
        }
    }

    pub(super) async fn collect(self: &Arc<Self>) -> Result<()> {
        let _alone = self.locks.lock("collect".into()).await;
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
        }
        for batch in unused.chunks(256) {
            let (store, batch) = (self.clone(), batch.to_vec());
            let _forgetting = self.forgetting.write().await;
            let remove = move || batch.into_iter().map(|layer| store.remove(layer)).collect();
            let removed: Vec<Option<LayerId>> = blocking::<_, Error>(remove).await?;
            // Other nodes' pins cannot be seen from here.
            if self.member.is_none() {
                self.catalog
                    .remove_copies(&removed.into_iter().flatten().collect::<Vec<_>>())
                    .await?;
                self.has_garbage.notify_one();
            }
        }
        self.uses.lock().condemned.clear();
        Ok(())
    }

    /// Nothing, if it has been pinned again.
    fn remove(&self, layer: LayerId) -> Result<Option<LayerId>> {
        // Freeing a file's blocks takes long, so that is left to closing it, outside the lock.
        let open = std::fs::File::open(self.dir.file(layer));
        let uses = self.uses.lock();
        if !uses.condemned.contains(&layer) {
            return Ok(None);
        }
        self.dir.remove(layer)?;
        self.cache.forget(layer);
        self.unpost(layer);
        drop(uses);
        if let Ok(file) = open.and_then(|file| file.metadata()) {
            self.freed.layers.fetch_add(1, Relaxed);
            self.freed.bytes.fetch_add(file.blocks() * 512, Relaxed);
        }
        Ok(Some(layer))
    }

    /// Deletes garbage when there is some, and now and then looks for more. It never returns.
    pub(super) async fn keep_deleting(self: Arc<Self>) {
        let interval = if self.member.is_some() { SHARED_SWEEP_INTERVAL } else { SWEEP_INTERVAL };
        let mut sweep_at = Instant::now() + interval;
        loop {
            // In a cluster that is the steward's work.
            while self.member.is_none()
                && let Err(error) = self.delete_garbage().await
            {
                tracing::warn!(error = error_chain(&error), "cannot delete unused objects yet");
                sleep(3 * RETRY).await;
            }
            if timeout_at(sweep_at, self.has_garbage.notified()).await.is_err() {
                sweep_at = Instant::now() + interval;
                if let Err(error) = self.sweep().await {
                    tracing::warn!(error = error_chain(&error), "cannot look for unused layers");
                }
            }
        }
    }

    /// Finds the copies that a crash left after their last record. They have no file to be found by.
    ///
    /// In a cluster it finds the files whose last record another node removed, and vouches for
    /// what this one uses.
    pub(crate) async fn sweep(self: &Arc<Self>) -> Result<()> {
        if self.member.is_some() {
            let pinned: Vec<_> = self.uses.lock().pins.keys().copied().collect();
            self.catalog.vouch(&pinned).await?;
            // A whole file has not been uploaded, so no other node knows it. It may be so new that
            // the capture or merge that wrote it has not pinned it yet.
            let mut uploaded = self.dir.list()?;
            uploaded.retain(|&layer| !self.dir.is_whole(layer));
            drop(self.pin(&uploaded));
        } else {
            drop(self.pin(&self.catalog.stray_copies().await?));
        }
        self.collect().await
    }

    /// Deletes the objects that no node can be using.
    pub(crate) async fn sweep_repository(&self) -> Result<()> {
        if self.member.is_some() {
            self.catalog.sweep(SHARED_GRACE_SECONDS).await?;
        }
        self.delete_garbage().await
    }

    async fn delete_garbage(&self) -> Result<()> {
        let Some(repository) = &self.repository else { return Ok(()) };
        let delete = async |digest: String| {
            // An upload holds this, and may have made the object wanted again.
            let alone = self.exclusive(digest.clone()).await?;
            if self.catalog.object_of(&digest).await?.is_none() {
                // Or a power cut could bring back a row whose object is gone.
                self.catalog.sync().await?;
                // A node that stalled for a lease has lost the lock, perhaps to such an upload.
                alone.check().await?;
                repository.delete(&digest).await.map_err(|error| self.failed(&error))?;
                self.freed.objects.fetch_add(1, Relaxed);
            }
            Result::Ok(self.catalog.remove_garbage(&digest).await?)
        };
        let (_alone, mut after) = (self.locks.lock("delete".into()).await, String::new());
        loop {
            let page = self.catalog.garbage(&after).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after.clone_from(last);
            let deletes: Vec<_> = page.into_iter().map(&delete).collect();
            stream::iter(deletes).buffer_unordered(DELETES_IN_FLIGHT).try_collect::<()>().await?;
        }
    }
}

impl Node {
    /// Does at once what the background collector would. Cached steps and images go if they have
    /// been unused for `seconds`, or else for the node's cache time.
    pub async fn collect(self: &Arc<Self>, seconds: Option<u32>) -> Result<Collected> {
        self.detached(|node| async move {
            let (store, before) = (&node.store, node.store.freed.read());
            node.expire_cached(seconds.unwrap_or(node.config.cache_seconds)).await?;
            node.expire_uploads().await?;
            store.sweep().await?;
            node.until_closing(store.sweep_repository()).await?;
            let after = store.freed.read();
            let [layers, bytes, objects] = std::array::from_fn(|n| after[n] - before[n]);
            Ok(Collected { layers, bytes, objects })
        })
        .await
    }
}
