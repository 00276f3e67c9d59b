//! Images whose layers are disk layers already. They stay in their registry, and are read by range.

use std::io::{self, Read};
use std::sync::Arc;

use coppice_layers::{FileSource, Layer, LayerDir, LayerId, has_block_checksums};
use futures_util::future::try_join_all;

use crate::Observer;
use crate::blob::{Exact, MAX_UNPACKED};
use crate::digest::{Digest, Hashing};
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::{Descriptor, Document, Manifest};
use crate::pull::{download, is_stored};
use crate::registry::Registry;
use crate::remote::{Remote, RemoteBlob};

pub const ANNOTATIONS: &str = "containerd.io/snapshot/overlaybd/";
const ARTIFACTS: [&str; 2] = [
    "application/vnd.containerd.overlaybd.native.v1+json",
    "application/vnd.azure.artifact.streaming.v1",
];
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

/// A converted image that is attached to the manifest `subject`, if there is one that can be used.
pub async fn referrer(registry: &Registry, subject: Digest) -> Option<Manifest> {
    let listed = match registry.document(&format!("referrers/{subject}"), "referrers").await {
        // A registry without that route keeps the list under a tag.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            registry.document(&format!("manifests/sha256-{}", subject.hex()), "referrers").await
        }
        listed => listed,
    };
    let Document::Index(entries) = Document::parse(&listed.ok()?).ok()? else { return None };
    let converted = entries.iter().rfind(|entry| ARTIFACTS.contains(&&*entry.artifact_type))?;
    let (manifest, _) = registry.manifest(Some(converted.digest)).await.ok()?;
    manifest.disk_layers().is_ok().then_some(manifest)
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
    let probes = layers.iter().map(async |&&Descriptor { digest, size, .. }| {
        let head = RemoteBlob::new(registry.clone(), digest, size).probe(0..HEAD.min(size)).await?;
        Result::Ok(head.is_some_and(has_block_checksums))
    });
    let probes = try_join_all(probes.collect::<Vec<_>>()).await?;
    let (reference, mut located) = (&registry.reference, Vec::new());
    for (&Descriptor { digest, size, .. }, is_ranged) in layers.into_iter().zip(probes) {
        // No range can be held against the digest, so only layers of one registry are the same.
        let vouching = if is_ranged { &reference.registry } else { "" };
        let id = LayerId::from_bytes(Digest::of(format!("overlaybd {vouching} {digest}")).half());
        observer.claim(id);
        let is_known = registry.access.is_operator || observer.has_shown(id);
        if !(is_ranged || is_known && is_stored(dir, id).await?) {
            let (dir, step) = (dir.clone(), format!("layer {}", located.len() + 1));
            observer.progress(&step, 0, size);
            download(registry, digest, move |source| store(source, digest, size, &dir, id)).await?;
        }
        let repository = format!("{}/{}", reference.registry, reference.repository);
        let credentials = registry.access.credentials.clone();
        located.push((id, is_ranged.then_some(Remote { repository, digest, size, credentials })));
    }
    Ok(located)
}

/// For a blob whose ranges cannot be had, or cannot be checked.
fn store(source: impl Read, digest: Digest, size: u64, dir: &LayerDir, id: LayerId) -> Result<()> {
    let mut file = tempfile::tempfile_in(dir.path()).map_err(Error::store)?;
    let mut source = Hashing::new(Exact { inner: source, left: size });
    io::copy(&mut source, &mut file)
        .map_err(|error| error.downcast().unwrap_or_else(Error::store))?;
    digest.verify("the layer", source.finish()?)?;
    let blob = Layer::open(&digest.to_string(), FileSource::new(file).map_err(Error::store)?);
    let blob = blob.map_err(|error| Error::Damaged(error.into()))?;
    if blob.lsmt().size() > MAX_UNPACKED {
        return Err(crate::blob::Budget::exceeded());
    }
    dir.add_blob(id, &blob).and_then(|()| dir.sync(&[id])).map_err(Error::store)
}
