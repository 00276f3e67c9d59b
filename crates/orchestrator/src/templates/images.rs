//! Turns images into disks, and into templates.

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;

use coppice_image::{Converted, Credentials, Observer};
use coppice_layers::LayerId;
use coppice_vmm::Machine;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{Fallback, Image, Origin, Reference, Resolved, Size, Template};
use crate::error::{Error, Result};
use crate::manifest::{Chain, Defaults, Manifest};
use crate::member::Exclusive;
use crate::node::Node;
use crate::store::{Pins, Snapshot, Store};
use crate::{blocking, ids};

const MAX_SHOWN: usize = 1 << 20;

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

/// The layers whose content each owner has supplied since the node started.
#[derive(Default)]
pub(crate) struct Shown(Mutex<HashSet<(String, LayerId)>>);

impl Shown {
    pub(crate) fn add(&self, owner: &str, layers: &[LayerId]) {
        let mut shown = self.0.lock();
        if shown.len() > MAX_SHOWN {
            shown.clear();
        }
        shown.extend(layers.iter().map(|&layer| (owner.to_owned(), layer)));
    }
}

/// Keeps an image's layers for as long as it lives.
pub(crate) struct Conversion {
    node: Arc<Node>,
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
        if self.store.member.is_some() && self.store.dir.is_whole(self.layer) {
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
            let (store, alone) =
                (self.node.store.clone(), self.node.store.exclusive(name).await.ok());
            Box::new(Turn { store, layer, alone }) as _
        })
    }

    fn claim(&self, layer: LayerId) {
        self.pins.lock().push(self.node.store.pin(&[layer]));
    }

    fn has_shown(&self, layer: LayerId) -> bool {
        self.node.shown.0.lock().contains(&(self.owner.clone(), layer))
    }

    fn progress(&self, step: &str, done: u64, total: u64) {
        self.progress.iter().for_each(|progress| progress(step, done, total));
    }
}

impl Node {
    /// Checks a request for a template, and returns the work, which goes on if it is dropped.
    pub async fn pull(
        self: &Arc<Self>,
        owner: &str,
        name: &str,
        size: Size,
        label: String,
        source: Source,
        progress: Progress,
    ) -> Result<impl Future<Output = Result<Template>> + use<>> {
        size.check()?;
        let name = Reference::for_new(owner, name)?;
        self.ensure_disk_room()?;
        self.claim(owner, &name.name, true).await?;
        let (node, owner) = (self.clone(), owner.to_owned());
        let work = async move {
            let report = Some(progress.clone());
            let (image, _pins) = match source {
                Source::RegistryIfChanged(login) => {
                    return node.pull_if_changed(&owner, name, size, label, login, progress).await;
                }
                // If the catalog knows this name, creates go by that entry, so it must follow. No
                // new entry is made, since it would keep the layers after the template is removed.
                Source::Registry(login) if node.known(&owner, &label).await?.is_some() => {
                    let found = node.resolve_image(&owner, &label, login, Fallback::Never, report);
                    let Resolved { image, pins, .. } = found.await?;
                    (image, pins)
                }
                source => {
                    let (image, _conversion) = node.convert(&owner, &label, source, report).await?;
                    let pins = node.store.pin(&image.layers);
                    (image, pins)
                }
            };
            node.make_template(&owner, name, label, size, image, progress).await
        };
        let node = self.clone();
        let task = self.tasks.spawn(async move { node.until_closing(Box::pin(work)).await });
        Ok(async { task.await? })
    }

    async fn pull_if_changed(
        self: &Arc<Self>,
        owner: &str,
        name: Reference,
        size: Size,
        label: String,
        credentials: Option<Credentials>,
        progress: Progress,
    ) -> Result<Template> {
        let found = self.recent_image(owner, &label, credentials, Some(progress.clone())).await;
        // Those who wait here find that the first has made the template.
        let _alone = self.store.exclusive(format!("refresh {owner} {}", name.name)).await?;
        let tag = name.tag.as_deref().unwrap_or(Reference::DEFAULT_TAG);
        let existing = self.load(owner, &name.name, Some(tag)).await?.pop().map(|(row, _)| row);
        let (found, earlier) = match (found, existing) {
            (Ok(found), Some(row)) if row.record.manifest.image_digest == found.image.digest => {
                return Ok(row);
            }
            // The template is all that the node has seen of this image, so it is not known to be old.
            (Err(Error::Upstream(error)), Some(row))
                if self.known(owner, &label).await?.is_none() =>
            {
                tracing::warn!(image = label, error, "using an image as it was last seen");
                return Ok(row);
            }
            (found, existing) => (found?, existing.and_then(|row| row.record.image)),
        };
        let size = earlier.map_or(size, |image| image.size);
        self.make_template(owner, name, label, size, found.image, progress).await
    }

    async fn make_template(
        &self,
        owner: &str,
        name: Reference,
        label: String,
        size: Size,
        converted: Converted,
        progress: Progress,
    ) -> Result<Template> {
        let directives = crate::builds::inherited(converted.config.clone()).directives;
        let disk = self.disk_of(converted, size).await?;
        let mut image = Image::new(label, size, &disk);
        image.startup.directives = directives;
        progress("boot", 0, 0);
        let booted = self.boot(&disk, &image.startup, &|_| {}).await?;
        let origin = Origin::Image { image: image.into(), id: ids::uuid(), is_again: false };
        self.keep(owner, Some(name), origin, &booted).await
    }

    /// An image as a disk of the right size.
    pub(crate) async fn image_disk(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        source: Source,
        size: Size,
        progress: Option<Progress>,
    ) -> Result<Arc<Snapshot>> {
        let (image, _pins) = self.convert(owner, label, source, progress).await?;
        self.disk_of(image, size).await
    }

    /// The caller keeps the image pinned.
    pub(crate) async fn disk_of(&self, image: Converted, size: Size) -> Result<Arc<Snapshot>> {
        let disk = self.grow(image.layers, size, image.config.into()).await?;
        Ok(self.with_digest(&disk, image.digest))
    }

    fn with_digest(&self, disk: &Snapshot, image_digest: Option<String>) -> Arc<Snapshot> {
        self.store.snapshot(Manifest { image_digest, ..disk.manifest.clone() }, Arc::default())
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
            node: self.clone(),
            owner: owner.to_owned(),
            pins: Mutex::default(),
            progress,
        });
        let (dir, observer) = (self.store.dir.clone(), conversion.clone());
        let image = match source {
            Source::Registry(credentials) | Source::RegistryIfChanged(credentials) => {
                // Whoever waits here finds the layers stored, and shown.
                let _alone = self.locks.lock(format!("pull {owner} {label}")).await;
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
        self.shown.add(owner, &image.layers);
        self.store.note_remote(owner, &image.remote).await?;
        Ok((image, conversion))
    }

    /// Adds the layer that gives a converted image its free space.
    pub(crate) async fn grow(
        &self,
        image: Vec<LayerId>,
        size: Size,
        defaults: Defaults,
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
            defaults,
            image_digest: None,
        };
        Ok(self.store.snapshot(manifest, Arc::default()))
    }

    /// A template's disk as it was before its boot, with at least `disk_mib` free. The caller
    /// keeps the template pinned.
    pub(crate) async fn unbooted(
        &self,
        template: &Template,
        disk_mib: Option<u64>,
    ) -> Result<Arc<Snapshot>> {
        let mut manifest = Manifest { memory: None, ..template.record.manifest.clone() };
        let mut free_mib = manifest.disk_bytes >> 20;
        if let Some(image) = &template.record.image {
            manifest.disk.layers.truncate(image.layers);
            (manifest.disk.base, free_mib) = (image.layers, image.size.disk_mib);
            if let Some(disk_mib) = disk_mib.filter(|&asked| asked != free_mib && !image.is_built) {
                manifest.disk.layers.pop();
                let size = Size { disk_mib, ..image.size };
                let disk = self.grow(manifest.disk.layers, size, manifest.defaults).await?;
                return Ok(self.with_digest(&disk, manifest.image_digest));
            }
        }
        if let Some(asked) = disk_mib.filter(|&asked| asked > free_mib) {
            return Err(Error::Invalid(format!(
                "{asked} MiB of disk were asked for, but the template was made with {free_mib}, \
                 and a disk that has been used cannot grow: start from its image"
            )));
        }
        Ok(self.store.snapshot(manifest, Arc::default()))
    }
}
