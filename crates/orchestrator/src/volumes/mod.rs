//! Volumes: layered disks that outlive sandboxes.
//!
//! A sandbox mounts the layers that a volume has at that moment. Only the one writer's changes come
//! back, when it pauses or ends.

mod content;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::ids;
use crate::manifest::{Drive, Manifest, Version};
use crate::member::Exclusive;
use crate::node::Node;
use crate::record::{Mounted, Record};
use crate::sandbox::Claims;
use crate::selection::Selection;
use crate::store::Snapshot;
use crate::templates::{Size, Source};

const LOCK_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    version: Version,
    pub id: String,
    pub owner: String,
    pub name: String,
    pub token: String,
    /// Only its disk counts.
    manifest: Manifest,
}

/// The sandbox that writes each volume. Sandboxes' records say the same, and restore it.
#[derive(Clone, Default)]
pub(crate) struct Writers(Arc<Mutex<HashMap<String, String>>>);

/// Being a volume's writer.
pub(crate) struct Hold(Writers, String);

impl Writers {
    pub(crate) fn hold(&self, volume: &str, sandbox: &str) -> Hold {
        self.0.lock().insert(volume.to_owned(), sandbox.to_owned());
        Hold(self.clone(), volume.to_owned())
    }

    fn of(&self, volume: &Volume) -> Option<String> {
        self.0.lock().get(&volume.id).cloned()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl Node {
    pub async fn create_volume(
        self: &Arc<Self>,
        owner: &str,
        name: String,
        size_mib: Option<u64>,
    ) -> Result<Volume> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if !(1..=128).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(Error::Invalid(
                "a volume's name has up to 128 letters, digits, `_` and `-`".into(),
            ));
        }
        let size =
            Size { disk_mib: size_mib.unwrap_or(self.config.size.disk_mib), ..self.config.size };
        size.check()?;
        let owner = owner.to_owned();
        self.detached(|node| async move {
            let _alone = node.store.exclusive(format!("volumes of {owner}")).await?;
            if !node.store.catalog.volumes::<Volume>(&owner, Some(&name)).await?.is_empty() {
                return Err(Error::Conflict(format!("there is a volume `{name}` already")));
            }
            let disk = node.image_disk(&owner, "", Source::Empty(0o777), size, None).await?;
            let (id, token, manifest) = (ids::id(), ids::token(), disk.manifest.clone());
            let volume = Volume { version: Version, id, owner, name, token, manifest };
            node.put_volume(&volume).await.map(|()| volume)
        })
        .await
    }

    pub async fn volumes(&self, owner: &str) -> Result<Vec<Volume>> {
        Ok(self.store.catalog.volumes(owner, None).await?)
    }

    /// Any owner's if none is given, for the content routes, which go by tokens.
    pub async fn volume(&self, owner: Option<&str>, id: &str) -> Result<Volume> {
        let found = self.store.catalog.volume::<Volume>(id).await?;
        let found = found.filter(|volume| owner.is_none_or(|owner| volume.owner == owner));
        found.ok_or_else(|| Error::NotFound(format!("volume {id:.64} was not found")))
    }

    /// Those who read it keep what they have mounted.
    pub async fn remove_volume(self: &Arc<Self>, owner: &str, id: &str) -> Result<()> {
        let volume = self.volume(Some(owner), id).await?;
        self.detached(|node| async move {
            let _alone = node.lock_unwritten(&volume).await?;
            let _freed = node.volume_disk(&volume.id).await?;
            node.store.catalog.remove_volume(&volume.id).await?;
            Ok(node.store.catalog.sync().await?)
        })
        .await
    }

    /// Notes a volume as the record's next drive, and returns its disk.
    pub(crate) async fn mount_volume(
        &self,
        record: &mut Record,
        claims: &mut Claims,
        name: &str,
        writes: bool,
    ) -> Result<Arc<Snapshot>> {
        let found = self.store.catalog.volumes::<Volume>(&record.owner, Some(name)).await?.pop();
        let volume =
            found.ok_or_else(|| Error::NotFound(format!("volume '{name:.128}' was not found")))?;
        if writes {
            let alone = self.lock_unwritten(&volume).await?;
            claims.holds.push(self.writers.hold(&volume.id, &record.id));
            // Other nodes learn of the writer from its record.
            claims.until_recorded.extend(self.store.member.is_some().then_some(alone));
        }
        let disk = self.volume_disk(&volume.id).await?;
        record.volumes.push(Mounted {
            id: volume.id,
            name: volume.name,
            drive: record.manifest.drives.len(),
            writes,
        });
        Ok(disk)
    }

    /// Makes the sealed layers of a writer's drive the volume's content, durably.
    pub(crate) async fn commit_volume(
        &self,
        writer: &Record,
        id: &str,
        drive: &Drive,
    ) -> Result<()> {
        let mut alone = None;
        // Whoever takes the place of a writer that was given up for lost needs this lock.
        if self.store.member.is_some() {
            alone = Some(self.lock_volume(id).await?);
            let held = self.store.catalog.held::<IgnoredAny>(&writer.id).await?;
            held.filter(|it| it.tenure == writer.tenure).ok_or_else(|| Error::moved(&writer.id))?;
        }
        self.replace_disk(id, drive, alone.as_ref()).await
    }

    async fn replace_disk(&self, id: &str, drive: &Drive, alone: Option<&Exclusive>) -> Result<()> {
        let mut volume = self.volume(None, id).await?;
        let old = volume.manifest.layers();
        volume.manifest.disk = drive.chain.clone();
        let (new, catalog) = (volume.manifest.layers(), &self.store.catalog);
        let _pins = self.store.pin(&[&old[..], &new].concat());
        self.store.publish(new.clone()).await?;
        if let Some(alone) = alone {
            alone.check().await?;
        }
        if !catalog.change_volume(id, [&old, &new], &volume).await? {
            return Err(Error::Conflict(format!("the volume `{}` changed meanwhile", volume.name)));
        }
        Ok(catalog.sync().await?)
    }

    async fn lock_volume(&self, id: &str) -> Result<Exclusive> {
        self.store.exclusive(format!("volume {id}")).await
    }

    /// The writer's ID, and whether it runs on another node.
    async fn writer_of(&self, volume: &Volume) -> Result<Option<(String, bool)>> {
        let own = self.writers.of(volume);
        if own.is_some() || self.store.member.is_none() {
            return Ok(own.map(|id| (id, false)));
        }
        let wanted =
            Selection { writes: Some(volume.id.clone()), ..Selection::all_of(&volume.owner) };
        Ok(self.select_one(&wanted).await?.map(|it| (it.id.clone(), !it.is_paused())))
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
        let alone = tokio::time::timeout(LOCK_LIMIT, self.lock_volume(&volume.id)).await;
        let alone = alone
            .map_err(|_| Error::Conflict(format!("the volume `{name}` is being written")))??;
        unwritten().await.map(|()| alone)
    }

    async fn volume_disk(&self, id: &str) -> Result<Arc<Snapshot>> {
        let _reading = self.store.reading.read().await;
        Ok(self.store.snapshot(self.volume(None, id).await?.manifest, Arc::default()))
    }

    async fn put_volume(&self, volume: &Volume) -> Result<()> {
        let disk = self.store.snapshot(volume.manifest.clone(), Arc::default());
        self.store.publish(disk.manifest.layers()).await?;
        let Volume { id, owner, name, manifest, .. } = volume;
        self.store.catalog.put_volume([id, owner, name], &manifest.layers(), volume).await?;
        Ok(self.store.catalog.sync().await?)
    }
}
