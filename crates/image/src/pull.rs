//! Converting an image while it downloads.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use coppice_layers::LayerDir;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::access::Access;
use crate::blob::Blob;
use crate::convert::Step;
use crate::credentials::docker_credentials;
use crate::digest::Digest;
use crate::error::Result;
use crate::manifest::Image;
use crate::reference::Reference;
use crate::registry::Registry;
use crate::{Converted, Observer};

/// How many chunks the download may run ahead of the conversion.
const READ_AHEAD: usize = 64;

/// Converts an image from a registry. Dropping the future ends the download and the conversion.
///
/// A stored layer is not converted again. It is downloaded and checked unless the caller is the
/// operator or [has shown it](Observer::has_shown) before: anyone's registry can name any digest.
pub async fn pull(
    reference: &str,
    mut access: Access,
    dir: &LayerDir,
    observer: Arc<dyn Observer>,
) -> Result<Converted> {
    let reference = Reference::parse(reference)?.mirrored(access.mirror.as_deref())?;
    let is_operator = access.is_operator;
    // This reads files: the credentials, and the system's CA certificates.
    let open = move || {
        if is_operator && access.credentials.is_none() {
            access.credentials =
                docker_credentials(&format!("{}/{reference}", reference.registry))?;
        }
        Registry::new(reference, access)
    };
    let mut registry = spawn_blocking(open).await??;
    let manifest = registry.manifest().await?;
    let config = registry.config(manifest.config.digest).await?;
    let image = Image::parse(&config, manifest.layers.len())?;

    let blobs = manifest.layers.iter().map(|it| Blob { size: it.size, digest: Some(it.digest) });
    let mut layers = Vec::new();
    for (step, layer) in Step::plan(blobs, &image.diff_ids).into_iter().zip(&manifest.layers) {
        let step = Arc::new(step);
        observer.claim(step.id());
        let is_known = is_operator || observer.has_shown(step.id());
        let fetched = fetch(&mut registry, layer.digest, &step, is_known, dir, &observer).await;
        fetched.map_err(|error| step.blame(error))?;
        layers.push(step.id());
    }
    Ok(Converted { layers, config: image.config })
}

async fn fetch(
    registry: &mut Registry,
    digest: Digest,
    step: &Arc<Step>,
    is_known: bool,
    dir: &LayerDir,
    observer: &Arc<dyn Observer>,
) -> Result<()> {
    let (owned_step, owned_dir) = (step.clone(), dir.clone());
    let is_cached = spawn_blocking(move || owned_step.is_cached(&owned_dir)).await??;
    if is_cached && is_known {
        step.report(&**observer, step.blob.size);
        return Ok(());
    }

    let mut response = registry.blob(digest).await?;
    let (sender, mut receiver) = mpsc::channel::<io::Result<Bytes>>(READ_AHEAD);
    let chunks = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
    let source = SyncIoBridge::new(StreamReader::new(chunks));
    let (step, dir, observer) = (step.clone(), dir.clone(), observer.clone());
    let mut conversion = spawn_blocking(move || match is_cached {
        true => step.verify(source, &*observer),
        false => step.convert(source, &dir, &*observer),
    });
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
        outcome = &mut conversion => outcome?,
        () = download => conversion.await?,
    }
}
