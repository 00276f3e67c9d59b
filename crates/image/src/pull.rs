//! Gets an image from a registry: a plain one is converted while it downloads.

use std::sync::Arc;
use std::time::Duration;

use coppice_layers::{LayerDir, LayerId};
use tokio::task::spawn_blocking;

use crate::access::Access;
use crate::blob::Blob;
use crate::convert::{self, Step};
use crate::digest::Digest;
use crate::download::Download;
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::{Image, Manifest, check_length};
use crate::reference::Reference;
use crate::registry::Registry;
use crate::{Converted, Observer, overlaybd};

/// The digest that a reference has now. It also shows that `access` may read the image. Each
/// mirror, or the registry, has `patience` to answer, with its retries.
pub async fn resolve(reference: &str, access: Access, patience: Duration) -> Result<String> {
    let ask = |registry: Registry| async move {
        let digest = tokio::time::timeout(patience, registry.digest()).await;
        digest.map_err(|_| registry.misbehaved(&format!("it gave no answer in {patience:?}")))?
    };
    at_each_place(reference, &access, ask).await.map(String::from)
}

/// Makes an image's layers known to `dir`. Dropping the future ends the download and the conversion.
///
/// A stored layer is not converted again. It is downloaded and checked unless the caller is the
/// operator or [has shown it](Observer::has_shown) before: anyone's registry can name any digest.
pub async fn pull(
    reference: &str,
    access: Access,
    dir: &LayerDir,
    observer: Arc<dyn Observer>,
) -> Result<Converted> {
    at_each_place(reference, &access, |registry| pull_from(Arc::new(registry), dir, &observer))
        .await
}

/// Tries an image's mirrors in order. Whatever is wrong with one, the next may have the image.
async fn at_each_place<T, F: Future<Output = Result<T>>>(
    reference: &str,
    access: &Access,
    work: impl Fn(Registry) -> F,
) -> Result<T> {
    let mut failure = Error::invalid("there is no registry to ask");
    let mut places = access.places(Reference::parse(reference)?)?.into_iter();
    while let Some((place, access)) = places.next() {
        let outcome = match Registry::open(place, access, false).await {
            Ok(mut registry) => {
                registry.is_dispensable = (places.len() > 0).into();
                work(registry).await
            }
            Err(error) => Err(error),
        };
        match outcome {
            Err(error) if error.kind() != ErrorKind::Internal => failure = error,
            outcome => return outcome,
        }
    }
    Err(failure)
}

async fn pull_from(
    registry: Arc<Registry>,
    dir: &LayerDir,
    observer: &Arc<dyn Observer>,
) -> Result<Converted> {
    let (manifest, digest) = registry.manifest().await?;
    let digest = Some(digest.to_string());
    if manifest.is_overlaybd() {
        check_length(manifest.layers.len())?;
        let located = overlaybd::locate(&registry, &manifest, dir, observer);
        let (image, located) = tokio::try_join!(image(&registry, &manifest), located)?;
        let layers = located.iter().map(|(id, _)| *id).collect();
        let remote = located.into_iter().filter_map(|(id, remote)| Some((id, remote?))).collect();
        return Ok(Converted { layers, config: image.config, remote, digest });
    }
    let image = image(&registry, &manifest).await?;
    let blobs = manifest.layers.iter().map(|it| Blob { size: it.size, digest: Some(it.digest) });
    let steps = Step::plan(blobs, &image.diff_ids);
    steps.iter().for_each(|step| observer.claim(step.id()));

    let mut layers = Vec::new();
    for (step, layer) in steps.into_iter().map(Arc::new).zip(&manifest.layers) {
        let _turn = observer.turn(step.id()).await;
        let fetched = fetch(&registry, layer.digest, &step, dir, observer).await;
        fetched.map_err(|error| step.add_context(error))?;
        layers.push(step.id());
    }
    Ok(Converted { layers, config: image.config, remote: Vec::new(), digest })
}

async fn image(registry: &Registry, manifest: &Manifest) -> Result<Image> {
    Image::parse(&registry.config(manifest.config.digest).await?, manifest.layers.len())
}

pub(crate) async fn is_stored(dir: &LayerDir, layer: LayerId) -> Result<bool> {
    let dir = dir.clone();
    spawn_blocking(move || convert::is_stored(&dir, layer)).await?
}

async fn fetch(
    registry: &Registry,
    digest: Digest,
    step: &Arc<Step>,
    dir: &LayerDir,
    observer: &Arc<dyn Observer>,
) -> Result<()> {
    let is_stored = is_stored(dir, step.id()).await?;
    if is_stored && (registry.access.is_operator || observer.has_shown(step.id())) {
        step.report(&**observer, step.blob.size);
        return Ok(());
    }
    let (step, dir, observer) = (step.clone(), dir.clone(), observer.clone());
    let consume = move |source| match is_stored {
        true => step.verify(source, &*observer),
        false => step.convert(source, &dir, &*observer),
    };
    Download::blob(registry, digest).await?.feed(consume).await
}
