//! The images that a key keeps under names. Unlike a tag in a registry, such a name changes only
//! when its owner pulls, builds or tags, and its layers stay until the image is removed.

use std::sync::Arc;

use coppice_catalog::Kind;
use coppice_image::{Config, Credentials, full_name};
use coppice_model::{Error, Manifest, Result, Size, Version, clock, ids};
use coppice_protocol::images::Image;
use coppice_store::{Exclusive, Snapshot};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Images, Progress};
use crate::cache;

const MAX_CONFIG: usize = 1 << 20;

/// What the catalog keeps under one name.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Named {
    version: Version,
    /// In full, or the ID for an image that has no name.
    name: String,
    pub(crate) id: String,
    created_at: Timestamp,
    pub(crate) config: Config,
    /// `REPOSITORY@DIGEST`, if it was pulled. Only such an image's disk can have another size.
    pub(crate) source: Option<String>,
    /// Its disk, which began with this much free space.
    pub(crate) manifest: Manifest,
    pub(crate) disk_mib: u64,
}

/// Docker's clients know a missing image by these words.
fn missing(reference: &str) -> Error {
    Error::NotFound(format!("No such image: {reference:.300}"))
}

/// `rows` are those of one image.
fn describe(rows: &[Named]) -> Option<Image> {
    let Named { id, created_at, config, manifest, disk_mib, .. } = rows.first()?.clone();
    Some(Image {
        names: rows.iter().map(|row| row.name.clone()).filter(|name| *name != id).collect(),
        digests: rows.iter().filter_map(|row| row.source.clone()).collect(),
        image_id: id,
        created_at,
        bytes: manifest.disk_bytes.saturating_sub(disk_mib << 20),
        config,
    })
}

impl Images {
    async fn naming(&self, owner: &str) -> Result<Exclusive> {
        self.store.exclusive(format!("images of {owner}")).await
    }

    async fn rows(&self, owner: &str, id: &str) -> Result<Vec<Named>> {
        Ok(self.store.catalog.resources((owner, Kind::Image), id).await?)
    }

    /// By a name, an ID or the start of one. The snapshot keeps its disk pinned.
    pub(crate) async fn named(
        &self,
        owner: &str,
        reference: &str,
    ) -> Result<(Named, Arc<Snapshot>)> {
        let _reading = self.store.reading.read().await;
        let (name, mut found) = (full_name(reference), None);
        if let Ok(name) = &name {
            found = self.store.catalog.resource((owner, Kind::Image), name).await?;
        }
        let digits = reference.trim_start_matches("sha256:");
        if found.is_none() && digits.len() >= 4 && digits.bytes().all(|it| it.is_ascii_hexdigit()) {
            let mut rows = self.rows(owner, &format!("sha256:{digits}")).await?;
            rows.dedup_by(|a, b| a.id == b.id);
            found = rows.pop().filter(|_| rows.is_empty());
        } else if let (None, Ok(name), true) = (&found, name, reference.contains('@')) {
            let rows = self.rows(owner, "").await?;
            found = rows.into_iter().find(|row| row.source.as_ref() == Some(&name));
        }
        let found: Named = found.ok_or_else(|| missing(reference))?;
        let disk = self.store.snapshot(found.manifest.clone(), Arc::default());
        Ok((found, disk))
    }

    /// An image's disk, with this much free space if that is given.
    pub(crate) async fn named_disk(
        self: &Arc<Self>,
        owner: &str,
        reference: &str,
        disk_mib: Option<u64>,
    ) -> Result<Arc<Snapshot>> {
        let (image, disk) = self.named(owner, reference).await?;
        let Some(disk_mib) = disk_mib.filter(|&asked| asked > image.disk_mib) else {
            return Ok(disk);
        };
        if image.source.is_none() {
            return Err(Error::Invalid(format!(
                "{disk_mib} MiB of disk were asked for, but the image was built with {}, and a disk \
                 that has been used cannot grow",
                image.disk_mib
            )));
        }
        let (this, size, mut layers) =
            (self.clone(), Size { disk_mib, ..self.size }, disk.manifest.layers());
        size.check()?;
        layers.pop();
        let key = cache::key(json!(["named", image.id, layers, disk_mib]));
        let grow = async move {
            (this.grow(layers, size, image.config.into(), image.manifest.image_digest).await, disk)
                .0
        };
        self.cache.get_or_make(owner, key, Box::pin(grow)).await
    }

    /// All of an owner's, or the one that `reference` means.
    pub async fn list(&self, owner: &str, reference: Option<&str>) -> Result<Vec<Image>> {
        let id = match reference {
            Some(reference) => self.named(owner, reference).await?.0.id,
            None => String::new(),
        };
        Ok(self
            .rows(owner, &id)
            .await?
            .chunk_by(|a, b| a.id == b.id)
            .filter_map(describe)
            .collect())
    }

    /// Keeps what a registry has now under its name. It goes on if the caller goes away.
    pub async fn pull_named(
        self: &Arc<Self>,
        owner: String,
        label: String,
        credentials: Option<Credentials>,
        progress: Progress,
    ) -> Result<Image> {
        self.store.access(&owner, None).permits(&label)?;
        let name = full_name(&label)?;
        let work = async move |this: &Arc<Self>| {
            let found = this.resolve_to_keep(&owner, &label, credentials, progress).await?;
            let config = found.image.config.clone();
            let repository = name.split_once('@').or(name.rsplit_once(':')).unwrap_or_default().0;
            let source = found.image.digest.as_ref().map(|digest| format!("{repository}@{digest}"));
            let disk = this.with_free_space(&owner, found, this.size).await?;
            let disk = (&*disk, this.size.disk_mib);
            this.keep(&owner, std::slice::from_ref(&name), config, source, disk).await
        };
        let pull = |this: Arc<Self>| async move { this.tasks.until_closing(work(&this)).await };
        self.tasks.detached(self, pull).await
    }

    /// Records a disk durably as an image. `source` is given if it is a registry's.
    pub async fn keep(
        &self,
        owner: &str,
        names: &[String],
        mut config: Config,
        source: Option<String>,
        (disk, disk_mib): (&Snapshot, u64),
    ) -> Result<Image> {
        let names =
            names.iter().map(|name| full_name(name)).collect::<std::result::Result<Vec<_>, _>>()?;
        let manifest = Manifest { memory: None, drives: Vec::new(), ..disk.manifest.clone() };
        let (id, created) = (config.id.take().filter(|_| source.is_some()), config.created.take());
        let content = json!([manifest.disk.layers, config]).to_string();
        if content.len() > MAX_CONFIG {
            return Err(Error::Invalid("an image's configuration may have 1 MiB".into()));
        }
        let id = id.unwrap_or_else(|| format!("sha256:{}", ids::digest(content)));
        let created_at = created.filter(|_| source.is_some()).and_then(|at| at.parse().ok());
        self.store.publish(manifest.layers()).await?;
        if source.is_none() {
            self.store.copy_from_registries_later(manifest.layers());
        }
        let _naming = self.naming(owner).await?;
        let known = self.rows(owner, &id).await?.pop().map(|row| row.created_at);
        let created_at = created_at.or(known).unwrap_or_else(clock::now);
        let name = id.clone();
        let image =
            Named { version: Version, name, id, created_at, config, source, manifest, disk_mib };
        self.give_names(owner, image, &names).await
    }

    pub async fn tag(
        self: &Arc<Self>,
        owner: String,
        reference: String,
        name: &str,
    ) -> Result<Image> {
        let name = full_name(name)?;
        let tag = |this: Arc<Self>| async move {
            let _naming = this.naming(&owner).await?;
            let (image, _pins) = this.named(&owner, &reference).await?;
            this.give_names(&owner, image, &[name]).await
        };
        self.tasks.detached(self, tag).await
    }

    /// An image that loses its last name to this one stays under its ID.
    async fn give_names(&self, owner: &str, image: Named, names: &[String]) -> Result<Image> {
        let (catalog, place) = (&self.store.catalog, (owner, Kind::Image));
        let put = async |image: &Named, name: &str| {
            let (row, layers) =
                (Named { name: name.into(), ..image.clone() }, image.manifest.layers());
            catalog.put_resource(place, [name, &row.id], &layers, &row).await
        };
        // Their layers are looked at for freeing when these go.
        let mut pins = Vec::new();
        for name in names {
            if let Some(earlier) = catalog.resource::<Named>(place, name).await? {
                pins.push(self.store.pin(&earlier.manifest.layers()));
                if earlier.id != image.id && self.rows(owner, &earlier.id).await?.len() == 1 {
                    put(&earlier, &earlier.id).await?;
                }
            }
            put(&image, name).await?;
        }
        if !names.is_empty() {
            catalog.remove_resource(place, &image.id).await?;
        } else if self.rows(owner, &image.id).await?.is_empty() {
            put(&image, &image.id).await?;
        }
        catalog.sync().await?;
        describe(&self.rows(owner, &image.id).await?).ok_or_else(|| missing(&image.id))
    }

    /// Removes one name, or all of an image that is given by its ID. Containers keep their disks.
    pub async fn remove(self: &Arc<Self>, owner: String, reference: String) -> Result<()> {
        let remove = |this: Arc<Self>| async move {
            let _naming = this.naming(&owner).await?;
            let (image, _pins) = this.named(&owner, &reference).await?;
            let is_name = full_name(&reference).is_ok_and(|name| name == image.name);
            for row in if is_name { vec![image] } else { this.rows(&owner, &image.id).await? } {
                let _freed = this.store.pin(&row.manifest.layers());
                this.store.catalog.remove_resource((&owner, Kind::Image), &row.name).await?;
            }
            Ok(this.store.catalog.sync().await?)
        };
        self.tasks.detached(self, remove).await
    }
}
