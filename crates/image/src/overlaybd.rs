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

pub const ANNOTATIONS: &str = "containerd.io/snapshot/overlaybd/";
/// A tar wrapper and a ZFile's header.
const HEAD: u64 = 2048;

impl Descriptor {
    fn overlaybd(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(&format!("{ANNOTATIONS}{key}"))?)
    }

    pub fn is_overlaybd(&self) -> bool {
        let mut keys = self.annotations.iter().flat_map(|all| all.keys());
        keys.any(|key| key.starts_with(ANNOTATIONS)) || self.media_type.contains(".overlaybd.")
    }

    fn check_overlaybd(&self) -> Result<()> {
        let is_turbo = self.overlaybd("version").is_some_and(|it| it.contains(['-']))
            || self.overlaybd("turbo-oci/target-digest").is_some()
            || self.overlaybd("fastoci/target-digest").is_some();
        let problem = match self.overlaybd("blob-fs-type") {
            _ if !self.is_overlaybd() => "it mixes overlaybd layers with plain ones".into(),
            _ if is_turbo => "turboOCI is not supported; use the plain OCI image".into(),
            _ if !(1..=MAX_UNPACKED).contains(&self.size) => {
                "a layer has an impossible size".into()
            }
            Some(kind) if !matches!(kind, "" | "ext4") => format!("it holds {kind:.20}, not ext4"),
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("the overlaybd image cannot be used: {problem}")))
    }
}

impl Manifest {
    pub fn is_overlaybd(&self) -> bool {
        self.layers.iter().any(Descriptor::is_overlaybd)
    }

    /// Without upstream's prefetch trace, which is no disk layer.
    fn disk_layers(&self) -> Result<Vec<&Descriptor>> {
        let layers = self.layers.iter().filter(|it| it.overlaybd("acceleration-layer").is_none());
        let layers: Vec<_> = layers.collect();
        layers.iter().try_for_each(|layer| layer.check_overlaybd())?;
        let none = || Error::invalid("the overlaybd image has no disk layer");
        (!layers.is_empty()).then_some(layers).ok_or_else(none)
    }
}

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
