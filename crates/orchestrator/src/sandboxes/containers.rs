//! The operations that only containers have. `sandbox/container.rs` has their task's part.

use std::sync::Arc;

use coppice_machine::{Flush, Keep};
use coppice_model::{Error, Page, Record, Result, Selection};
use coppice_protocol::images::{Commit, Image};
use coppice_protocol::records::Event;
use coppice_store::Exclusive;
use tokio::sync::watch;

use super::Sandboxes;
use crate::history::Watch;
use crate::request::Command;

impl Sandboxes {
    /// Records a new container. It has no VM, so it needs no admission until it starts.
    pub(super) async fn add_stopped(&self, mut record: Record) -> Result<Arc<Record>> {
        let services = &self.services;
        services.capacity.ensure_disk_room()?;
        let (_pass, _settling) = (services.capacity.pass()?, self.settling(&record.id).await);
        let _named = match record.name() {
            Some(name) => Some(self.claim_name(&record.owner, name).await?),
            None => None,
        };
        record.node = services.ownership.node_name().map(str::to_owned);
        services.save(&record, &[]).await?;
        record.tenure = 1;
        services.history.mark(&record, Event::Created);
        services.table.add_parked(record.clone(), Watch::new(&record.id, &services.history));
        Ok(record.into())
    }

    /// Hold the result until a record has the name.
    async fn claim_name(&self, owner: &str, name: &str) -> Result<Exclusive> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || name.len() > 255
            || !name.chars().all(is_allowed)
        {
            return Err(Error::Invalid(format!(
                "Invalid container name ({name:.300}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed, up to 255"
            )));
        }
        let alone = self.services.store.exclusive(format!("name {owner} {name}")).await?;
        match self.with_name(owner, name).await? {
            // Docker's clients match these words.
            Some(other) => Err(Error::Conflict(format!(
                "Conflict. The container name \"/{name}\" is already in use by container \"{}\". You \
                 have to remove (or rename) that container to be able to reuse that name.",
                other.id
            ))),
            None => Ok(alone),
        }
    }

    async fn with_name(&self, owner: &str, name: &str) -> Result<Option<Arc<Record>>> {
        let wanted = Selection { name: Some(name.into()), ..Selection::all_of(owner) };
        Ok(self.select(&wanted, Page::NEWEST).await?.pop())
    }

    /// By its name, or else by the start of its ID. It may be another node's.
    pub async fn container(&self, owner: &str, reference: &str) -> Result<Arc<Record>> {
        if let Some(named) = self.with_name(owner, reference).await? {
            return Ok(named);
        }
        let mut found = Vec::new();
        // A name such as `db` is also the start of some IDs, and must not stand for those.
        if reference.len() >= 6 && reference.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            let all = Selection { only_containers: true, ..Selection::all_of(owner) };
            found = self.select(&all, Page::ALL).await?;
            found.retain(|record| record.id.starts_with(reference));
        }
        let found = found.pop().filter(|_| found.is_empty());
        found.ok_or_else(|| Error::NotFound(format!("No such container: {reference:.300}")))
    }

    fn own_container(&self, owner: &str, id: &str) -> Result<Arc<Record>> {
        let record = Some(self.info(owner, id)?).filter(|record| record.container.is_some());
        record.ok_or_else(|| Error::NotFound(format!("sandbox {id} is no container")))
    }

    pub async fn rename(self: &Arc<Self>, owner: &str, id: &str, name: String) -> Result<()> {
        let record = self.own_container(owner, id)?;
        let rename = |this: Arc<Self>| async move {
            let _named = this.claim_name(&record.owner, &name).await?;
            this.run(&record, Command::Rename(name)).await
        };
        self.services.tasks.detached(self, rename).await
    }

    /// Makes one of the owner's named images of a container's disk.
    pub async fn commit(self: &Arc<Self>, owner: &str, id: &str, commit: Commit) -> Result<Image> {
        let record = self.own_container(owner, id)?;
        self.services.capacity.ensure_disk_room()?;
        let keep = |this: Arc<Self>| async move {
            let (_, disk) = this.capture(&record, (Keep::Disk, Flush::Must), false).await?;
            let (names, images) = (Vec::from_iter(commit.name), &this.library.images);
            let id = record.container.as_ref().map_or("", |it| &it.config.image_id);
            let origin = images.list(&record.owner, Some(id)).await.unwrap_or_default().pop();
            let free_mib = origin.map_or(this.library.config.size.disk_mib, |image| {
                disk.manifest.disk_bytes.saturating_sub(image.bytes) >> 20
            });
            images.keep(&record.owner, &names, commit.config, None, (&disk, free_mib)).await
        };
        self.services.tasks.detached(self, keep).await
    }

    /// A sandbox's record, and each change to it. It closes when the sandbox ends or leaves the node.
    pub fn follow(&self, owner: &str, id: &str) -> Result<watch::Receiver<Arc<Record>>> {
        self.services.table.owned(owner, id)?.watch.subscribe(|| self.info(owner, id))
    }
}
