//! Tells the cache where layers are: in the repository, or in the registries that they came from.

use std::fs::File;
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
use coppice_protocol::error_chain;
use coppice_store::{Blob, Object, Owner, Repository};

use super::Store;
use super::peers::Borrowed;
use crate::error::{Context, Error, Result};
use crate::keys::OPERATOR;

const COPIES_IN_FLIGHT: usize = 2;
/// Between the tries of a copy in the background.
const COPY_PAUSE: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(300);

impl Store {
    pub(crate) fn access(&self, owner: &str, credentials: Option<Credentials>) -> Access {
        Access { credentials, is_operator: owner == OPERATOR, ..self.registries.clone() }
    }

    /// Notes where an owner has found layers. The caller keeps them pinned.
    pub(crate) async fn note_remote(&self, owner: &str, found: &[(LayerId, Remote)]) -> Result<()> {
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
    async fn places(&self, layer: LayerId) -> io::Result<(u64, Vec<(Remote, RemoteBlob)>)> {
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

    /// Copies those of `layers` that only a registry has into the repository, if there is one. A
    /// registry may delete them at any time, and saved work must outlive that.
    pub(crate) async fn copy_from_registries(self: &Arc<Self>, layers: &[LayerId]) -> Result<()> {
        let Some(repository) = &self.repository else { return Ok(()) };
        for layer in self.catalog.only_in_registries(layers).await? {
            // The download needs scratch space for the whole blob, so few go at once.
            let _turn = self.locks.turn("copy from registries".into(), COPIES_IN_FLIGHT).await;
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
    pub(crate) fn copy_from_registries_later(self: &Arc<Self>, mut layers: Vec<LayerId>) {
        layers.retain(|&layer| self.repository.is_some() && !self.dir.is_whole(layer));
        if layers.is_empty() {
            return;
        }
        let store = Arc::downgrade(self);
        tokio::spawn(async move {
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
        });
    }

    /// Takes up the copies that an earlier run of the node did not finish.
    pub(super) async fn resume_copies(self: &Arc<Self>) -> Result<()> {
        for layer in self.catalog.saved_and_only_in_registries().await? {
            self.copy_from_registries_later(vec![layer]);
        }
        Ok(())
    }

    /// Those of `layers` that would be lost with this node's disk, or with a registry's copy.
    /// Without a repository, the data folder counts as one.
    pub(super) async fn outside_repository(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        Ok(match self.repository {
            Some(_) => self.catalog.without_object(layers).await?,
            None => self.catalog.only_in_registries(layers).await?,
        })
    }
}

#[async_trait]
impl Owner for Store {
    async fn find(&self, layer: LayerId) -> io::Result<(u64, Arc<dyn Blob>)> {
        let (size, origin) = self.origin(layer).await?;
        let Some(member) = &self.member else { return Ok((size, origin)) };
        Ok((size, Arc::new(Borrowed::new(member, layer, origin).await.map_err(io::Error::other)?)))
    }

    async fn touched(&self) -> Vec<(LayerId, Vec<u64>)> {
        let Some(blockd) = self.blockd.lock().clone() else { return Vec::new() };
        // Every connection to the daemon may be waiting for a fill, which is waiting for this.
        let touched = tokio::time::timeout(Duration::from_millis(500), blockd.touched()).await;
        touched.ok().and_then(std::result::Result::ok).unwrap_or_default()
    }

    fn release(&self, layer: LayerId) {
        let uses = self.uses.lock();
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
