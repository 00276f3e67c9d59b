//! Wires the library's parts together.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use coppice_egress::Gateways;
use coppice_machine::{Capacity, Hypervisor};
use coppice_model::Result;
use coppice_protocol::storage::Collected;
use coppice_store::{DataDir, Store};
use coppice_tasks::Tasks;
use parking_lot::Mutex;

use crate::boot::Booter;
use crate::builds::Builds;
use crate::cache::Cache;
use crate::config::Config;
use crate::diff::Helpers;
use crate::images::Images;
use crate::templates::Templates;
use crate::volumes::Volumes;

pub struct Library {
    pub config: Config,
    pub images: Arc<Images>,
    pub templates: Arc<Templates>,
    pub booter: Arc<Booter>,
    pub volumes: Arc<Volumes>,
    pub builds: Arc<Builds>,
    pub gateways: Arc<Gateways>,
    pub(crate) cache: Arc<Cache>,
    /// How often each image and generic guest has been started since the last expiry, by its key in the cache.
    pub(crate) image_starts: Mutex<HashMap<String, u32>>,
    pub(crate) helpers: Helpers,
    pub(crate) scratch: PathBuf,
    pub(crate) store: Arc<Store>,
    pub(crate) tasks: Arc<Tasks>,
}

impl Library {
    pub fn open(
        folder: &DataDir,
        config: Config,
        egress: coppice_egress::Config,
        hypervisor: Arc<dyn Hypervisor>,
        capacity: Arc<Capacity>,
    ) -> Result<Arc<Self>> {
        let (store, tasks) = (capacity.store.clone(), capacity.store.tasks.clone());
        let cache = Cache::new(&store, hypervisor);
        let images = Images::new(&cache, config.size);
        let templates = Templates::new(&cache);
        let gateways = Gateways::new(folder, &store, egress);
        let booter = Booter::new(&images, &templates, &gateways, capacity);
        let volumes = Volumes::new(&booter, config.size);
        let builds = Builds::new(&booter, config, folder.path().join("uploads"))?;
        let scratch = folder.scratch();
        Ok(Arc::new(Self {
            config,
            images,
            templates,
            booter,
            volumes,
            builds,
            gateways,
            cache,
            image_starts: Mutex::default(),
            helpers: Helpers::default(),
            scratch,
            store,
            tasks,
        }))
    }

    /// Does at once what the background collector would, after [`Self::expire`].
    pub async fn collect(self: &Arc<Self>, seconds: Option<u32>) -> Result<Collected> {
        let collect =
            |this: Arc<Self>| async move { this.store.collect_all(this.expire(seconds)).await };
        self.tasks.detached(self, collect).await
    }

    /// Removes old uploads, and the cached steps and images that have had no use for `seconds`, or
    /// else for the node's cache time.
    pub async fn expire(&self, seconds: Option<u32>) -> Result<()> {
        self.image_starts.lock().clear();
        let cached = self.cache.expire(seconds.unwrap_or(self.config.cache_seconds)).await;
        cached.and(self.builds.expire().await)
    }
}
