//! Images whose layers are disk layers already. They stay in their registry, and are read by range.

use std::fs::File;
use std::sync::Arc;

use coppice_layers::{FileSource, Layer, LayerDir, LayerId, has_block_checksums};
use futures_util::future::try_join_all;
use tokio::task::spawn_blocking;

use crate::Observer;
use crate::access::Access;
use crate::blob::MAX_UNPACKED;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::manifest::{Descriptor, Manifest};
use crate::pull::is_stored;
use crate::registry::Registry;
use crate::remote::{Remote, RemoteBlob};

/// A tar wrapper and a ZFile's header.
const HEAD: u64 = 2048;

/// Each layer's ID, and where it is unless it had to be downloaded.
pub async fn locate(
    registry: &Arc<Registry>,
    manifest: &Manifest,
    dir: &LayerDir,
    observer: &Arc<dyn Observer>,
) -> Result<Vec<(LayerId, Option<Remote>)>> {
    let layers = manifest.disk_layers()?;
    // This also shows that the caller may read each of them.
    let mut probes = probe(registry, &layers).await?;
    // A request's password may expire within the hour, and nobody would renew it. So layers stay
    // in the registry only if the node can read them without it.
    if registry.access.credentials.is_some() {
        let access = Access { credentials: None, ..registry.access.clone() };
        let alone = Arc::new(Registry::open(registry.reference.clone(), access, false).await?);
        probes = probe(&alone, &layers).await.unwrap_or_else(|_| vec![false; layers.len()]);
    }
    let (reference, mut located) = (&registry.reference, Vec::new());
    for (&Descriptor { digest, size, .. }, is_ranged) in layers.into_iter().zip(probes) {
        // A range cannot be verified against the blob's digest, so a layer that is read by range is
        // shared only among images of the same registry.
        let vouching = if is_ranged { &reference.registry } else { "" };
        let id = LayerId::from_bytes(Digest::of(format!("overlaybd {vouching} {digest}")).half());
        observer.claim(id);
        let is_known = registry.access.is_operator || observer.has_shown(id);
        if !(is_ranged || is_known && is_stored(dir, id).await?) {
            let (dir, step) = (dir.clone(), format!("layer {}", located.len() + 1));
            observer.progress(&step, 0, size);
            let file = RemoteBlob::new(registry.clone(), digest, size).download(dir.path()).await?;
            spawn_blocking(move || store(file, digest, &dir, id)).await??;
        }
        let repository = format!("{}/{}", reference.registry, reference.repository);
        let remote = Remote { repository, digest, size, credentials: None };
        located.push((id, is_ranged.then_some(remote)));
    }
    Ok(located)
}

/// For each layer, whether its ranges can be had and checked.
async fn probe(registry: &Arc<Registry>, layers: &[&Descriptor]) -> Result<Vec<bool>> {
    let probes = layers.iter().map(|&&Descriptor { digest, size, .. }| {
        let blob = RemoteBlob::new(registry.clone(), digest, size);
        async move { Ok(blob.probe(0..HEAD.min(size)).await?.is_some_and(has_block_checksums)) }
    });
    try_join_all(probes.collect::<Vec<_>>()).await
}

fn store(file: File, digest: Digest, dir: &LayerDir, id: LayerId) -> Result<()> {
    let blob = Layer::open(&digest.to_string(), FileSource::new(file).map_err(Error::store)?);
    let blob = blob.map_err(|error| Error::Damaged(error.into()))?;
    if blob.lsmt().size() > MAX_UNPACKED {
        return Err(crate::blob::Budget::exceeded());
    }
    dir.add_blob(id, &blob).and_then(|()| dir.sync(&[id])).map_err(Error::store)
}
