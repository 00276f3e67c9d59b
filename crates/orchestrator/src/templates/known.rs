//! Images that an owner has had converted: ahead of time, for use while their registry is down,
//! and to publish.

use std::sync::Arc;

use coppice_image::{Config, Converted, Credentials};
use coppice_layers::LayerId;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Source;
use super::images::{Conversion, Progress};
use crate::cache;
use crate::error::{Error, Result};
use crate::manifest::{Defaults, Version};
use crate::node::Node;
use crate::store::Pins;

/// An entry of the catalog's cache.
#[derive(Serialize, Deserialize)]
struct Known {
    version: Version,
    layers: Vec<LayerId>,
    config: Config,
}

/// What to publish.
pub enum Pushed {
    Template(String),
    Image(String, Option<Credentials>),
}

fn key(label: &str) -> String {
    cache::key(json!(["converted", label]))
}

impl Node {
    async fn known(&self, owner: &str, label: &str) -> Result<Option<(Known, Pins)>> {
        let _reading = self.store.reading.read().await;
        let found = self.store.catalog.cached::<Known>(owner, &key(label)).await?;
        let Some((known, _)) = found else { return Ok(None) };
        let pins = self.store.pin(&known.layers);
        Ok(Some((known, pins)))
    }

    /// Asks the registry. While that is down, the image is what it was the last time.
    pub(crate) async fn resolve(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        credentials: Option<Credentials>,
        progress: Option<Progress>,
    ) -> Result<(Converted, Arc<Conversion>)> {
        let known = self.known(owner, label).await?;
        known.iter().for_each(|(known, _)| self.shown.add(owner, &known.layers));
        match (self.convert(owner, label, Source::Registry(credentials), progress).await, known) {
            (Err(Error::Upstream(error)), Some((Known { layers, config, .. }, pins))) => {
                tracing::warn!(image = label, error, "using an image as it was last seen");
                let image = Converted { layers, config, remote: Vec::new() };
                Ok((image, Conversion::new(self, owner, vec![pins], None)))
            }
            (converted, _earlier) => {
                let (image, pins) = converted?;
                let (layers, config) = (image.layers.clone(), image.config.clone());
                self.store.publish(layers.clone()).await?;
                let record = Known { version: Version, layers, config };
                self.store
                    .catalog
                    .put_cached((owner, &key(label)), &image.layers, &record, &[])
                    .await?;
                Ok((image, pins))
            }
        }
    }

    /// Returns when the image is safe in the repository, with the number of its layers and whether
    /// it was known. It goes on if the caller goes away.
    pub async fn convert_ahead(
        self: &Arc<Self>,
        owner: String,
        label: String,
        credentials: Option<Credentials>,
        refresh: bool,
    ) -> Result<(usize, bool)> {
        self.store.access(&owner, None).permits(&label)?;
        let work = async move |node: &Arc<Self>| {
            let known = node.known(&owner, &label).await?;
            if let Some((Known { layers, .. }, _pins)) = known.filter(|_| !refresh) {
                return node.store.send_all(&layers).await.map(|()| (layers.len(), true));
            }
            let _turn = node.turn_to_make(&owner).await;
            let (image, _pins) = node.resolve(&owner, &label, credentials, None).await?;
            node.store.catalog.sync().await?;
            node.store.send_all(&image.layers).await.map(|()| (image.layers.len(), false))
        };
        self.detached(|node| async move { node.until_closing(work(&node)).await }).await
    }

    /// Publishes a disk as an overlaybd image, and returns that image's reference by digest.
    pub async fn push(
        self: &Arc<Self>,
        owner: &str,
        what: Pushed,
        target: &str,
        credentials: Option<Credentials>,
    ) -> Result<String> {
        let access = self.store.access(owner, credentials);
        access.permits(target)?;
        let _turn = self.locks.turn(format!("pushing for {owner}"), self.cores).await;
        let (disk, config) = match what {
            Pushed::Image(label, credentials) => {
                let (image, _pins) = self.resolve(owner, &label, credentials, None).await?;
                // Other runtimes cannot grow it, so it gets its free space here.
                (
                    self.grow(image.layers, self.config.size, Defaults::default()).await?,
                    image.config,
                )
            }
            Pushed::Template(reference) => {
                let (template, _pins) = self.template(owner, &reference).await?;
                let disk = self.unbooted(&template, None).await?;
                let Defaults { env, user, workdir } = disk.manifest.defaults.clone();
                (disk, Config { env, user, workdir, ..Config::default() })
            }
        };
        let (stack, scratch) =
            ((&self.store.dir, &*disk.manifest.disk.layers), self.data_dir.scratch());
        let push =
            async { Ok(coppice_image::push(target, access, stack, config, &scratch).await?) };
        self.until_closing(push).await
    }
}
