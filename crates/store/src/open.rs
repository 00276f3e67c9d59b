//! Opens the store, starts its background work, and closes it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use coppice_blockd::Blockd;
use coppice_catalog::Catalog;
use coppice_image::Access;
use coppice_layers::LayerDir;
use coppice_model::{Context, Error, Result};
use coppice_repository::{Cache, Limits, Repository};
use coppice_tasks::Tasks;

use crate::ownership::Ownership;
use crate::repository::Storage;
use crate::store::Store;

impl Store {
    pub async fn open(
        layers: LayerDir,
        (catalog, repository): (Arc<Catalog>, Option<Arc<Repository>>),
        ownership: Arc<dyn Ownership>,
        tasks: Arc<Tasks>,
        storage: &Storage,
        registries: Access,
    ) -> Result<Arc<Self>> {
        let disk = rustix::fs::statvfs(layers.path()).step("measure the disk")?;
        let limits = Limits {
            bytes: storage.cache_bytes.unwrap_or(disk.f_blocks * disk.f_frsize / 2),
            patience: Duration::from_secs(storage.fetch_seconds.into()),
        };
        let store = Arc::new_cyclic(|store: &Weak<Self>| {
            let cache = Cache::new(layers.clone(), limits, store.clone());
            let (reading, forgetting, pins, has_garbage, freed) = Default::default();
            let (outbox, connections, blockd, recording) = Default::default();
            Self {
                dir: layers.fetching(cache.fetcher()),
                local: layers,
                cache,
                catalog,
                ownership,
                reading,
                forgetting,
                tasks,
                pins,
                has_garbage,
                freed,
                repository,
                outbox,
                registries,
                connections,
                blockd,
                recording,
            }
        });
        store.cache.load().await.step("survey the cache")?;
        store.tasks.start_loop("the collector", &store, Self::keep_collecting);
        store.tasks.start_loop("the sweep", &store, Self::keep_deleting);
        store.start_uploads().await?;
        Ok(store)
    }

    /// Starts the block daemon, or finds it, and fetches what its guests lack from then on.
    pub async fn serve(self: &Arc<Self>, daemon: coppice_blockd::Config) -> Result<Blockd> {
        let cache = self.cache.clone();
        let supply = coppice_blockd::supply(&daemon.dir, move |wanted| {
            let cache = cache.clone();
            async move { cache.serve(wanted).await }
        })?;
        self.tasks.until_closed(Box::pin(supply));
        let blockd = Blockd::start(daemon).await?;
        *self.blockd.lock() = Some(blockd.clone());
        Ok(blockd)
    }

    /// Frees what nothing uses before any request comes, since the cache of a layer that another
    /// node has freed would pass for that layer.
    pub async fn recovered(self: &Arc<Self>) {
        self.pins.uses.lock().is_complete = true;
        // A node must start on a full disk. The background collector tries again.
        let _ = self.collect().await;
    }

    pub async fn close(self: &Arc<Self>) -> Result<()> {
        self.blockd.lock().take();
        if !self.ownership.has_lease() {
            return Ok(());
        }
        match self.collect().await {
            Ok(()) => self.ownership.leave().await,
            // A node must stop while its cluster's catalog is away.
            Err(Error::Unavailable(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
