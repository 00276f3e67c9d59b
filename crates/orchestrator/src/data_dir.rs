//! A node's data folder.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Context, Error, Result};

/// The folder, and the sole right to use it.
pub struct DataDir {
    path: PathBuf,
    /// Tells this folder's VMs from those of other nodes on the host, and of copies of the folder.
    pub(crate) identity: String,
    _lock: File,
}

impl DataDir {
    /// Makes the folder if need be, for root alone: it holds tokens and guests' memory.
    pub fn create(path: &Path) -> Result<PathBuf> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.and_then(|()| path.canonicalize()).step(format!("make {}", path.display()))
    }

    /// Fails with [`Error::Conflict`] if another node has the folder.
    pub async fn lock(path: &Path) -> Result<Self> {
        let path = Self::create(path)?;
        let step = || format!("lock {}", path.display());
        let lock = File::open(&path).step(step())?;
        // A VMM that was being started when its node died shares the lock until it is in its jail.
        for _ in 0..40 {
            match lock.try_lock() {
                Ok(()) => {
                    let metadata = lock.metadata().step(step())?;
                    let identity = format!("{}:{}", metadata.dev(), metadata.ino());
                    return Ok(Self { path, identity, _lock: lock });
                }
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                Err(TryLockError::Error(error)) => return Err(error).step(step()),
            }
        }
        Err(Error::Conflict(format!("another node is using {}", path.display())))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn assets(data_dir: &Path) -> PathBuf {
        data_dir.join("assets")
    }
}
