//! Tells the cache where layers are: in the repository, or in the registries that they came from.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_catalog::Catalog;
use coppice_image::{Access, Credentials, ErrorKind, Remote, RemoteBlob};
use coppice_layers::LayerId;
use coppice_model::{OPERATOR, Result};
use coppice_protocol::error_chain;
use coppice_repository::{Blob, Object, Owner, Repository};

use crate::store::Store;

impl Store {
    pub fn access(&self, owner: &str, credentials: Option<Credentials>) -> Access {
        Access { credentials, is_operator: owner == OPERATOR, ..self.registries.clone() }
    }

    /// Notes where an owner has found layers. The caller keeps them pinned.
    pub async fn note_remote(&self, owner: &str, found: &[(LayerId, Remote)]) -> Result<()> {
        let _kept = self.forgetting.read().await;
        for (layer, remote) in found {
            self.catalog.put_blob((*layer, owner, &remote.repository), remote.size, remote).await?;
            self.cache.moved(*layer);
        }
        Ok(())
    }

    async fn origin(&self, layer: LayerId) -> io::Result<(u64, Arc<dyn Blob>)> {
        let _kept = self.forgetting.read().await;
        let row = self.catalog.object(layer).await.map_err(io::Error::other)?;
        if let Some((repository, (digest, size, stored_size))) = self.repository.as_ref().zip(row) {
            return Ok((size, repository.blob(Object { digest, size, stored_size })));
        }
        let (size, places) = self.places(layer).await?;
        let registries = Registries {
            layer,
            places: places.into_iter().map(|(_, blob)| blob).collect(),
            last_good: AtomicUsize::new(0),
            catalog: self.catalog.clone(),
            repository: self.repository.clone(),
            copy: OnceLock::new(),
        };
        Ok((size, Arc::new(registries)))
    }

    /// The size of a layer's blob, and at least one place to read it from.
    pub(crate) async fn places(
        &self,
        layer: LayerId,
    ) -> io::Result<(u64, Vec<(Remote, RemoteBlob)>)> {
        let sources = self.catalog.blobs::<Remote>(layer).await.map_err(io::Error::other)?;
        let (mut places, mut failure) = (Vec::new(), io::ErrorKind::NotFound.into());
        for (owner, remote) in sources {
            // A stored password may have expired, so the node's own login is tried as well.
            for credentials in remote.credentials.clone().map(Some).into_iter().chain([None]) {
                match self.connections.open(&remote, self.access(&owner, credentials)).await {
                    Ok(blob) => places.push((remote.clone(), blob)),
                    Err(error) => failure = io::Error::other(error_chain(&error)),
                }
            }
        }
        Ok((places.first().ok_or(failure)?.0.size, places))
    }
}

#[async_trait]
impl Owner for Store {
    async fn find(&self, layer: LayerId) -> io::Result<(u64, Arc<dyn Blob>)> {
        let (size, origin) = self.origin(layer).await?;
        Ok((size, self.ownership.nearest(layer, origin).await.map_err(io::Error::other)?))
    }

    async fn touched(&self) -> Vec<(LayerId, Vec<u64>)> {
        let Some(blockd) = self.blockd.lock().clone() else { return Vec::new() };
        // Every connection to the daemon may be waiting for a fill, which is waiting for this.
        let touched = tokio::time::timeout(Duration::from_millis(500), blockd.touched()).await;
        touched.ok().and_then(std::result::Result::ok).unwrap_or_default()
    }

    fn release(&self, layer: LayerId) {
        let uses = self.pins.uses.lock();
        if uses.is_complete && !uses.pins.contains_key(&layer) && self.dir.remove(layer).is_ok() {
            self.cache.forget(layer);
        }
    }
}

/// One blob, in the repository of each owner that has pulled it.
struct Registries {
    layer: LayerId,
    places: Vec<RemoteBlob>,
    last_good: AtomicUsize,
    catalog: Arc<Catalog>,
    repository: Option<Arc<Repository>>,
    /// The blob in the repository, once the registries have failed and it was found there.
    copy: OnceLock<Arc<dyn Blob>>,
}

#[async_trait]
impl Blob for Registries {
    async fn read(&self, bytes: Range<u64>) -> io::Result<Bytes> {
        if let Some(copy) = self.copy.get() {
            return copy.read(bytes).await;
        }
        let (first, mut kind, mut why) =
            (self.last_good.load(Relaxed), io::ErrorKind::NotFound, None);
        for place in (first..self.places.len()).chain(0..first) {
            match self.places[place].read(bytes.clone()).await {
                Ok(data) => {
                    self.last_good.store(place, Relaxed);
                    return Ok(data.into());
                }
                Err(error) => {
                    if error.kind() != ErrorKind::NotFound {
                        kind = io::ErrorKind::Other;
                    }
                    why = Some(error_chain(&error));
                }
            }
        }
        // Another node may have copied it since this one looked.
        if let Some(repository) = &self.repository
            && let Ok(Some((digest, size, stored_size))) = self.catalog.object(self.layer).await
        {
            let object = Object { digest, size, stored_size };
            return self.copy.get_or_init(|| repository.blob(object)).read(bytes).await;
        }
        // With several places, the name of one may be another key's.
        let why = why.filter(|_| self.places.len() == 1);
        Err(io::Error::new(kind, why.unwrap_or_else(|| "its registry failed".into())))
    }
}
