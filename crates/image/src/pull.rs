//! Gets an image from a registry: a plain one is converted while it downloads.

use std::io::{self, Read};
use std::sync::Arc;

use bytes::Bytes;
use coppice_layers::{LayerDir, LayerId};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::access::Access;
use crate::blob::Blob;
use crate::convert::{self, Step};
use crate::digest::Digest;
use crate::error::{ErrorKind, Result};
use crate::manifest::{Image, Manifest};
use crate::reference::Reference;
use crate::registry::Registry;
use crate::{Converted, Observer, overlaybd};

/// How many chunks the download may run ahead of the conversion.
const READ_AHEAD: usize = 64;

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
    let (first, others) = access.places(Reference::parse(reference)?)?;
    let mut pulled = pull_from(first, &access, dir, &observer).await;
    for place in others {
        let kind = pulled.as_ref().err().map(crate::Error::kind);
        if matches!(kind, Some(ErrorKind::NotFound | ErrorKind::Unreachable)) {
            pulled = pull_from(place, &access, dir, &observer).await;
        }
    }
    pulled
}

async fn pull_from(
    reference: Reference,
    access: &Access,
    dir: &LayerDir,
    observer: &Arc<dyn Observer>,
) -> Result<Converted> {
    let registry = Arc::new(Registry::open(reference, access.clone(), false).await?);
    let (manifest, digest) = registry.manifest(None).await?;
    if manifest.is_overlaybd() {
        return in_place(&registry, &manifest, dir, observer).await;
    }
    let image = image(&registry, &manifest).await?;
    let blobs = manifest.layers.iter().map(|it| Blob { size: it.size, digest: Some(it.digest) });
    let steps = Step::plan(blobs, &image.diff_ids);
    steps.iter().for_each(|step| observer.claim(step.id()));
    // Anyone who may push can attach a referrer, so a digest that pins the content rules it out.
    if let Some(top) = steps.last().filter(|_| registry.reference.digest.is_none())
        && !is_stored(dir, top.id()).await?
        && let Some(converted) = overlaybd::referrer(&registry, digest).await
        && let Ok(image) = in_place(&registry, &converted, dir, observer).await
    {
        return Ok(image);
    }

    let mut layers = Vec::new();
    for (step, layer) in steps.into_iter().map(Arc::new).zip(&manifest.layers) {
        let _turn = observer.turn(step.id()).await;
        let fetched = fetch(&registry, layer.digest, &step, dir, observer).await;
        fetched.map_err(|error| step.blame(error))?;
        layers.push(step.id());
    }
    Ok(Converted { layers, config: image.config, remote: Vec::new() })
}

async fn image(registry: &Registry, manifest: &Manifest) -> Result<Image> {
    Image::parse(&registry.config(manifest.config.digest).await?, manifest.layers.len())
}

async fn in_place(
    registry: &Arc<Registry>,
    manifest: &Manifest,
    dir: &LayerDir,
    observer: &Arc<dyn Observer>,
) -> Result<Converted> {
    manifest.check_length()?;
    let located = overlaybd::locate(registry, manifest, dir, observer);
    let (image, located) = tokio::try_join!(image(registry, manifest), located)?;
    let layers = located.iter().map(|(id, _)| *id).collect();
    let remote = located.into_iter().filter_map(|(id, remote)| Some((id, remote?))).collect();
    Ok(Converted { layers, config: image.config, remote })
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
    download(registry, digest, consume).await
}

/// Has `consume` read a blob, on a thread that may block.
pub(crate) async fn download(
    registry: &Registry,
    digest: Digest,
    consume: impl FnOnce(Box<dyn Read + Send>) -> Result<()> + Send + 'static,
) -> Result<()> {
    let mut response = registry.blob(digest).await?;
    let (sender, mut receiver) = mpsc::channel::<io::Result<Bytes>>(READ_AHEAD);
    let chunks = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
    let source = Box::new(SyncIoBridge::new(StreamReader::new(chunks)));
    let mut consumer = spawn_blocking(move || consume(source));
    let download = async move {
        while let Some(chunk) = response.chunk().await.transpose() {
            let failed = chunk.is_err();
            let chunk = chunk.map_err(|error| registry.failed(error).into());
            if sender.send(chunk).await.is_err() || failed {
                break;
            }
        }
    };
    tokio::select! {
        outcome = &mut consumer => outcome?,
        () = download => consumer.await?,
    }
}
