//! Which image a tag names. The catalog keeps what each owner last got under each name, so that an
//! unchanged image costs one HEAD, every node sees a refresh, and an outage can be bridged.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_image::{Config, Converted, Credentials};
use coppice_layers::LayerId;
use coppice_model::{Error, Result, Version};
use coppice_protocol::templates::architecture;
use coppice_store::Pins;
use coppice_tasks::blocking;
use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use super::{Images, Progress, Source};
use crate::cache;

/// How long creates go by a registry's answer.
const TAG_TTL: Duration = Duration::from_secs(45);
/// How long a registry has to name a digest, if there is an image to fall back on and if not.
const PATIENCE_WITH_FALLBACK: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(300);

/// An entry of the catalog's cache.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Known {
    version: Version,
    layers: Vec<LayerId>,
    config: Config,
    /// Absent in what the first release stored.
    #[serde(default)]
    digest: Option<String>,
    /// The registry has since named another digest, or none. So this is no fallback, and is kept
    /// only because the next image probably shares its layers.
    #[serde(default)]
    is_outdated: bool,
}

impl Known {
    fn new(layers: Vec<LayerId>, config: Config, digest: Option<String>) -> Self {
        Self { version: Version, layers, config, digest, is_outdated: false }
    }

    fn resolved(self, pins: Pins, unverified: Option<String>) -> Resolved {
        let Self { layers, config, digest, .. } = self;
        let image = Converted { layers, config, remote: Vec::new(), digest };
        Resolved { image, pins, unverified }
    }
}

pub(crate) struct Resolved {
    pub(crate) image: Converted,
    pub(crate) pins: Pins,
    /// How the registry failed, if the image is only what it was the last time.
    pub(crate) unverified: Option<String>,
}

/// What to use when the registry does not say which image a tag names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fallback {
    Never,
    LastSeen,
}

/// What is checked of an image that has not changed. It is fetched again if that is wanting.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Verify {
    /// Its stored layers are read whole.
    Layers,
    /// All of its configuration must be known.
    Config,
    Nothing,
}

/// It ends with the image's digest.
type Lookup = Shared<BoxFuture<'static, std::result::Result<Option<String>, Arc<Error>>>>;

/// The lookups that this node began within [`TAG_TTL`], by owner, image and credentials.
pub(super) type Lookups = Mutex<HashMap<String, (Instant, Lookup)>>;

fn key(label: &str) -> Result<String> {
    Ok(cache::key(json!(["converted", coppice_image::full_name(label)?, architecture()])))
}

impl Images {
    pub(crate) async fn known(&self, owner: &str, label: &str) -> Result<Option<(Known, Pins)>> {
        let _reading = self.store.reading.read().await;
        // The first release stored an image under its name as it was spelled.
        for key in [key(label)?, cache::key(json!(["converted", label]))] {
            if let Some((known, _)) = self.store.catalog.cached::<Known>(owner, &key).await? {
                let pins = self.store.pin(&known.layers);
                return Ok(Some((known, pins)));
            }
        }
        Ok(None)
    }

    async fn put_known(&self, owner: &str, label: &str, known: &Known) -> Result<()> {
        let key = key(label)?;
        Ok(self.store.catalog.put_cached((owner, &key), &known.layers, known, &[]).await?)
    }

    /// The image as its registry had it less than [`TAG_TTL`] ago. Callers share one lookup, which
    /// goes on if they all give up.
    pub(crate) async fn recent(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        credentials: Option<Credentials>,
        progress: Option<Progress>,
    ) -> Result<Resolved> {
        let entry = cache::key(json!([owner, key(label)?, credentials]));
        let start = || {
            let (entry, progress) = (entry.clone(), progress.clone());
            let (owner, label, login) = (owner.to_owned(), label.to_owned(), credentials.clone());
            let task = self.tasks.detached(self, |this| async move {
                let how = (Fallback::LastSeen, Verify::Nothing);
                let ask = this.ask_registry(&owner, &label, login, how, progress);
                let found = this.tasks.until_closing(Box::pin(ask)).await;
                if found.is_err() {
                    this.lookups.lock().remove(&entry);
                }
                found.map(|found| found.image.digest)
            });
            task.map_err(Arc::new).boxed().shared()
        };
        let mut superseded: Option<Lookup> = None;
        for _ in 0..4 {
            let lookup = {
                let mut lookups = self.lookups.lock();
                let serves = |(began, lookup): &&(Instant, Lookup)| {
                    began.elapsed() < TAG_TTL && superseded.iter().all(|it| !it.ptr_eq(lookup))
                };
                match lookups.get(&entry).filter(serves) {
                    Some((_, lookup)) => lookup.clone(),
                    None => {
                        let lookup = start();
                        lookups.retain(|_, (began, _)| began.elapsed() < TAG_TTL);
                        lookups.insert(entry.clone(), (Instant::now(), lookup.clone()));
                        lookup
                    }
                }
            };
            let digest = lookup.clone().await.map_err(|error| error.duplicate())?;
            match self.known(owner, label).await? {
                Some((known, pins)) if known.digest == digest && !known.is_outdated => {
                    return Ok(known.resolved(pins, None));
                }
                // A pull, a build or another node has asked the registry since, or it has expired.
                _ => superseded = Some(lookup),
            }
        }
        Err(Error::Unavailable(format!("the image {label} keeps changing; try again")))
    }

    /// The image as its registry has it now.
    pub(crate) async fn resolve(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        credentials: Option<Credentials>,
        fallback: Fallback,
        progress: Option<Progress>,
    ) -> Result<Resolved> {
        let how = (fallback, Verify::Layers);
        Box::pin(self.ask_registry(owner, label, credentials, how, progress)).await
    }

    /// The same, without reading layers that may be only in the repository.
    pub(super) async fn resolve_to_keep(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        credentials: Option<Credentials>,
        progress: Progress,
    ) -> Result<Resolved> {
        let how = (Fallback::Never, Verify::Config);
        Box::pin(self.ask_registry(owner, label, credentials, how, Some(progress))).await
    }

    async fn ask_registry(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        credentials: Option<Credentials>,
        (fallback, verify): (Fallback, Verify),
        progress: Option<Progress>,
    ) -> Result<Resolved> {
        // Held until the answer is stored, or a slow conversion could replace a later answer.
        let _alone = self.store.exclusive(format!("resolve {owner} {}", key(label)?)).await?;
        let known = self.known(owner, label).await?;
        let may_fall_back = fallback == Fallback::LastSeen
            && known.as_ref().is_some_and(|(known, _)| !known.is_outdated);
        let patience = if may_fall_back { PATIENCE_WITH_FALLBACK } else { PATIENCE };
        let access = self.store.access(owner, credentials.clone());
        let answer = coppice_image::resolve(label, access, patience).await.map_err(Error::from);
        let (digest, earlier) = match (answer, known) {
            (Err(Error::Upstream(error)), Some((known, pins))) if may_fall_back => {
                tracing::warn!(image = label, error, "using an image as it was last seen");
                return Ok(known.resolved(pins, Some(error)));
            }
            (Err(gone @ Error::NotFound(_)), Some((known, _pins))) => {
                self.put_known(owner, label, &Known { is_outdated: true, ..known }).await?;
                return Err(gone);
            }
            (Ok(digest), Some((mut known, pins)))
                if known.digest.as_ref() == Some(&digest)
                    && match verify {
                        Verify::Layers => self.is_intact(&known.layers).await,
                        Verify::Config => known.config.id.is_some(),
                        Verify::Nothing => true,
                    } =>
            {
                if std::mem::take(&mut known.is_outdated) {
                    self.put_known(owner, label, &known).await?;
                }
                return Ok(known.resolved(pins, None));
            }
            (answer, earlier) => (answer?, earlier),
        };

        // This is stored first, so that it holds even if the new image cannot be had.
        let (earlier, _pins) = earlier.unzip();
        let earlier = earlier.unwrap_or_else(|| Known::new(Vec::new(), Config::default(), None));
        self.note_supplied(owner, &earlier.layers);
        self.put_known(owner, label, &Known { is_outdated: true, ..earlier }).await?;

        let _turn = self.cache.turn_to_make(owner).await;
        let pinned = format!("{}@{digest}", label.split_once('@').map_or(label, |(name, _)| name));
        let source = Source::Registry(credentials);
        let (image, _conversion) = self.convert(owner, &pinned, source, progress).await?;
        self.store.publish(image.layers.clone()).await?;
        let known = Known::new(image.layers, image.config, image.digest);
        self.put_known(owner, label, &known).await?;
        let pins = self.store.pin(&known.layers);
        Ok(known.resolved(pins, None))
    }

    async fn is_intact(&self, layers: &[LayerId]) -> bool {
        let (dir, layers) = (self.store.dir.clone(), layers.to_vec());
        blocking(move || layers.iter().try_for_each(|&layer| dir.verify(layer))).await.is_ok()
    }

    /// Returns when the image is safe in the repository, with the number of its layers and whether
    /// there was nothing to convert. It goes on if the caller goes away.
    pub async fn convert_ahead(
        self: &Arc<Self>,
        owner: String,
        label: String,
        credentials: Option<Credentials>,
        refresh: bool,
    ) -> Result<(usize, bool)> {
        self.store.access(&owner, None).permits(&label)?;
        let work = async move |this: &Arc<Self>| {
            let known = this.known(&owner, &label).await?;
            if let Some((known, _pins)) = known.filter(|(it, _)| !refresh && !it.is_outdated) {
                let layers = known.layers;
                return this.store.send_all(&layers).await.map(|()| (layers.len(), true));
            }
            let found = this.resolve(&owner, &label, credentials, Fallback::Never, None).await?;
            this.store.catalog.sync().await?;
            let layers = &found.image.layers;
            this.store.send_all(layers).await.map(|()| (layers.len(), false))
        };
        self.tasks
            .detached(self, |this| async move { this.tasks.until_closing(work(&this)).await })
            .await
    }
}
