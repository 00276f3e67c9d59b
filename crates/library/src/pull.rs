//! Makes a template from an image.

use std::sync::Arc;

use coppice_image::{Converted, Credentials};
use coppice_model::{Error, Reference, Result, Size, ids};
use coppice_recipe::Startup;
use futures_util::future::BoxFuture;

use crate::images::{self, Fallback, Progress, Resolved, Source};
use crate::library::Library;
use crate::templates::{Image, Made, Template};

impl Library {
    /// Checks a request for a template, and returns the work, which goes on if it is dropped.
    pub async fn pull(
        self: &Arc<Self>,
        owner: &str,
        name: &str,
        size: Size,
        label: String,
        source: Source,
        progress: Progress,
    ) -> Result<BoxFuture<'static, Result<Template>>> {
        size.check()?;
        let name = Reference::for_new(owner, name)?;
        self.booter.capacity.ensure_disk_room()?;
        self.templates.claim(owner, &name.name, true).await?;
        let (this, owner) = (self.clone(), owner.to_owned());
        let work = async move {
            let report = Some(progress.clone());
            let (image, _pins) = match source {
                Source::RegistryIfChanged(login) => {
                    return this.pull_if_changed(&owner, name, size, label, login, progress).await;
                }
                // If the catalog knows this name, creates go by that entry, so it must follow. No
                // new entry is made, since it would keep the layers after the template is removed.
                Source::Registry(login) if this.images.known(&owner, &label).await?.is_some() => {
                    let found = this.images.resolve(&owner, &label, login, Fallback::Never, report);
                    let Resolved { image, pins, .. } = found.await?;
                    (image, pins)
                }
                source => {
                    let (image, _conversion) =
                        this.images.convert(&owner, &label, source, report).await?;
                    let pins = this.store.pin(&image.layers);
                    (image, pins)
                }
            };
            this.make_template(&owner, name, label, size, image, progress).await
        };
        let pull = |this: Arc<Self>| async move { this.tasks.until_closing(Box::pin(work)).await };
        Ok(self.tasks.detached(self, pull))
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
        let found = self.images.recent(owner, &label, credentials, Some(progress.clone())).await;
        // Those who wait here find that the first has made the template.
        let _alone = self.store.exclusive(format!("refresh {owner} {}", name.name)).await?;
        let tag = name.tag.as_deref().unwrap_or(Reference::DEFAULT_TAG);
        let existing =
            self.templates.load(owner, &name.name, Some(tag)).await?.pop().map(|(row, _)| row);
        let (found, earlier) = match (found, existing) {
            (Ok(found), Some(row)) if row.record.manifest.image_digest == found.image.digest => {
                return Ok(row);
            }
            // The template is all that the node has seen of this image, so it is not known to be old.
            (Err(Error::Upstream(error)), Some(row))
                if self.images.known(owner, &label).await?.is_none() =>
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
        let directives = images::inherited(converted.config.clone()).directives;
        let disk = self.images.disk_of(converted, size).await?;
        let image = Image {
            label,
            size,
            layers: disk.manifest.disk.layers.len(),
            is_built: false,
            traffic: None,
            startup: Startup { directives, ..Startup::default() },
            most_cpus: None,
            most_memory_mib: None,
        };
        progress("boot", 0, 0);
        let booted =
            self.booter.boot(&disk, (&image.startup, &Default::default()), &|_| {}).await?;
        let made = Made::FromImage { image: image.into(), id: ids::uuid(), is_again: false };
        self.templates.keep(owner, Some(name), made, &booted).await
    }
}
