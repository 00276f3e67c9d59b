//! The server's side: a client, and handles that own what it attached.

mod handles;
mod supply;
mod transport;

use std::collections::{HashMap, HashSet};
use std::path::{self, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, io};

use coppice_layers::LayerId;
use coppice_protocol::records::Verdict;
use coppice_supervise::supervise;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{runtime, sync::SetOnce, task::JoinHandle};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::{handles::Claim, transport::Transport};
pub use self::{
    handles::{Disk, View},
    supply::supply,
};
use crate::{
    Backend, Rate, Result,
    error::Context,
    protocol::{Attachment, DiskUsage, Key, Kind, Request},
};

#[derive(Clone, Debug)]
pub struct Config {
    /// Run as `<program> blockd ...`, which must lead to [`run`](crate::run).
    pub program: PathBuf,
    /// The daemon's own state. On the file system of `layers`, sealing copies nothing.
    pub dir: PathBuf,
    /// The [`LayerDir`](coppice_layers::LayerDir).
    pub layers: PathBuf,
    pub backend: Backend,
}

/// A client of the block daemon. It reconnects, and starts the daemon again, by itself.
#[derive(Clone)]
pub struct Blockd(Arc<Shared>);

struct Shared {
    transport: Transport,
    runtime: runtime::Handle,
    /// Attaches and releases, which run to their end even if nobody waits.
    tasks: TaskTracker,
    /// What the handles of this client own.
    claimed: Mutex<HashSet<Key>>,
    /// Of those, the ones that the daemon has confirmed. Each gets a reason when it is lost.
    confirmed: Mutex<HashMap<Key, Arc<SetOnce<Verdict>>>>,
    watcher: Mutex<Option<AbortOnDropHandle<()>>>,
    fallbacks: AtomicU64,
}

impl Blockd {
    /// Connects to the daemon that runs in `config.dir`, or starts one.
    pub async fn start(mut config: Config) -> Result<Self> {
        for path in [&mut config.dir, &mut config.layers] {
            *path = path::absolute(&*path).cannot(format_args!("resolve {path:?}"))?;
        }
        let hello = Request::Hello { layers: config.layers.clone() };
        let tasks = TaskTracker::new();
        // A closed tracker still takes tasks, and can be waited on.
        tasks.close();
        let client = Self(Arc::new(Shared {
            transport: Transport::new(config),
            runtime: runtime::Handle::current(),
            tasks,
            claimed: Mutex::default(),
            confirmed: Mutex::default(),
            watcher: Mutex::default(),
            fallbacks: AtomicU64::new(0),
        }));
        client.call::<()>(&hello).await?;
        let weak = Arc::downgrade(&client.0);
        let watch = move || notice_losses(weak.clone());
        let watcher = tokio::spawn(supervise("the watch on the block daemon", watch));
        *client.0.watcher.lock() = Some(AbortOnDropHandle::new(watcher));
        Ok(client)
    }

    /// Makes a disk of the stack's size, with a fresh writable layer on `layers` (bottom first).
    ///
    /// `name` is a label for [`adopt`](Self::adopt) and the log. It need not be unique.
    pub async fn attach(&self, name: &str, layers: &[LayerId]) -> Result<Disk> {
        self.attach_at(name, layers, Rate::default()).await
    }

    /// Like [`attach`](Self::attach), for a disk that is no faster than `rate`.
    pub async fn attach_at(&self, name: &str, layers: &[LayerId], rate: Rate) -> Result<Disk> {
        let (key, backend) = (Key::random(), self.0.transport.config.backend);
        let request =
            Request::Attach { key, name: name.into(), layers: layers.into(), backend, rate };
        let disk = self.acquire(key, request, Disk::new).await?;
        if disk.backend() != backend && self.0.fallbacks.fetch_add(1, Relaxed).is_multiple_of(100) {
            let log = self.0.transport.config.dir.join(crate::layout::LOG);
            tracing::warn!(
                disk = name,
                ?log,
                "no ublk device could be made, so FUSE serves a disk"
            );
        }
        Ok(disk)
    }

    /// How many disks were to get a ublk device and got a FUSE file.
    pub fn fallbacks(&self) -> u64 {
        self.0.fallbacks.load(Relaxed)
    }

    /// Holds a read-only file with the content of `layers`. Equal lists share one file, and so one
    /// page cache. Keep the layers in their folder meanwhile: recovery opens them again.
    pub async fn view(&self, name: &str, layers: &[LayerId]) -> Result<View> {
        let key = Key::random();
        let request = Request::View { key, name: name.into(), layers: layers.into() };
        self.acquire(key, request, View::new).await
    }

    /// The chunks of each layer that guests have read since this was last asked.
    pub async fn touched(&self) -> Result<Vec<(LayerId, Vec<u64>)>> {
        self.call(&Request::Touched).await
    }

    /// The disks that wait for space, or that hide sealed data. From now on the daemon keeps
    /// `kept_for_pauses` more bytes out of the reach of disks that write much.
    pub async fn usage(&self, kept_for_pauses: u64) -> Result<Vec<DiskUsage>> {
        self.call(&Request::Usage { kept_for_pauses }).await
    }

    /// Has [`Disk::lost`] blame the guest, for `reason`, so that the disk's holder ends its VM.
    pub fn give_up(&self, disk: &DiskUsage, reason: &str) {
        if let Some(lost) = self.0.confirmed.lock().get(&disk.key) {
            // This fails if the disk is lost already, and then the earlier reason is kept.
            let _ = lost.set(Verdict::guest(reason));
        }
    }

    /// Fails the requests that wait, so that a VMM which was killed can exit. A guest that still
    /// ran would go on with a damaged file system.
    pub async fn stop_waiting(&self, disk: &DiskUsage) -> Result<()> {
        self.call(&Request::StopWaiting { key: disk.key }).await
    }

    /// Takes over all that is attached and has no handle in this client.
    pub async fn adopt(&self) -> Result<(Vec<Disk>, Vec<View>)> {
        // A handle that is released while the list is on its way must not come back.
        let before = self.0.claimed.lock().clone();
        let (mut disks, mut views) = (Vec::new(), Vec::new());
        for attachment in self.call::<Vec<Attachment>>(&Request::List).await? {
            let key = attachment.key;
            if before.contains(&key) || self.0.claimed.lock().contains(&key) {
                continue;
            }
            match attachment.kind {
                Kind::Disk(_) => disks.push(Disk::new(Claim::new(self, key), attachment)),
                Kind::View => views.push(View::new(Claim::new(self, key), attachment)),
            }
        }
        Ok((disks, views))
    }

    /// Waits for dropped handles to be released. Then, if nothing is attached, ends the daemon and
    /// waits until it has unmounted.
    pub async fn shutdown(&self) {
        self.0.tasks.wait().await;
        self.0.watcher.lock().take();
        self.0.transport.shut_down().await;
    }

    async fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.0.transport.call(request).await
    }

    /// If the caller gives up, the handle is still made, and then dropped.
    async fn acquire<T: Send + 'static>(
        &self,
        key: Key,
        request: Request,
        handle: fn(Claim, Attachment) -> T,
    ) -> Result<T> {
        let (client, claim) = (self.clone(), Claim::new(self, key));
        joined(self.spawn(async move { Ok(handle(claim, client.call(&request).await?)) })).await
    }

    fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.0.tasks.spawn_on(task, &self.0.runtime)
    }
}

impl fmt::Debug for Blockd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Blockd").field(&self.0.transport.config.dir).finish()
    }
}

/// After each end of a worker, tells the handles of what the next one does not have.
async fn notice_losses(client: Weak<Shared>) {
    while let Some(client) = client.upgrade().map(Blockd) {
        let ended = client.0.transport.watch().await;
        let mut missing = client.0.confirmed.lock().clone();
        if !missing.is_empty() {
            // A daemon that cannot be started again has nothing.
            let attached = client.call::<Vec<Attachment>>(&Request::List).await.unwrap_or_default();
            attached.iter().for_each(|attachment| drop(missing.remove(&attachment.key)));
            for lost in missing.values() {
                let _ = lost.set(Verdict::machine("the block daemon lost its disk"));
            }
        }
        drop(client);
        ended.await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(io::Error::other).cannot("finish a request to the block daemon")?
}
