//! Templates: snapshots that the catalog keeps under an ID, and perhaps a name.

mod build;
mod reference;
mod size;

pub use build::{Progress, Source};
pub use reference::Reference;
pub use size::Size;

use std::sync::Arc;

use coppice_catalog::{Filter, TemplateKey, TemplateRow, Usage};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::ids;
use crate::manifest::{Manifest, Version};
use crate::node::Node;
use crate::record::{self, Record};
use crate::store::Snapshot;

pub type Template = TemplateRow<Build>;

/// What the catalog keeps of one tag of a template.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    version: Version,
    pub id: String,
    /// How many builds have had this tag.
    pub count: u64,
    pub built_at: Timestamp,
    /// Absent for a snapshot of a sandbox.
    pub image: Option<Image>,
    pub manifest: Manifest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub label: String,
    pub size: Size,
    /// How many of the disk's layers were there before it was booted.
    layers: usize,
}

impl Node {
    pub async fn template(
        &self,
        owner: &str,
        reference: &str,
    ) -> Result<(Template, Arc<Snapshot>)> {
        let missing = || Error::NotFound(format!("template '{reference}' not found"));
        let Reference { name, tag } = Reference::parse(owner, reference).ok_or_else(missing)?;
        let tag = tag.as_deref().unwrap_or(Reference::DEFAULT_TAG);
        self.load(owner, &name, Some(tag)).await?.pop().ok_or_else(missing)
    }

    pub async fn templates(&self, owner: &str, filter: &Filter) -> Result<Vec<Template>> {
        Ok(self.store.catalog.templates(owner, filter).await?)
    }

    /// Removes one tag of a template, or all if it names none. Its sandboxes are not affected.
    pub async fn remove_template(self: &Arc<Self>, owner: &str, reference: &str) -> Result<()> {
        let missing = Error::NotFound(format!("template '{reference}' not found"));
        let Some(Reference { name, tag }) = Reference::parse(owner, reference) else {
            return Err(missing);
        };
        let owner = owner.to_owned();
        self.detached(|node| async move {
            let _naming = node.naming.lock().await;
            // Their layers are looked at for freeing when these pins go.
            let rows = node.load(&owner, &name, tag.as_deref()).await?;
            let (template, _) = rows.first().ok_or(missing)?;
            node.store.catalog.remove_template(&template.key.id, tag.as_deref()).await?;
            Ok(node.store.catalog.sync().await?)
        })
        .await
    }

    pub(crate) async fn keep_snapshot(
        &self,
        source: &Record,
        name: Option<Reference>,
        snapshot: &Snapshot,
    ) -> Result<Template> {
        self.keep(&source.owner, name, Origin::Sandbox(source.id.clone()), snapshot, None).await
    }

    async fn load(
        &self,
        owner: &str,
        name: &str,
        tag: Option<&str>,
    ) -> Result<Vec<(Template, Arc<Snapshot>)>> {
        let _reading = self.store.reading.read().await;
        let rows = self.store.catalog.template::<Build>(owner, name, tag).await?;
        let pinned = |(template, state): (Template, Vec<u8>)| {
            let snapshot = self.store.snapshot(template.record.manifest.clone(), state.into());
            (template, snapshot)
        };
        Ok(rows.into_iter().map(pinned).collect())
    }

    /// Records a snapshot durably, in place of an earlier build with its name and tag. With
    /// `replacing`, only in place of that very build.
    async fn keep(
        &self,
        owner: &str,
        name: Option<Reference>,
        origin: Origin,
        snapshot: &Snapshot,
        replacing: Option<&str>,
    ) -> Result<Template> {
        let mut steps = self.steps("keep");
        self.store.sync(snapshot).await?;
        steps.done("data")?;

        let (name, tag) = name.map_or((None, None), |name| (Some(name.name), name.tag));
        let tag = tag.unwrap_or_else(|| Reference::DEFAULT_TAG.to_owned());
        let naming = self.naming.lock().await;
        let existing = match &name {
            Some(name) => self.claim(owner, name, matches!(origin, Origin::Image(_))).await?,
            None => Vec::new(),
        };
        let earlier = existing.iter().map(|(row, _)| row).find(|row| row.key.tag == tag);
        if replacing.is_some_and(|build| earlier.is_none_or(|row| row.record.id != build)) {
            return Err(Error::Unavailable("the template changed meanwhile; try again".to_owned()));
        }
        let (source, image) = match origin {
            Origin::Sandbox(id) => (Some(id), None),
            Origin::Image(image) => (None, Some(image)),
        };
        let id = existing.first().map_or_else(ids::id, |(row, _)| row.key.id.clone());
        let template = Template {
            key: TemplateKey { id, tag, owner: owner.to_owned(), name },
            source,
            created_at: earlier.map_or(record::now().as_microsecond(), |row| row.created_at),
            usage: earlier.map_or(Usage::default(), |row| row.usage),
            record: Build {
                version: Version,
                id: ids::uuid(),
                count: earlier.map_or(1, |row| row.record.count + 1),
                built_at: record::now(),
                image,
                manifest: snapshot.manifest.clone(),
            },
        };
        let catalog = &self.store.catalog;
        catalog.put_template(&template, &snapshot.manifest.layers(), &snapshot.state).await?;
        drop(naming);
        steps.done("record")?;
        catalog.sync().await?;
        Ok(template)
    }

    /// The builds that have a name, if one of this kind may take it. A snapshot must not replace
    /// a template such as `base` by accident, nor an image someone's saved work.
    async fn claim(
        &self,
        owner: &str,
        name: &str,
        image: bool,
    ) -> Result<Vec<(Template, Arc<Snapshot>)>> {
        let rows = self.load(owner, name, None).await?;
        match rows.first().map(|(row, _)| row) {
            Some(row) if row.key.name.as_deref() != Some(name) => {
                Err(Error::Conflict(format!("`{name}` is the ID of another template")))
            }
            Some(row) if row.record.image.is_some() != image => {
                let kind = if image { "a snapshot" } else { "a template made from an image" };
                Err(Error::Conflict(format!("`{name}` is {kind}: remove it, or use another name")))
            }
            _ => Ok(rows),
        }
    }
}

enum Origin {
    Sandbox(String),
    Image(Image),
}
