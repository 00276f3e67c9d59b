//! A node's data folder.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use coppice_vmm::{Cgroups, Jailer, keeps_holes};

use crate::error::{Context, Error, Result};

/// The folder, and the sole right to use it.
pub struct DataDir {
    path: PathBuf,
    /// Tells this folder's VMs from those of other nodes on the host, and of copies of the folder.
    identity: String,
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

    /// What this folder's VMs are confined by, with their cgroups under `cgroup`.
    pub(crate) fn jailer(&self, cgroup: &Path) -> Jailer {
        let scratch = self.path.join("scratch");
        let clear = || {
            std::fs::create_dir_all(&scratch)?;
            std::fs::read_dir(&scratch)?.try_for_each(|entry| std::fs::remove_file(entry?.path()))
        };
        let scratch = (clear().is_ok() && keeps_holes(&scratch)).then_some(scratch);
        let cgroups = Cgroups::open(cgroup, &self.identity.replace(':', "-"))
            .inspect_err(|error| tracing::warn!(%error, "VMs get no cgroups, and so no limits"));
        Jailer { node: self.identity.clone(), cgroups: cgroups.ok(), scratch }
    }

    pub fn assets(data_dir: &Path) -> PathBuf {
        data_dir.join("assets")
    }
}
