//! Turns images into disks.

mod known;
mod named;

pub(crate) use known::{Fallback, Resolved};
pub(crate) use named::Named;

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;

use coppice_image::{Converted, Credentials, Observer};
use coppice_layers::LayerId;
use coppice_model::{Chain, Defaults, Manifest, Result, Size};
use coppice_recipe::Directives;
use coppice_store::{Exclusive, Pins, Snapshot, Store};
use coppice_tasks::{Tasks, blocking};
use coppice_vmm::Machine;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::json;

use self::known::Lookups;
use crate::cache::{self, Cache};

const MAX_SUPPLIED: usize = 1 << 20;

pub enum Source {
    Registry(Option<Credentials>),
    /// The same, but a template of that name stays if it has the image that a create would get.
    RegistryIfChanged(Option<Credentials>),
    /// What [`coppice_image::LocalImage`] exports.
    Stream(Box<dyn Read + Send>),
    /// No files, under a root of this mode.
    Empty(u32),
}

/// Told the step, the bytes done and the bytes in all, which are 0 if unknown.
pub type Progress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// Keeps an image's layers for as long as it lives.
pub(crate) struct Conversion {
    images: Arc<Images>,
    owner: String,
    pins: Mutex<Vec<Pins>>,
    progress: Option<Progress>,
}

/// In a cluster it lasts until the layer is in the repository, where the next node finds it.
struct Turn {
    store: Arc<Store>,
    layer: LayerId,
    alone: Option<Exclusive>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.store.ownership.is_shared() && self.store.dir.is_whole(self.layer) {
            let (store, layer, alone) = (self.store.clone(), self.layer, self.alone.take());
            tokio::spawn(async move { drop((store.publish(vec![layer]).await, alone)) });
        }
    }
}

impl Observer for Conversion {
    /// Owners do not wait for each other, since one's registry could be slow on purpose.
    fn turn(&self, layer: LayerId) -> BoxFuture<'_, Box<dyn Send>> {
        let name = format!("convert {} {layer}", self.owner);
        Box::pin(async move {
            // Without the lock, the worst is that two nodes convert it.
            let alone = self.images.store.exclusive(name).await.ok();
            Box::new(Turn { store: self.images.store.clone(), layer, alone }) as _
        })
    }

    fn claim(&self, layer: LayerId) {
        self.pins.lock().push(self.images.store.pin(&[layer]));
    }

    fn has_shown(&self, layer: LayerId) -> bool {
        self.images.supplied.lock().contains(&(self.owner.clone(), layer))
    }

    fn progress(&self, step: &str, done: u64, total: u64) {
        self.progress.iter().for_each(|progress| progress(step, done, total));
    }
}

pub struct Images {
    /// Of a disk whose request names none.
    size: Size,
    pub(crate) cache: Arc<Cache>,
    store: Arc<Store>,
    tasks: Arc<Tasks>,
    lookups: Lookups,
    /// The layers whose content each owner has supplied since the node started. An owner who
    /// only names a layer's digest must not get another's copy of it.
    supplied: Mutex<HashSet<(String, LayerId)>>,
}

impl Images {
    pub(crate) fn new(cache: &Arc<Cache>, size: Size) -> Arc<Self> {
        let (store, tasks) = (cache.store.clone(), cache.tasks.clone());
        let (lookups, supplied) = Default::default();
        Arc::new(Self { size, cache: cache.clone(), store, tasks, lookups, supplied })
    }

    fn note_supplied(&self, owner: &str, layers: &[LayerId]) {
        let mut supplied = self.supplied.lock();
        if supplied.len() > MAX_SUPPLIED {
            supplied.clear();
        }
        supplied.extend(layers.iter().map(|&layer| (owner.to_owned(), layer)));
    }

    /// The image that `label` names now, as a disk with this much free space.
    pub async fn cached_disk(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        credentials: Option<Credentials>,
        disk_mib: u64,
    ) -> Result<Arc<Snapshot>> {
        let size = Size { disk_mib, ..self.size };
        size.check()?;
        self.store.access(owner, None).permits(label)?;
        let found = self.recent(owner, label, credentials, None).await?;
        self.with_free_space(owner, found, size).await
    }

    async fn with_free_space(
        self: &Arc<Self>,
        owner: &str,
        found: Resolved,
        size: Size,
    ) -> Result<Arc<Snapshot>> {
        let key =
            cache::key(json!(["image", found.image.digest, found.image.layers, size.disk_mib]));
        let this = self.clone();
        let grow = async move {
            let Resolved { image, pins: _pins, .. } = found;
            this.disk_of(image, size).await
        };
        self.cache.get_or_make(owner, key, Box::pin(grow)).await
    }

    /// A disk with no files, whose root anyone may write.
    pub(crate) async fn empty_disk(
        self: &Arc<Self>,
        owner: &str,
        size: Size,
    ) -> Result<Arc<Snapshot>> {
        let (image, _pins) = self.convert(owner, "", Source::Empty(0o777), None).await?;
        self.disk_of(image, size).await
    }

    /// The caller keeps the image pinned.
    pub(crate) async fn disk_of(&self, image: Converted, size: Size) -> Result<Arc<Snapshot>> {
        self.grow(image.layers, size, image.config.into(), image.digest).await
    }

    pub(crate) async fn convert(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        source: Source,
        progress: Option<Progress>,
    ) -> Result<(Converted, Arc<Conversion>)> {
        if !matches!(source, Source::Empty(_)) {
            self.store.keep_pace().await;
        }
        let conversion = Arc::new(Conversion {
            images: self.clone(),
            owner: owner.to_owned(),
            pins: Mutex::default(),
            progress,
        });
        let (dir, observer) = (self.store.dir.clone(), conversion.clone());
        let image = match source {
            Source::Registry(credentials) | Source::RegistryIfChanged(credentials) => {
                // Whoever waits here finds the layers stored.
                let _alone = self.tasks.locks.lock(format!("pull {owner} {label}")).await;
                let access = self.store.access(owner, credentials);
                coppice_image::pull(label, access, &dir, observer).await?
            }
            Source::Stream(stream) => {
                blocking(move || coppice_image::import(stream, &dir, &*observer)).await?
            }
            Source::Empty(mode) => {
                blocking(move || coppice_image::empty(mode, &dir, &*observer)).await?
            }
        };
        self.note_supplied(owner, &image.layers);
        self.store.note_remote(owner, &image.remote).await?;
        Ok((image, conversion))
    }

    /// Adds the layer that gives a converted image its free space.
    pub(crate) async fn grow(
        &self,
        image: Vec<LayerId>,
        size: Size,
        defaults: Defaults,
        image_digest: Option<String>,
    ) -> Result<Arc<Snapshot>> {
        self.store.summon(&image).await?;
        let (dir, below, top) = (self.store.dir.clone(), image.clone(), LayerId::random());
        let pins = self.store.pin(&[top]);
        let grow =
            move || coppice_image::grow(&dir, &below, size.disk_mib << 20, top).map(|n| (n, pins));
        let (disk_bytes, _pins) = blocking(grow).await?;
        let layers = [image, vec![top]].concat();
        let manifest = Manifest {
            machine: Machine::new(size.cpus, size.memory_mib),
            disk: Chain { base: layers.len(), layers },
            disk_bytes,
            drives: Vec::new(),
            memory: None,
            defaults: defaults.into(),
            image_digest,
            origin: Vec::new(),
        };
        Ok(self.store.snapshot(manifest, Arc::default()))
    }
}

/// What a build inherits from an image.
pub(crate) fn inherited(image: coppice_image::Config) -> coppice_recipe::Config {
    let coppice_image::Config {
        env,
        user,
        workdir,
        entrypoint,
        cmd,
        shell,
        on_build,
        healthcheck,
        details,
        ..
    } = image;
    let healthcheck =
        coppice_protocol::images::health_command(&healthcheck, &shell).unwrap_or_default();
    let directives = Directives { entrypoint, cmd, shell, on_build, healthcheck, details };
    coppice_recipe::Config { env, user, workdir, directives }
}

/// The reverse of [`inherited`].
pub(crate) fn built(build: coppice_recipe::Config) -> coppice_image::Config {
    let coppice_recipe::Config { env, user, workdir, directives } = build;
    let Directives { entrypoint, cmd, shell, on_build, mut healthcheck, details } = directives;
    if !healthcheck.is_empty() {
        healthcheck.insert(0, "CMD".into());
    }
    let (id, created) = (None, None);
    coppice_image::Config {
        env,
        user,
        workdir,
        entrypoint,
        cmd,
        shell,
        on_build,
        healthcheck,
        details,
        id,
        created,
    }
}
