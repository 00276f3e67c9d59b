//! Whole layers, compressed, under the digest of their content.

use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_layers::zfile::{self, Codec, Table};
use coppice_layers::{FileSource, LayerDir, LayerId};
use futures_util::TryStreamExt;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;
use tokio::sync::OnceCell;
use tokio_util::io::SyncIoBridge;

use crate::{Blob, Location, blocking};

const VERSION: u32 = 1;
const MARKER: &str = "repository.json";
/// Part of the format: it tells a reader where an object's table starts.
const BLOCK_SIZE: u32 = 32 << 10;
const PART: usize = 8 << 20;
/// S3 takes 10,000.
const MOST_PARTS: u64 = 9000;
const PARTS_IN_FLIGHT: usize = 3;

/// Says whose repository this is. Two catalogs would each delete what only the other uses.
#[derive(Serialize, Deserialize)]
struct Marker {
    version: u32,
    catalog: String,
}

/// A layer's copy in a repository.
#[derive(Clone, Debug)]
pub struct Object {
    /// The SHA-256 of the layer's file, in hex.
    pub digest: String,
    pub size: u64,
    pub stored_size: u64,
}

pub struct Repository {
    pub location: Location,
    objects: Arc<dyn ObjectStore>,
    prefix: Path,
    catalog: String,
    is_ours: OnceCell<()>,
}

impl Repository {
    /// It sends nothing yet, so a node can start while its repository is away.
    pub fn open(location: Location, catalog: String) -> io::Result<Self> {
        let (objects, prefix) = location.open()?;
        Ok(Self { prefix, ..Self::over(objects, location, catalog) })
    }

    /// One that is at the root of `objects`, and only goes by the name `location`.
    pub fn over(objects: Arc<dyn ObjectStore>, location: Location, catalog: String) -> Self {
        Self { location, objects, prefix: Path::default(), catalog, is_ours: OnceCell::new() }
    }

    /// Makes the repository, unless there is one.
    pub async fn create(&self) -> io::Result<()> {
        if let Location::Folder(path) = &self.location {
            // It holds guests' memory.
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        }
        let Err(error) = self.check().await else { return Ok(()) };
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        let mode = match cause {
            _ if error.kind() == io::ErrorKind::NotFound => PutMode::Overwrite,
            // To a caller without `s3:ListBucket`, S3 says this of an object that is missing. It
            // may also be another catalog's marker that we may not read, which must stay.
            Some(object_store::Error::PermissionDenied { .. }) => PutMode::Create,
            _ => return Err(error),
        };
        let marker = Marker { version: VERSION, catalog: self.catalog.clone() };
        let marker = serde_json::to_vec(&marker)?.into();
        match self.objects.put_opts(&self.path(MARKER), marker, mode.into()).await {
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => self.check().await,
            Err(error) => Err(error.into()),
        }
    }

    /// Fails unless it is there and belongs to our catalog. Nothing is changed before that is known.
    pub async fn check(&self) -> io::Result<()> {
        let check = async || {
            let bytes = self.objects.get(&self.path(MARKER)).await?.bytes().await?;
            match serde_json::from_slice(&bytes)? {
                Marker { version: VERSION, catalog } if catalog == self.catalog => Ok(()),
                Marker { version: VERSION, .. } => Err(io::Error::other(
                    "it belongs to another catalog: share that one with --catalog, or use another prefix",
                )),
                Marker { version, .. } => Err(io::Error::other(format!(
                    "its format {version} is newer than this Coppice; upgrade Coppice"
                ))),
            }
        };
        match self.location {
            // It may be unmounted at any time, and writes would then go under its mount point.
            Location::Folder(_) => check().await,
            Location::S3(_) => self.is_ours.get_or_try_init(check).await.copied(),
        }
    }

    /// Like [`Self::check`], for a new place, which must also have every one of `digests`.
    pub async fn check_moved(&self, digests: Vec<String>) -> io::Result<()> {
        self.check().await?;
        let mut lacking: HashSet<_> = digests.into_iter().collect();
        let mut listed = self.objects.list(Some(&self.path("layers")));
        while let Some(object) = listed.try_next().await? {
            lacking.remove(object.location.filename().unwrap_or_default());
        }
        let incomplete = || io::Error::other(format!("it lacks {} objects", lacking.len()));
        lacking.is_empty().then_some(()).ok_or_else(incomplete)
    }

    /// Checks a layer's file, and names it. `InvalidData` means that it is damaged.
    pub async fn digest(dir: &LayerDir, layer: LayerId) -> io::Result<String> {
        let dir = dir.clone();
        blocking(move || {
            dir.verify(layer)?;
            let (file, mut hasher) = (File::open(dir.file(layer))?, Sha256::new());
            io::copy(&mut io::BufReader::with_capacity(256 << 10, file), &mut hasher)?;
            Ok(hex::encode(hasher.finalize()))
        })
        .await
    }

    /// Compresses a file while it sends it. The object is durable when this returns.
    pub async fn put(&self, file: File, digest: String) -> io::Result<Object> {
        self.check().await?;
        self.remove_unfinished(&digest).await;
        let size = file.metadata()?.len();
        let mut bridge = SyncIoBridge::new(self.writer(&digest, size)?);
        let compress = move || {
            let source = FileSource::new(file)?;
            let written = zfile::stream(&source, &mut bridge, Codec::Zstd, BLOCK_SIZE);
            Ok((written, bridge.into_inner()))
        };
        let (written, mut writer) = blocking(compress).await?;
        if written.is_err() {
            let _ = writer.abort().await;
        }
        let stored_size = written?;
        writer.shutdown().await?;
        self.check().await.map(|()| Object { digest, size, stored_size })
    }

    /// Stores an object as another repository has it.
    pub async fn copy(
        &self,
        from: &Self,
        Object { digest, stored_size, .. }: &Object,
    ) -> io::Result<()> {
        self.check().await?;
        let mut writer = self.writer(digest, *stored_size)?;
        // A request has a time limit, which a large object would not be read within.
        for start in (0..*stored_size).step_by(PART) {
            match from.read(digest, start..(start + PART as u64).min(*stored_size)).await {
                Ok(piece) => writer.put(piece).await?,
                Err(error) => {
                    let _ = writer.abort().await;
                    return Err(error);
                }
            }
        }
        writer.shutdown().await
    }

    fn writer(&self, digest: &str, size: u64) -> io::Result<BufWriter> {
        let part = usize::try_from(size / MOST_PARTS).map_err(io::Error::other)?.max(PART);
        let writer = BufWriter::with_capacity(self.objects.clone(), self.object(digest), part);
        Ok(writer.with_max_concurrency(PARTS_IN_FLIGHT))
    }

    /// Stores a key with which values in the catalog are encrypted.
    pub async fn put_key(&self, id: &str, key: Vec<u8>) -> io::Result<()> {
        self.check().await?;
        Ok(self.objects.put(&self.path(&format!("keys/{id}")), key.into()).await.map(drop)?)
    }

    pub async fn key(&self, id: &str) -> io::Result<Bytes> {
        Ok(self.objects.get(&self.path(&format!("keys/{id}"))).await?.bytes().await?)
    }

    pub async fn delete(&self, digest: &str) -> io::Result<()> {
        self.check().await?;
        self.remove_unfinished(digest).await;
        match self.objects.delete(&self.object(digest)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => Ok(deleted?),
        }
    }

    /// In a folder, an upload that a crash cut short leaves its object's name with a number.
    async fn remove_unfinished(&self, digest: &str) {
        let Location::Folder(folder) = &self.location else { return };
        let object = folder.join(name_of(digest));
        let remove = move |number| std::fs::remove_file(format!("{}#{number}", object.display()));
        // The first number that has no file ends it.
        let _ = blocking(move || (1u32..).try_for_each(remove)).await;
    }

    pub fn blob(self: &Arc<Self>, object: Object) -> Arc<dyn Blob> {
        Arc::new(Expanded { repository: self.clone(), object, table: OnceCell::new() })
    }

    fn object(&self, digest: &str) -> Path {
        self.path(&name_of(digest))
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(name.split('/').map(Into::into)).collect()
    }

    async fn read(&self, digest: &str, bytes: Range<u64>) -> io::Result<Bytes> {
        let error = match self.objects.get_range(&self.object(digest), bytes).await {
            Ok(bytes) => return Ok(bytes),
            Err(error) => io::Error::from(error),
        };
        // A shared folder that is not mounted lacks every file, and has lost none.
        let is_lost = error.kind() == io::ErrorKind::NotFound
            && self.objects.head(&self.path(MARKER)).await.is_ok();
        let kind = if is_lost { io::ErrorKind::NotFound } else { io::ErrorKind::Other };
        Err(io::Error::new(kind, format!("the repository {} failed: {error}", self.location)))
    }
}

/// Two digits of folder keep a million layers out of one directory.
fn name_of(digest: &str) -> String {
    format!("layers/{digest:.2}/{digest}")
}

/// An object, read as the file that it was made from.
struct Expanded {
    repository: Arc<Repository>,
    object: Object,
    table: OnceCell<Arc<Table>>,
}

#[async_trait]
impl Blob for Expanded {
    async fn read(&self, bytes: Range<u64>) -> io::Result<Bytes> {
        let Object { digest, size, stored_size } = &self.object;
        let load = async || {
            let start = stored_size.saturating_sub(Table::tail_len(*size, BLOCK_SIZE));
            let tail = self.repository.read(digest, start..*stored_size).await?;
            Table::from_tail(&Vec::from(tail)).map(Arc::new)
        };
        let table = self.table.get_or_try_init(load).await?.clone();
        let stored = self.repository.read(digest, table.stored(&bytes)?).await?;
        blocking(move || {
            let len = usize::try_from(bytes.end - bytes.start).map_err(io::Error::other)?;
            let mut data = vec![0; len];
            table.expand(&stored, &mut data, bytes.start).map(|()| data.into())
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_object_of_several_parts_is_copied_whole() {
        let root = tempfile::tempdir().unwrap();
        let open = |name| Repository::open(Location::Folder(root.path().join(name)), "a".into());
        let (old, new) = (open("old").unwrap(), open("new").unwrap());
        let content: Vec<u8> = (0..=250).cycle().take(2 * PART + 5).collect();
        let object = Object { digest: "abcd".into(), size: 0, stored_size: content.len() as u64 };
        old.create().await.and(new.create().await).unwrap();
        old.objects.put(&old.object("abcd"), content.clone().into()).await.unwrap();
        new.copy(&old, &object).await.unwrap();
        assert!(std::fs::read(root.path().join("new/layers/ab/abcd")).unwrap() == content);
    }
}
