//! The folder of content-addressed files, and the record of which are current.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::NamedTempFile;

use crate::error::Context;
use crate::record::{Initramfs, Record};
use crate::{Digest, Error, Result, firecracker, initramfs};

const ENVD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/envd"));
static ENVD_DIGEST: LazyLock<Digest> = LazyLock::new(|| Digest::of(ENVD));

const FILES: &str = "sha256";
const RECORD: &str = "installed.json";

// Jailed VMMs read these files under user IDs of their own.
pub const DATA: u32 = 0o444;
pub const PROGRAM: u32 = 0o555;

#[derive(Clone, Debug)]
pub struct Assets {
    pub(crate) dir: PathBuf,
}

/// What a VM is started with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Runtime {
    pub kernel: Digest,
    pub initramfs: Digest,
    pub firecracker: Option<Digest>,
}

impl Assets {
    /// Creates the folder if it is missing.
    pub fn open(dir: &Path) -> Result<Self> {
        fs::create_dir_all(dir.join(FILES)).cannot("create", dir)?;
        Ok(Self { dir: dir.canonicalize().cannot("open", dir)? })
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.dir.join(FILES).join(digest.to_string())
    }

    /// What new VMs boot. After an upgrade, this builds an initramfs around the new envd.
    pub fn current(&self) -> Result<Runtime> {
        self.update(|record| {
            let (Some(debian), Some(kernel)) = (&record.debian, &record.kernel) else {
                return Err(Error::NotInstalled(self.dir.clone()));
            };
            if !self.has([&kernel.image]) {
                return Err(Error::NotInstalled(self.dir.clone()));
            }
            let archive = match &record.initramfs {
                Some(old) if old.envd == *ENVD_DIGEST && self.has([&old.archive]) => {
                    old.archive.clone()
                }
                _ => {
                    let [modules, on_demand] = [&kernel.modules, &kernel.on_demand].map(|list| {
                        let files = list.iter().map(|m| Ok((m.name.as_str(), self.read(&m.file)?)));
                        files.collect::<Result<Vec<_>>>()
                    });
                    let (bash, busybox) = (self.read(&debian.bash)?, self.read(&debian.busybox)?);
                    self.add(
                        &initramfs::build(ENVD, [modules?, on_demand?], &bash, &busybox),
                        DATA,
                    )?
                }
            };
            record.initramfs =
                Some(Initramfs { envd: ENVD_DIGEST.clone(), archive: archive.clone() });
            Ok(Runtime {
                kernel: kernel.image.clone(),
                initramfs: archive,
                firecracker: record.firecracker.clone().filter(|file| self.has([file])),
            })
        })
    }

    /// A tar of the tools that SDK builds add to an image which lacks them.
    pub fn toolkit(&self) -> Result<PathBuf> {
        let toolkit = self.record()?.debian.map(|debian| debian.toolkit);
        toolkit.map(|tar| self.path(&tar)).ok_or_else(|| Error::NotInstalled(self.dir.clone()))
    }

    /// A tar of the root file system of `base`. Its file name is its digest.
    pub fn base_rootfs(&self) -> Result<PathBuf> {
        let debian = self.record()?.debian.filter(|debian| self.has([&debian.rootfs]));
        Ok(self.path(&debian.ok_or_else(|| Error::NotInstalled(self.dir.clone()))?.rootfs))
    }

    /// The Firecracker of new VMs, if there is one.
    pub fn firecracker(&self) -> Option<PathBuf> {
        self.record().ok()?.firecracker.filter(|file| self.has([file])).map(|file| self.path(&file))
    }

    /// Makes a copy of `binary` the Firecracker of new VMs.
    pub fn set_firecracker(&self, binary: &Path) -> Result<Digest> {
        // Made absolute, or a bare name would be run from PATH and read from here.
        let binary = binary.canonicalize().cannot("find", binary)?;
        firecracker::check(&binary)?;
        self.store_firecracker(&fs::read(&binary).cannot("read", &binary)?)
    }

    pub(crate) fn store_firecracker(&self, binary: &[u8]) -> Result<Digest> {
        let digest = self.add(binary, PROGRAM)?;
        self.update(|record| Ok(record.firecracker.insert(digest).clone()))
    }

    pub(crate) fn has<'a>(&self, files: impl IntoIterator<Item = &'a Digest>) -> bool {
        files.into_iter().all(|digest| self.path(digest).is_file())
    }

    fn read(&self, digest: &Digest) -> Result<Vec<u8>> {
        let path = self.path(digest);
        fs::read(&path).cannot("read", path)
    }

    pub(crate) fn add(&self, bytes: &[u8], mode: u32) -> Result<Digest> {
        let digest = Digest::of(bytes);
        if !self.has([&digest]) {
            self.write(&self.path(&digest), mode, |file| file.write_all(bytes))?;
        }
        Ok(digest)
    }

    /// Moves in a file that is on the same file system.
    pub(crate) fn adopt(&self, path: &Path) -> Result<Digest> {
        let file = File::open(path).cannot("open", path)?;
        let digest = Digest::of_reader(&file).cannot("read", path)?;
        if !self.has([&digest]) {
            publish(&file, path, &self.path(&digest), DATA).cannot("store", path)?;
        }
        Ok(digest)
    }

    pub(crate) fn record(&self) -> Result<Record> {
        Record::read(&self.dir.join(RECORD))
    }

    /// Changes the record under a lock, since a setup and a node may both be at it.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Record) -> Result<T>) -> Result<T> {
        let lock = File::open(&self.dir).cannot("open", &self.dir)?;
        lock.lock().cannot("lock", &self.dir)?;
        let old = self.record()?;
        let mut new = old.clone();
        let outcome = change(&mut new)?;
        if new != old {
            self.write(&self.dir.join(RECORD), 0o644, |file| new.write(file))?;
        }
        Ok(outcome)
    }

    fn write(
        &self,
        path: &Path,
        mode: u32,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let mut temp = NamedTempFile::new_in(&self.dir).cannot("write in", &self.dir)?;
        fill(temp.as_file_mut()).cannot("write", path)?;
        publish(temp.as_file(), temp.path(), path, mode).cannot("write", path)?;
        temp.disable_cleanup(true);
        Ok(())
    }
}

/// Gives a file its final name, durably and only once its content is durable.
fn publish(file: &File, from: &Path, to: &Path, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))?;
    file.sync_all()?;
    fs::rename(from, to)?;
    File::open(to.with_file_name("."))?.sync_all()
}
