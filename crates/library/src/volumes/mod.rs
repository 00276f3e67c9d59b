//! Volumes: layered disks that outlive sandboxes.
//!
//! A sandbox mounts the layers that a volume has at that moment. Only the one writer's changes come
//! back, when it pauses or ends.

mod content;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_model::{
    Drive, Error, Manifest, Mounted, Page, Record, Result, Selection, Size, Version, ids,
};
use coppice_protocol::api::StringMap;
use coppice_protocol::volumes::NewVolume;
use coppice_store::{Exclusive, Snapshot, Store};
use coppice_tasks::Tasks;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::boot::Booter;

const LOCK_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    version: Version,
    pub id: String,
    pub owner: String,
    pub name: String,
    pub token: String,
    #[serde(default, skip_serializing_if = "StringMap::is_empty")]
    pub metadata: StringMap,
    /// Only its disk counts.
    manifest: Manifest,
}

/// The sandbox that writes each volume. Sandboxes' records say the same, and restore it.
type Writers = Arc<Mutex<HashMap<String, String>>>;

/// Being a volume's writer.
pub struct Hold(Writers, String);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

pub struct Volumes {
    /// Of a volume whose request names none.
    size: Size,
    writers: Writers,
    booter: Arc<Booter>,
    store: Arc<Store>,
    tasks: Arc<Tasks>,
}

impl Volumes {
    pub(crate) fn new(booter: &Arc<Booter>, size: Size) -> Arc<Self> {
        let (store, tasks) = (booter.store.clone(), booter.tasks.clone());
        Arc::new(Self { size, writers: Writers::default(), booter: booter.clone(), store, tasks })
    }

    pub fn hold(&self, volume: &str, sandbox: &str) -> Hold {
        self.writers.lock().insert(volume.to_owned(), sandbox.to_owned());
        Hold(self.writers.clone(), volume.to_owned())
    }

    pub async fn create(
        self: &Arc<Self>,
        owner: &str,
        NewVolume { name, size_mb: size_mib, metadata }: NewVolume,
    ) -> Result<Volume> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        if !(1..=128).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(Error::Invalid(
                "a volume's name has up to 128 letters, digits, `_`, `-` and `.`".into(),
            ));
        }
        let size = Size { disk_mib: size_mib.unwrap_or(self.size.disk_mib), ..self.size };
        size.check()?;
        let owner = owner.to_owned();
        let create = |this: Arc<Self>| async move {
            let _alone = this.store.exclusive(format!("volumes of {owner}")).await?;
            if !this.store.catalog.volumes::<Volume>(&owner, Some(&name)).await?.is_empty() {
                return Err(Error::Conflict(format!("there is a volume `{name}` already")));
            }
            let disk = this.booter.images.empty_disk(&owner, size).await?;
            let (id, token, manifest) = (ids::id(), ids::token(), disk.manifest.clone());
            let volume = Volume { version: Version, id, owner, name, token, metadata, manifest };
            this.put_volume(&volume).await.map(|()| volume)
        };
        self.tasks.detached(self, create).await
    }

    pub async fn list(&self, owner: &str) -> Result<Vec<Volume>> {
        Ok(self.store.catalog.volumes(owner, None).await?)
    }

    /// Any owner's if none is given, for the content routes, which go by tokens.
    pub async fn get(&self, owner: Option<&str>, id: &str) -> Result<Volume> {
        let found = self.store.catalog.volume::<Volume>(id).await?;
        let found = found.filter(|volume| owner.is_none_or(|owner| volume.owner == owner));
        found.ok_or_else(|| Error::NotFound(format!("volume {id:.64} was not found")))
    }

    pub async fn named(&self, owner: &str, name: &str) -> Result<Volume> {
        let found = self.store.catalog.volumes(owner, Some(name)).await?.pop();
        found.ok_or_else(|| Error::NotFound(format!("volume '{name:.128}' was not found")))
    }

    /// Those who read it keep what they have mounted.
    pub async fn remove(self: &Arc<Self>, owner: &str, id: &str) -> Result<()> {
        let volume = self.get(Some(owner), id).await?;
        let remove = |this: Arc<Self>| async move {
            let _alone = this.lock_unwritten(&volume).await?;
            let _freed = this.volume_disk(&volume.id).await?;
            this.store.catalog.remove_volume(&volume.id).await?;
            Ok(this.store.catalog.sync().await?)
        };
        self.tasks.detached(self, remove).await
    }

    /// Notes a volume as the record's next drive, and returns its disk. A writer also gets its hold
    /// on the volume, and a lock to keep until other nodes can learn of it from its record.
    pub async fn mount(
        &self,
        record: &mut Record,
        name: &str,
        writes: bool,
    ) -> Result<(Arc<Snapshot>, Option<(Hold, Exclusive)>)> {
        let volume = self.named(&record.owner, name).await?;
        let alone = if writes { Some(self.lock_unwritten(&volume).await?) } else { None };
        let claim = alone.map(|alone| (self.hold(&volume.id, &record.id), alone));
        let disk = self.volume_disk(&volume.id).await?;
        let drive = record.manifest.drives.len();
        record.volumes.push(Mounted { id: volume.id, name: volume.name, drive, writes });
        Ok((disk, claim))
    }

    /// Makes the sealed layers of a writer's drive the volume's content, durably.
    pub async fn commit(&self, writer: &Record, id: &str, drive: &Drive) -> Result<()> {
        // Whoever takes the place of a writer that was given up for lost needs this lock.
        let alone = self.lock(id).await?;
        self.store.ownership.check_held(writer).await?;
        self.replace_disk(id, drive, &alone).await
    }

    async fn replace_disk(&self, id: &str, drive: &Drive, alone: &Exclusive) -> Result<()> {
        let mut volume = self.get(None, id).await?;
        let old = volume.manifest.layers();
        volume.manifest.disk = drive.chain.clone();
        let (new, catalog) = (volume.manifest.layers(), &self.store.catalog);
        let _pins = self.store.pin(&[&old[..], &new].concat());
        self.store.publish(new.clone()).await?;
        alone.check().await?;
        if !catalog.change_volume(id, [&old, &new], &volume).await? {
            return Err(Error::Conflict(format!("the volume `{}` changed meanwhile", volume.name)));
        }
        Ok(catalog.sync().await?)
    }

    pub async fn lock(&self, id: &str) -> Result<Exclusive> {
        self.store.exclusive(format!("volume {id}")).await
    }

    /// The writer's ID, and whether it runs on another node.
    pub async fn writer_of(&self, volume: &Volume) -> Result<Option<(String, bool)>> {
        if let Some(own) = self.writers.lock().get(&volume.id) {
            return Ok(Some((own.clone(), false)));
        }
        let wanted =
            Selection { writes: Some(volume.id.clone()), ..Selection::all_of(&volume.owner) };
        let found = self.store.ownership.search(&wanted, Page::NEWEST).await?;
        Ok(found.unwrap_or_default().pop().map(|it| (it.id.clone(), !it.is_paused())))
    }

    async fn lock_unwritten(&self, volume: &Volume) -> Result<Exclusive> {
        let name = &volume.name;
        let unwritten = async || match self.writer_of(volume).await? {
            Some((writer, _)) => Err(Error::Conflict(format!(
                "sandbox {writer} writes the volume `{name}`: until it ends, others can only mount it read-only"
            ))),
            None => Ok(()),
        };
        unwritten().await?;
        // Creates on two nodes may each have a volume that the other waits for.
        let alone = tokio::time::timeout(LOCK_LIMIT, self.lock(&volume.id)).await;
        let alone = alone
            .map_err(|_| Error::Conflict(format!("the volume `{name}` is being written")))??;
        unwritten().await.map(|()| alone)
    }

    async fn volume_disk(&self, id: &str) -> Result<Arc<Snapshot>> {
        let _reading = self.store.reading.read().await;
        Ok(self.store.snapshot(self.get(None, id).await?.manifest, Arc::default()))
    }

    async fn put_volume(&self, volume: &Volume) -> Result<()> {
        let disk = self.store.snapshot(volume.manifest.clone(), Arc::default());
        self.store.publish(disk.manifest.layers()).await?;
        let Volume { id, owner, name, manifest, .. } = volume;
        self.store.catalog.put_volume([id, owner, name], &manifest.layers(), volume).await?;
        Ok(self.store.catalog.sync().await?)
    }
}
