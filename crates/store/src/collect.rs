//! Frees the layers that nothing uses: their files first, and then their objects.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use coppice_layers::LayerId;
use coppice_model::{Error, Result};
use coppice_protocol::error_chain;
use coppice_protocol::storage::Collected;
use coppice_tasks::blocking;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep, timeout_at};

use crate::pins::Uses;
use crate::store::Store;

/// In a cluster each sweep also vouches for this node's layers, so it must come several times
/// within the time for which an unused copy is kept.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(5);
const DELETES_IN_FLIGHT: usize = 16;

impl Store {
    /// Collects whenever layers have been released. It never returns.
    pub async fn keep_collecting(self: Arc<Self>) {
        loop {
            self.pins.released.notified().await;
            sleep(Duration::from_millis(500)).await;
            if let Err(error) = self.collect().await {
                tracing::warn!(error = error_chain(&error), "cannot free unused layers");
                sleep(RETRY).await;
                self.pins.released.notify_one();
            }
        }
    }

    pub async fn collect(self: &Arc<Self>) -> Result<()> {
        let _alone = self.tasks.locks.lock("collect".into()).await;
        let candidates: Vec<_> = {
            let _no_reader = self.reading.write().await;
            let Uses { loose, condemned, .. } = &mut *self.pins.uses.lock();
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
            let removed: Vec<_> = removed.into_iter().flatten().collect();
            if self.ownership.forget_copies(&removed).await? {
                self.has_garbage.notify_one();
            }
        }
        let Uses { condemned, recorded, .. } = &mut *self.pins.uses.lock();
        recorded.extend(condemned.drain());
        for layer in &unused {
            recorded.remove(layer);
        }
        Ok(())
    }

    /// Nothing, if it has been pinned again.
    fn remove(&self, layer: LayerId) -> Result<Option<LayerId>> {
        // Freeing a file's blocks takes long, so that is left to closing it, outside the lock.
        let open = std::fs::File::open(self.dir.file(layer));
        let uses = self.pins.uses.lock();
        if !uses.condemned.contains(&layer) {
            return Ok(None);
        }
        self.dir.remove(layer)?;
        self.cache.forget(layer);
        self.unpost(layer);
        drop(uses);
        if let Ok(file) = open.and_then(|file| file.metadata()) {
            let mut freed = self.freed.lock();
            freed.layers += 1;
            freed.bytes += file.blocks() * 512;
        }
        Ok(Some(layer))
    }

    /// Deletes garbage when there is some, and now and then looks for more. It never returns.
    pub async fn keep_deleting(self: Arc<Self>) {
        let mut sweep_at = Instant::now() + SWEEP_INTERVAL;
        loop {
            while self.ownership.is_leader().await
                && let Err(error) = self.delete_garbage().await
            {
                tracing::warn!(error = error_chain(&error), "cannot delete unused objects yet");
                sleep(3 * RETRY).await;
            }
            if timeout_at(sweep_at, self.has_garbage.notified()).await.is_err() {
                sweep_at = Instant::now() + SWEEP_INTERVAL;
                if let Err(error) = self.sweep(self.ownership.is_leader().await).await {
                    tracing::warn!(error = error_chain(&error), "cannot look for unused layers");
                }
            }
        }
    }

    /// Finds the unused layers that no dropped pin leads to: those whose last record another node
    /// removed, and with `copies` those that are only in the repository.
    async fn sweep(self: &Arc<Self>, copies: bool) -> Result<()> {
        let pinned: Vec<_> = self.pins.uses.lock().pins.keys().copied().collect();
        self.ownership.vouch(&pinned).await?;
        // A whole file that no record has had may be so new that the capture or merge that wrote it
        // has not pinned it yet.
        let mut suspects = self.dir.list()?;
        suspects.retain(|&layer| !self.dir.is_whole(layer));
        suspects.extend(self.pins.uses.lock().recorded.drain());
        self.review(&suspects);
        if copies {
            self.review(&self.ownership.sweep_copies().await?);
        }
        self.collect().await
    }

    /// Does at once what the background loops would, after `expire` has removed some records.
    /// Returns what that freed.
    pub async fn collect_all(
        self: &Arc<Self>,
        expire: impl Future<Output = Result<()>>,
    ) -> Result<Collected> {
        let before = *self.freed.lock();
        expire.await?;
        self.sweep(true).await?;
        self.tasks.until_closing(self.delete_garbage()).await?;
        let Collected { layers, bytes, objects } = *self.freed.lock();
        Ok(Collected {
            layers: layers - before.layers,
            bytes: bytes - before.bytes,
            objects: objects - before.objects,
        })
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
                self.freed.lock().objects += 1;
            }
            Result::Ok(self.catalog.remove_garbage(&digest).await?)
        };
        let (_alone, mut after) = (self.tasks.locks.lock("delete".into()).await, String::new());
        loop {
            let page = self.catalog.garbage(&after).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after.clone_from(last);
            let deletes: Vec<_> = page.into_iter().map(&delete).collect();
            stream::iter(deletes).buffer_unordered(DELETES_IN_FLIGHT).try_collect::<()>().await?;
        }
    }
}
