//! Snapshots that can be made again: build steps, and images booted in some size.
//!
//! Each belongs to one owner, and expires when it has not been used for a while.

use std::collections::HashMap;
use std::sync::Arc;

use coppice_machine::Hypervisor;
use coppice_model::{Error, Manifest, Result, Runtime, Version, ids};
use coppice_store::{Snapshot, Store};
use coppice_tasks::Tasks;
use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

type Making = Shared<BoxFuture<'static, std::result::Result<Arc<Snapshot>, Arc<Error>>>>;

#[derive(Serialize, Deserialize)]
struct Cached {
    version: Version,
    manifest: Manifest,
}

pub(crate) fn key(parts: serde_json::Value) -> String {
    ids::digest(parts.to_string())
}

pub(crate) struct Cache {
    pub(crate) hypervisor: Arc<dyn Hypervisor>,
    pub(crate) store: Arc<Store>,
    pub(crate) tasks: Arc<Tasks>,
    /// What is being made, by owner and key. Concurrent requests share that work.
    in_flight: Mutex<HashMap<(String, String), Making>>,
}

impl Cache {
    pub(crate) fn new(store: &Arc<Store>, hypervisor: Arc<dyn Hypervisor>) -> Arc<Self> {
        let (store, tasks) = (store.clone(), store.tasks.clone());
        Arc::new(Self { hypervisor, store, tasks, in_flight: Mutex::default() })
    }

    /// Bounds how many images and templates are being made for one key.
    pub(crate) async fn turn_to_make(&self, owner: &str) -> tokio::sync::OwnedSemaphorePermit {
        self.tasks.locks.turn(format!("making for {owner}"), self.tasks.cores * 4).await
    }

    /// The key of something booted. In a cluster, nodes that are not alike keep their own.
    pub(crate) fn boot_key(&self, parts: serde_json::Value) -> String {
        let mut runtime = Runtime::clone(&self.hypervisor.host().runtime);
        if runtime.cpu.baseline.is_some() {
            runtime.cpu.features.clear();
            runtime.cpu.model.truncate(runtime.cpu.model.find(' ').unwrap_or(0));
        }
        key(if self.store.ownership.is_shared() { json!([parts, runtime]) } else { parts })
    }

    pub(crate) async fn recall(&self, owner: &str, key: &str) -> Result<Option<Arc<Snapshot>>> {
        let _reading = self.store.reading.read().await;
        let found = self.store.catalog.cached::<Cached>(owner, key).await?;
        let Some((Cached { manifest, .. }, state)) = found else { return Ok(None) };
        let host = self.hypervisor.host();
        let fits = manifest.memory.iter().all(|memory| host.is_current(&memory.runtime));
        Ok(fits.then(|| self.store.snapshot(manifest, state.into())))
    }

    pub(crate) async fn remember(&self, owner: &str, key: &str, snapshot: &Snapshot) -> Result<()> {
        self.store.publish(snapshot.manifest.layers()).await?;
        let catalog = &self.store.catalog;
        let earlier = catalog.cached::<Cached>(owner, key).await?;
        let _freed = earlier.map(|(cached, _)| self.store.pin(&cached.manifest.layers()));
        let record = Cached { version: Version, manifest: snapshot.manifest.clone() };
        let layers = record.manifest.layers();
        Ok(catalog.put_cached((owner, key), &layers, &record, &snapshot.state).await?)
    }

    /// Callers with one key share one `make`, which goes on if they all give up.
    pub(crate) async fn get_or_make(
        self: &Arc<Self>,
        owner: &str,
        key: String,
        make: BoxFuture<'static, Result<Arc<Snapshot>>>,
    ) -> Result<Arc<Snapshot>> {
        if let Some(found) = self.recall(owner, &key).await? {
            return Ok(found);
        }
        let entry = (owner.to_owned(), key);
        let (owner, key) = entry.clone();
        let work = |this: Arc<Self>| async move {
            let result = this.tasks.until_closing(async {
                let _alone = this.store.exclusive(format!("make {owner} {key}")).await?;
                if let Some(found) = this.recall(&owner, &key).await? {
                    return Ok(found);
                }
                let _turn = this.turn_to_make(&owner).await;
                let made = make.await?;
                this.remember(&owner, &key, &made).await.map(|()| made)
            });
            let result = result.await;
            this.in_flight.lock().remove(&(owner, key));
            result
        };
        let start = || self.tasks.detached(self, work).map_err(Arc::new).boxed().shared();
        let making = self.in_flight.lock().entry(entry).or_insert_with(start).clone();
        making.await.map_err(|error| error.duplicate())
    }

    pub(crate) async fn expire(&self, seconds: u32) -> Result<()> {
        let layers = self.store.catalog.expire_cached(seconds).await?;
        self.store.review(&layers);
        Ok(())
    }
}
