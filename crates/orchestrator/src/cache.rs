//! Snapshots that can be made again: build steps, and images booted in some size.
//!
//! Each belongs to one owner, and expires when it has not been used for a while.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::manifest::{Manifest, Version};
use crate::node::Node;
use crate::store::Snapshot;
use crate::templates::Lookups;

type Making = Shared<BoxFuture<'static, std::result::Result<Arc<Snapshot>, Arc<Error>>>>;

/// Work that concurrent requests share.
#[derive(Default)]
pub(crate) struct Underway {
    /// By owner and key.
    snapshots: Mutex<HashMap<(String, String), Making>>,
    pub(crate) lookups: Lookups,
}

#[derive(Serialize, Deserialize)]
struct Cached {
    version: Version,
    manifest: Manifest,
}

pub(crate) fn key(parts: serde_json::Value) -> String {
    crate::ids::digest(parts.to_string())
}

impl Node {
    /// Bounds how many images and templates are being made for one key.
    pub(crate) async fn turn_to_make(&self, owner: &str) -> tokio::sync::OwnedSemaphorePermit {
        self.locks.turn(format!("making for {owner}"), self.cores * 4).await
    }

    /// The key of something booted. In a cluster, nodes that are not alike keep their own.
    pub(crate) fn boot_key(&self, parts: serde_json::Value) -> String {
        let mut runtime = self.host.runtime.clone();
        if runtime.cpu.baseline.is_some() {
            runtime.cpu.features.clear();
            runtime.cpu.model.truncate(runtime.cpu.model.find(' ').unwrap_or(0));
        }
        key(if self.store.member.is_some() { serde_json::json!([parts, runtime]) } else { parts })
    }

    pub(crate) async fn recall(&self, owner: &str, key: &str) -> Result<Option<Arc<Snapshot>>> {
        let _reading = self.store.reading.read().await;
        let found = self.store.catalog.cached::<Cached>(owner, key).await?;
        let fits = |(cached, _): &(Cached, _)| {
            cached.manifest.memory.iter().all(|memory| self.host.is_current(&memory.runtime))
        };
        Ok(found
            .filter(fits)
            .map(|(cached, state)| self.store.snapshot(cached.manifest, state.into())))
    }

    pub(crate) async fn remember(&self, owner: &str, key: &str, snapshot: &Snapshot) -> Result<()> {
        self.store.publish(snapshot.manifest.layers()).await?;
        let catalog = &self.store.catalog;
        let earlier = catalog.cached::<Cached>(owner, key).await?;
        let _freed = earlier.map(|(cached, _)| self.store.pin(&cached.manifest.layers()));
        let record = Cached { version: Version, manifest: snapshot.manifest.clone() };
        Ok(catalog
            .put_cached((owner, key), &record.manifest.layers(), &record, &snapshot.state)
            .await?)
    }

    /// Callers with one key share one `make`, which goes on if they all give up.
    pub(crate) async fn cached(
        self: &Arc<Self>,
        owner: &str,
        key: String,
        make: impl Future<Output = Result<Arc<Snapshot>>> + Send + 'static,
    ) -> Result<Arc<Snapshot>> {
        if let Some(found) = self.recall(owner, &key).await? {
            return Ok(found);
        }
        let (node, entry) = (self.clone(), (owner.to_owned(), key));
        let (owner, key) = entry.clone();
        let work = async move {
            let result = node.until_closing(async {
                let _alone = node.store.exclusive(format!("make {owner} {key}")).await?;
                if let Some(found) = node.recall(&owner, &key).await? {
                    return Ok(found);
                }
                let _turn = node.turn_to_make(&owner).await;
                let made = Box::pin(make).await?;
                node.remember(&owner, &key, &made).await.map(|()| made)
            });
            let result = result.await;
            node.underway.snapshots.lock().remove(&(owner, key));
            result
        };
        let start = || {
            let task = self.tasks.spawn(work);
            async { task.await? }.map(|result| result.map_err(Arc::new)).boxed().shared()
        };
        let making = self.underway.snapshots.lock().entry(entry).or_insert_with(start).clone();
        making.await.map_err(|error| error.duplicate())
    }

    pub(crate) async fn expire_cached(&self, seconds: u32) -> Result<()> {
        let layers = self.store.catalog.expire_cached(seconds).await?;
        drop(self.store.pin(&layers));
        Ok(())
    }
}
