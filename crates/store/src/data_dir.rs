//! A node's data folder.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use coppice_catalog::Catalog;
use coppice_layers::LayerDir;
use coppice_model::{Context, Error, Result};

/// The folder, and the sole right to use it.
pub struct DataDir {
    path: PathBuf,
    /// Tells this folder's VMs from those of other nodes on the host, and of copies of the folder.
    pub identity: String,
    locks: Vec<File>,
}

impl DataDir {
    /// Where a client on the node's host finds its URL and its key.
    pub const URL_FILE: &str = coppice_protocol::paths::URL_FILE;
    pub const KEY_FILE: &str = coppice_protocol::paths::KEY_FILE;

    /// Present in the folder of a cluster's node.
    pub const CLUSTER_FILE: &str = "cluster.json";

    /// Writes atomically and durably, with mode 0600.
    pub fn replace_file(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
        let dir = path.parent().ok_or(std::io::ErrorKind::InvalidInput)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        std::io::Write::write_all(&mut file, bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        std::fs::File::open(dir)?.sync_all()
    }

    /// Makes the folder if need be, for root alone: it holds tokens and guests' memory.
    pub fn create(path: &Path) -> Result<PathBuf> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.and_then(|()| path.canonicalize()).step(format!("make {}", path.display()))
    }

    /// Fails with [`Error::Conflict`] if another node has the folder.
    pub async fn lock(path: &Path) -> Result<Self> {
        let path = Self::create(path)?;
        let lock = lock(File::open(&path), &path).await?;
        let metadata = lock.metadata().step(format!("examine {}", path.display()))?;
        let identity = format!("{}:{}", metadata.dev(), metadata.ino());
        Ok(Self { path, identity, locks: vec![lock] })
    }

    /// A folder that is given a `shared` catalog keeps a link to it. One that has layers is refused
    /// a catalog that does not know them, since that would free them all.
    pub async fn open_catalog(&mut self, shared: Option<&Path>) -> Result<Catalog> {
        if self.path.join(Self::CLUSTER_FILE).exists() {
            return Err(Error::Invalid(format!(
                "{} belongs to a cluster: give its --catalog postgres://...",
                self.path.display()
            )));
        }
        let own = self.path.join("catalog.db");
        let is_new = own.symlink_metadata().is_err();
        let layers = LayerDir::open(self.path.join("layers"))?;
        let layers = if is_new { layers.list()? } else { Vec::new() };
        let unknown = || {
            Error::Invalid(format!(
                "{} has layers, and lacks the catalog that knows them all: put catalog.db back, \
                 name it with --catalog, or use an empty folder",
                self.path.display()
            ))
        };
        let named = shared.filter(|_| is_new).unwrap_or(&own);
        if !layers.is_empty() && !named.exists() {
            return Err(unknown());
        }
        // Closing a file ends SQLite's locks on it, so this comes before the catalog is opened.
        let private = |path: &Path, create| {
            File::options().append(true).create(create).mode(0o600).open(path)
        };
        let path = private(named, is_new).and_then(|_| named.canonicalize());
        let path = path.step(format!("open the catalog {}", named.display()))?;
        if let Some(shared) = shared.filter(|it| it.canonicalize().ok().as_ref() != Some(&path)) {
            let (path, shared) = (path.display(), shared.display());
            return Err(Error::Invalid(format!(
                "this data folder belongs to the catalog {path}, and not to {shared}: \
                 move that there, or use an empty folder"
            )));
        }
        let lock = lock(private(&path.with_added_extension("lock"), true), &path).await?;
        let catalog = Catalog::open(&path).await?;
        if !catalog.unused(&layers).await?.is_empty() {
            return Err(unknown());
        }
        if is_new && path != own {
            std::os::unix::fs::symlink(&path, &own).step("link to the catalog")?;
        }
        self.locks.push(lock);
        Ok(catalog)
    }

    /// It is cleared when the node starts.
    pub fn scratch(&self) -> PathBuf {
        self.path.join("scratch")
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn assets(data_dir: &Path) -> PathBuf {
        data_dir.join("assets")
    }
}

async fn lock(file: std::io::Result<File>, what: &Path) -> Result<File> {
    let step = || format!("lock {}", what.display());
    let file = file.step(step())?;
    // A VMM that was being started when its node died shares the lock until it is in its jail.
    for _ in 0..40 {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(50)).await,
            Err(TryLockError::Error(error)) => return Err(error).step(step()),
        }
    }
    Err(Error::Conflict(format!("another node is using {}", what.display())))
}
