//! Publishes a stack of disk layers as an overlaybd image.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::time::Duration;

use coppice_layers::zfile::{self, Codec};
use coppice_layers::{FileSource, Layer, LayerDir, LayerId};
use reqwest::Body;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use crate::Config;
use crate::access::Access;
use crate::digest::{Digest, Hashing};
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::Image;
use crate::reference::Reference;
use crate::registry::Registry;
use coppice_oci::overlaybd::ANNOTATIONS;

const MEDIA: &str = "application/vnd.oci.image";
const BLOCK_SIZE: u32 = 32 << 10;
/// An upload gets a minute, and a second for each of these many bytes.
const SLOWEST: u64 = 256 << 10;

/// Returns the image's reference by digest. Each layer is packed into a file in `scratch` first.
pub async fn push(
    target: &str,
    access: Access,
    (dir, layers): (&LayerDir, &[LayerId]),
    config: Config,
    scratch: &std::path::Path,
) -> Result<String> {
    let reference = access.permitted(Reference::parse(target)?)?;
    if reference.digest.is_some() {
        return Err(Error::invalid("an image is pushed to a tag, and not to a digest"));
    }
    let registry = Registry::open(reference, access, true).await?;
    let new_file = || NamedTempFile::new_in(scratch).map_err(Error::store);
    let (mut descriptors, mut diff_ids) = (Vec::new(), Vec::new());
    for &layer in layers {
        let (dir, file) = (dir.clone(), new_file()?);
        let packed = spawn_blocking(move || pack(&dir, layer, file.as_file()).map(|()| file));
        let (digest, size) = upload(&registry, packed.await?.map_err(Error::store)?).await?;
        let mut descriptor = describe("layer.v1.tar", digest, size);
        let annotations = [
            ("blob-digest", digest.to_string()),
            ("blob-size", size.to_string()),
            ("version", "0.1.0".into()),
            ("blob-fs-type", "ext4".into()),
        ];
        for (key, value) in annotations {
            descriptor["annotations"][format!("{ANNOTATIONS}{key}")] = value.into();
        }
        descriptors.push(descriptor);
        diff_ids.push(digest);
    }
    let mut file = new_file()?;
    file.write_all(&Image { config, diff_ids }.encode()).map_err(Error::store)?;
    let (digest, size) = upload(&registry, file).await?;

    let kind = format!("{MEDIA}.manifest.v1+json");
    let config = describe("config.v1+json", digest, size);
    let manifest =
        json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": descriptors});
    let (manifest, Reference { registry: host, repository, tag, .. }) =
        (manifest.to_string(), &registry.reference);
    let put = || {
        let request = registry.client.put(registry.url(&format!("manifests/{tag}")));
        Ok(request.header(CONTENT_TYPE, &kind).body(manifest.clone()).timeout(limit(0)))
    };
    registry.call(put, &format!("repository {repository}")).await?;
    Ok(format!("{host}/{repository}@{}", Digest::of(&manifest)))
}

fn describe(kind: &str, digest: Digest, size: u64) -> Value {
    json!({"mediaType": format!("{MEDIA}.{kind}"), "digest": digest, "size": size})
}

fn limit(bytes: u64) -> Duration {
    Duration::from_secs(60 + bytes / SLOWEST)
}

/// A layer always packs to the same bytes, so images that share it share the blob.
fn pack(dir: &LayerDir, id: LayerId, file: &File) -> io::Result<()> {
    let (layer, mut out) = (dir.layer(id)?, BufWriter::new(file));
    // This mends a damaged copy of a layer that the repository has.
    layer.verify()?;
    out.seek(SeekFrom::Start(coppice_layers::tar::wrapper(0).0.len() as u64))?;
    let size = zfile::stream(layer.lsmt(), &mut out, Codec::Zstd, BLOCK_SIZE)?;
    let (before, after) = coppice_layers::tar::wrapper(size);
    out.write_all(&after)?;
    out.rewind()?;
    out.write_all(&before)?;
    out.flush()?;
    // Packing copied the raw file without checking its checksums, so check them now.
    Ok(Layer::open(&id.to_string(), FileSource::new(file.try_clone()?)?)?.verify()?)
}

/// Sends a blob, unless the registry has it. Returns its digest and size.
async fn upload(registry: &Registry, file: NamedTempFile) -> Result<(Digest, u64)> {
    let open = || file.reopen().map_err(Error::store);
    let (size, content) = (open()?.metadata().map_err(Error::store)?.len(), open()?);
    let digest = spawn_blocking(move || Hashing::new(content).finish()).await??;
    let (client, what) =
        (&registry.client, format!("repository {}", registry.reference.repository));
    let look = || Ok(client.head(registry.url(&format!("blobs/{digest}"))).timeout(limit(0)));
    match registry.call(look, &what).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        found => return found.map(|_| (digest, size)),
    }

    let begin = || {
        let request = client.post(registry.url("blobs/uploads/"));
        Ok(request.header(CONTENT_LENGTH, 0).timeout(limit(0)))
    };
    let begun = registry.call(begin, &what).await?;
    let place =
        begun.headers().get(LOCATION).and_then(|it| begun.url().join(it.to_str().ok()?).ok());
    let mut place = (place.filter(|place| registry.bounds.check(place).is_ok()))
        .ok_or_else(|| registry.misbehaved("it names no place for an upload that may be used"))?;
    place.query_pairs_mut().append_pair("digest", &digest.to_string());
    let put = || {
        let content = tokio::fs::File::from_std(open()?);
        let body = Body::wrap_stream(tokio_util::io::ReaderStream::with_capacity(content, 1 << 20));
        let request = client.put(place.clone()).header(CONTENT_TYPE, "application/octet-stream");
        Ok(request.header(CONTENT_LENGTH, size).body(body).timeout(limit(size)))
    };
    registry.call(put, &what).await.map(|_| (digest, size))
}
