use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use coppice_layers::LayerId;
use coppice_protocol::{error_chain, records::Verdict};
use tokio::sync::SetOnce;
use tokio::task::{JoinHandle, spawn_blocking};

use super::{Blockd, joined};
use crate::{
    Backend, Result,
    error::Context,
    protocol::{Attachment, Health, Key, Kind, Request},
    ublk,
};

/// Owns one key in the daemon, and releases it in the background when dropped.
#[derive(Debug)]
pub(super) struct Claim {
    client: Blockd,
    key: Key,
    owned: bool,
    lost: Arc<SetOnce<Verdict>>,
}

impl Claim {
    pub fn new(client: &Blockd, key: Key) -> Self {
        client.0.claimed.lock().insert(key);
        Self { client: client.clone(), key, owned: true, lost: Arc::default() }
    }

    /// Notes that the daemon has it, and says where.
    fn confirm(&self, attachment: &Attachment) -> PathBuf {
        self.client.0.confirmed.lock().insert(self.key, self.lost.clone());
        self.client.0.transport.config.dir.join(&attachment.path)
    }

    fn release(&mut self) -> JoinHandle<Result<()>> {
        self.owned = false;
        let (client, key) = (self.client.clone(), self.key);
        self.client.spawn(async move {
            let released = client.call(&Request::Release { key }).await;
            client.0.claimed.lock().remove(&key);
            released.inspect_err(|error| {
                tracing::warn!("cannot release a disk or view: {}", error_chain(error));
            })
        })
    }

    async fn health(&self) -> Result<Health> {
        self.client.call(&Request::Health { key: self.key }).await
    }

    fn leave(mut self) {
        self.owned = false;
        self.client.0.claimed.lock().remove(&self.key);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.client.0.confirmed.lock().remove(&self.key);
        if self.owned {
            self.release();
        }
    }
}

/// A writable device on a stack of layers. Dropping it detaches it.
#[derive(Debug)]
pub struct Disk {
    claim: Claim,
    name: String,
    path: Arc<Path>,
    backend: Backend,
    layers: Vec<LayerId>,
}

impl Disk {
    pub(super) fn new(claim: Claim, attachment: Attachment) -> Self {
        let path = claim.confirm(&attachment).into();
        let backend =
            if let Kind::Disk(backend) = attachment.kind { backend } else { Backend::Fuse };
        Self { claim, name: attachment.name, path, backend, layers: attachment.layers }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A block device or a regular file, according to [`backend`](Self::backend).
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What serves this disk: FUSE if ublk was asked for and no device could be made.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The sealed stack, bottom first.
    pub fn layers(&self) -> Vec<LayerId> {
        self.layers.clone()
    }

    /// Seals every write that has completed into the layer folder, unsynced, and starts a new
    /// writable layer. An untouched disk gets no layer. On failure the disk is as it was.
    pub async fn seal(&mut self) -> Result<()> {
        if self.backend == Backend::Ublk {
            // Not the daemon's job: killed while it waits for its own device, it could never exit.
            let path = self.path.clone();
            let drain = move || ublk::drain(&path).cannot(format_args!("write back {path:?}"));
            joined(spawn_blocking(drain)).await?;
        }
        self.layers = self.claim.client.call(&Request::Seal { key: self.claim.key }).await?;
        Ok(())
    }

    /// Swaps the sealed stack for one with equal content, under live I/O. A disk that no guest
    /// has used may take any stack up to its size. I/O beyond the end of a smaller one fails.
    pub async fn restack(&mut self, layers: &[LayerId]) -> Result<()> {
        let request =
            Request::Restack { key: self.claim.key, from: self.layers(), to: layers.into() };
        self.claim.client.call::<()>(&request).await?;
        self.layers = layers.into();
        Ok(())
    }

    /// The first write that failed since this was last asked.
    pub async fn write_errors(&self) -> Result<Option<String>> {
        self.claim.client.call(&Request::WriteErrors { key: self.claim.key }).await
    }

    /// The first release's daemon refuses this.
    pub async fn health(&self) -> Result<Health> {
        self.claim.health().await
    }

    /// Writes out what has been written since the last seal, and drops it from the page cache.
    pub fn uncache(&self) -> impl Future<Output = Result<()>> + use<> {
        let (client, key) = (self.claim.client.clone(), self.claim.key);
        async move { client.call(&Request::Uncache { key }).await }
    }

    /// Lets this disk take more of a nearly full file system for a while, so that its guest can
    /// flush and be stopped.
    pub async fn favour(&self) -> Result<()> {
        self.claim.client.call(&Request::Favour { key: self.claim.key }).await
    }

    /// Waits until the daemon has lost this disk for good, or it was given up, and says why.
    pub async fn lost(&self) -> Verdict {
        self.claim.lost.wait().await.clone()
    }

    /// Removes the device and discards the writable layer.
    pub async fn detach(mut self) -> Result<()> {
        joined(self.claim.release()).await
    }

    /// Keeps the disk attached, for a later [`Blockd::adopt`].
    pub fn leave(self) {
        self.claim.leave();
    }
}

/// A hold on a read-only file with a stack's content. Dropping it releases it.
#[derive(Debug)]
pub struct View {
    claim: Claim,
    name: String,
    path: PathBuf,
    layers: Vec<LayerId>,
}

impl View {
    pub(super) fn new(claim: Claim, attachment: Attachment) -> Self {
        let path = claim.confirm(&attachment);
        Self { claim, name: attachment.name, path, layers: attachment.layers }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn layers(&self) -> Vec<LayerId> {
        self.layers.clone()
    }

    pub async fn health(&self) -> Result<Health> {
        self.claim.health().await
    }

    /// Waits until the daemon has lost this view for good.
    pub async fn lost(&self) {
        self.claim.lost.wait().await;
    }

    /// Lets go of the file. A failure is logged, and the next [`Blockd::adopt`] finds the view.
    pub async fn release(mut self) {
        let _ = self.claim.release().await;
    }

    /// Keeps the hold, for a later [`Blockd::adopt`].
    pub fn leave(self) {
        self.claim.leave();
    }
}
