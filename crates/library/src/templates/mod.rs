//! Templates: snapshots that the catalog keeps under an ID, and perhaps a name.

mod tags;

use std::sync::Arc;

use coppice_catalog::{Filter, TemplateKey, TemplateRow, Usage};
use coppice_model::traffic::Traffic;
use coppice_model::{Error, Manifest, OPERATOR, Reference, Result, Size, Version, clock, ids};
use coppice_protocol::templates::BASE;
use coppice_recipe::Startup;
use coppice_store::{Exclusive, Snapshot, Store};
use coppice_tasks::Tasks;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cache::{self, Cache};

pub type Template = TemplateRow<Build>;
pub(crate) type Pinned = (Template, Arc<Snapshot>);

/// The operator's templates that every key may use, since the SDKs name them by default.
const SHARED: [&str; 2] = [BASE, "code-interpreter-v1"];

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
    pub(crate) layers: usize,
    /// Steps have run on it.
    pub(crate) is_built: bool,
    pub(crate) startup: Startup,
    /// What its build asked of the egress gateway, which holds whenever its start command runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) traffic: Option<Arc<Traffic>>,
    /// The most that a create may ask for.
    pub(crate) most_cpus: Option<u32>,
    pub(crate) most_memory_mib: Option<u32>,
}

/// The cache key of a build that has lost its tag. Harbor goes on creating from it by its ID.
fn replaced(template: &str, build: &str) -> String {
    cache::key(serde_json::json!(["replaced", template, build]))
}

/// Harbor takes the words "does not exist" for a build that is not ready.
fn missing(reference: &str) -> Error {
    let hint = match reference {
        "code-interpreter-v1" => {
            "; build it with `coppice build templates/code-interpreter --name code-interpreter-v1`"
        }
        _ => "",
    };
    Error::NotFound(format!(
        "template '{reference:.300}' not found: it does not exist, or is not built yet{hint}"
    ))
}

pub struct Templates {
    cache: Arc<Cache>,
    store: Arc<Store>,
    tasks: Arc<Tasks>,
}

impl Templates {
    pub(crate) fn new(cache: &Arc<Cache>) -> Arc<Self> {
        let (store, tasks) = (cache.store.clone(), cache.tasks.clone());
        Arc::new(Self { cache: cache.clone(), store, tasks })
    }

    /// A build's ID can stand for its tag.
    pub async fn get(&self, owner: &str, reference: &str) -> Result<Pinned> {
        let Reference { name, tag } =
            Reference::parse(owner, reference).ok_or_else(|| missing(reference))?;
        let tag = tag.as_deref().unwrap_or(Reference::DEFAULT_TAG);
        if let Some(found) = self.load(owner, &name, Some(tag)).await?.pop() {
            return Ok(found);
        }
        let (mut rows, _) = self.visible(owner, reference).await?;
        if let Some(index) =
            rows.iter().position(|(row, _)| row.key.tag == tag || row.record.id == tag)
        {
            return Ok(rows.swap_remove(index));
        }
        let (mut row, _) = rows.swap_remove(0);
        let snapshot = self.cache.recall(&row.key.owner, &replaced(&row.key.id, tag)).await?;
        let snapshot = snapshot.ok_or_else(|| missing(reference))?;
        (row.record.id, row.record.image) = (tag.to_owned(), None);
        row.record.manifest = snapshot.manifest.clone();
        Ok((row, snapshot))
    }

    /// Like [`Self::get`], but sooner, and its usage may be old.
    pub(crate) async fn get_to_start(&self, owner: &str, reference: &str) -> Result<Pinned> {
        if let Some(Reference { name, tag }) = Reference::parse(owner, reference) {
            let tag = tag.as_deref().unwrap_or(Reference::DEFAULT_TAG);
            let _reading = self.store.reading.read().await;
            if let Some(row) = self.store.catalog.template_to_start(owner, &name, tag).await? {
                return Ok(self.pinned(row));
            }
        }
        self.get(owner, reference).await
    }

    /// Like [`Self::get`], but a reference with no tag is content with any.
    pub async fn look_up(&self, owner: &str, reference: &str) -> Result<Template> {
        let (mut rows, tag) = self.visible(owner, reference).await?;
        if tag.is_some() || rows.iter().any(|(row, _)| row.key.tag == Reference::DEFAULT_TAG) {
            return Ok(self.get(owner, reference).await?.0);
        }
        Ok(rows.swap_remove(0).0)
    }

    /// At least one row, and the tag that the reference has.
    async fn visible(&self, owner: &str, reference: &str) -> Result<(Vec<Pinned>, Option<String>)> {
        let Reference { name, tag } =
            Reference::parse(owner, reference).ok_or_else(|| missing(reference))?;
        let mut rows = self.load(owner, &name, None).await?;
        if rows.is_empty() && owner != OPERATOR {
            rows = self.load(OPERATOR, &name, None).await?;
            rows.retain(|(row, _)| {
                row.key.name.as_deref().is_some_and(|name| SHARED.contains(&name))
            });
        }
        if rows.is_empty() { Err(missing(reference)) } else { Ok((rows, tag)) }
    }

    pub async fn list(&self, owner: &str, filter: &Filter) -> Result<Vec<Template>> {
        Ok(self.store.catalog.templates(owner, filter).await?)
    }

    /// Removes one tag of a template, or all if it names none. Its sandboxes are not affected.
    pub async fn remove(self: &Arc<Self>, owner: &str, reference: &str) -> Result<()> {
        let missing = missing(reference);
        let Some(Reference { name, tag }) = Reference::parse(owner, reference) else {
            return Err(missing);
        };
        let owner = owner.to_owned();
        let remove = |this: Arc<Self>| async move {
            let _naming = this.naming(&owner).await?;
            // Their layers are looked at for freeing when these pins go.
            let rows = this.load(&owner, &name, tag.as_deref()).await?;
            let (template, _) = rows.first().ok_or(missing)?;
            this.store.catalog.remove_template(&template.key.id, tag.as_deref()).await?;
            rows.iter().for_each(|(_, snapshot)| this.cache.hypervisor.forget_warm(snapshot));
            Ok(this.store.catalog.sync().await?)
        };
        self.tasks.detached(self, remove).await
    }

    /// Held while an owner's templates are read in order to be changed.
    async fn naming(&self, owner: &str) -> Result<Exclusive> {
        self.store.exclusive(format!("templates of {owner}")).await
    }

    pub(crate) async fn load(
        &self,
        owner: &str,
        name: &str,
        tag: Option<&str>,
    ) -> Result<Vec<Pinned>> {
        let _reading = self.store.reading.read().await;
        let rows = self.store.catalog.template::<Build>(owner, name, tag).await?;
        Ok(rows.into_iter().map(|row| self.pinned(row)).collect())
    }

    fn pinned(&self, (template, state): (Template, Vec<u8>)) -> Pinned {
        let snapshot = self.store.snapshot(template.record.manifest.clone(), state.into());
        (template, snapshot)
    }

    /// Records a snapshot durably, in place of an earlier build with its name and tag.
    pub async fn keep(
        &self,
        owner: &str,
        name: Option<Reference>,
        made: Made,
        snapshot: &Snapshot,
    ) -> Result<Template> {
        let mut steps = self.tasks.steps("keep");
        self.store.publish(snapshot.manifest.layers()).await?;
        steps.done("data")?;

        let (name, tag) = name.map_or((None, None), |name| (Some(name.name), name.tag));
        let tag = tag.unwrap_or_else(|| Reference::DEFAULT_TAG.to_owned());
        let naming = match name {
            Some(_) => Some(self.naming(owner).await?),
            None => None,
        };
        let existing = match &name {
            Some(name) => self.claim(owner, name, matches!(made, Made::FromImage { .. })).await?,
            None => Vec::new(),
        };
        let earlier = existing.iter().map(|(row, _)| row).find(|row| row.key.tag == tag);
        if let Made::FromImage { id, is_again: true, .. } = &made
            && earlier.is_none_or(|row| row.record.id != *id)
        {
            return Err(Error::Unavailable("the template changed meanwhile; try again".to_owned()));
        }
        let (source, image, build) = match made {
            Made::FromSandbox(id) => (Some(id), None, ids::uuid()),
            Made::FromImage { image, id, .. } => (None, Some(*image), id),
        };
        self.keep_replaced(&existing, &tag, &build).await?;
        let new_id = || name.as_ref().map_or_else(ids::id, |name| ids::id_of(owner, name));
        let id = existing.first().map_or_else(new_id, |(row, _)| row.key.id.clone());
        let template = Template {
            key: TemplateKey { id, tag, owner: owner.to_owned(), name },
            source,
            created_at: earlier.map_or(clock::now().as_microsecond(), |row| row.created_at),
            usage: earlier.map_or(Usage::default(), |row| row.usage),
            record: Build {
                version: Version,
                id: build,
                count: earlier.map_or(1, |row| row.record.count + 1),
                built_at: clock::now(),
                image,
                manifest: snapshot.manifest.clone(),
            },
        };
        let catalog = &self.store.catalog;
        catalog.put_template(&template, &snapshot.manifest.kept_layers(), &snapshot.state).await?;
        drop(naming);
        steps.done("record")?;
        catalog.sync().await?;
        if template.source.is_some() {
            self.store.copy_from_registries_later(snapshot.manifest.layers());
        }
        Ok(template)
    }

    /// Keeps the build that has `tag` among `rows` under its ID, before `build` takes the tag.
    async fn keep_replaced(&self, rows: &[Pinned], tag: &str, build: &str) -> Result<()> {
        let is_lost = |Template { key, record, .. }: &Template| {
            let is_built = record.image.as_ref().is_some_and(|image| image.is_built);
            is_built && key.tag == tag && record.id != build
        };
        let Some((row, snapshot)) = rows.iter().find(|(row, _)| is_lost(row)) else {
            return Ok(());
        };
        self.cache.remember(&row.key.owner, &replaced(&row.key.id, &row.record.id), snapshot).await
    }

    /// The builds that have a name, if one of this kind may take it. A snapshot must not replace
    /// a template such as `base` by accident, nor an image someone's saved work.
    pub(crate) async fn claim(&self, owner: &str, name: &str, image: bool) -> Result<Vec<Pinned>> {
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

/// Where a template came from.
pub enum Made {
    /// With its ID.
    FromSandbox(String),
    /// `id` is the build's. With `is_again` it only takes the place of that very build.
    FromImage { image: Box<Image>, id: String, is_again: bool },
}
