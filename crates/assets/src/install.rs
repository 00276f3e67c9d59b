//! `coppice setup`: gets whatever is missing or has changed, and nothing else.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use crate::arch::HOST;
use crate::error::Context;
use crate::record::{Debian, Kernel, Module};
use crate::store::DATA;
use crate::{Assets, Digest, Error, Result, Runtime, debian, kernel, modules};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct SetupOptions {
    /// A guest kernel to use instead of Debian's: vmlinux or bzImage on x86-64, Image on aarch64
    #[arg(long, env = "COPPICE_KERNEL", value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// That kernel's modules, unless its virtio drivers are built in
    #[arg(long, env = "COPPICE_KERNEL_MODULES", value_name = "DIR")]
    pub kernel_modules: Option<PathBuf>,
    /// A Firecracker binary to use instead of the one on PATH or the pinned release
    #[arg(long, env = "COPPICE_FIRECRACKER", value_name = "FILE")]
    pub firecracker: Option<PathBuf>,
    /// A mirror of the pinned Firecracker release: the folder that holds its archives
    #[arg(long, env = "COPPICE_FIRECRACKER_URL", value_name = "URL")]
    pub firecracker_url: Option<String>,
    /// A Debian mirror, with the security updates at URL-security [default: http://deb.debian.org/debian]
    #[arg(long, env = "COPPICE_DEBIAN_MIRROR", value_name = "URL")]
    pub debian_mirror: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Installed {
    pub runtime: Runtime,
    /// A tar of the root file system of `base`. Its file name is its digest.
    pub base_rootfs: PathBuf,
    pub warnings: Vec<String>,
}

pub trait Progress: Send + Sync {
    /// `done` of `total` bytes of `step`. A `total` of 0 means that it is not known.
    fn progress(&self, step: &str, done: u64, total: u64);
}

impl Assets {
    /// Safe to repeat, to interrupt, and to run beside a node or another setup.
    pub async fn install(
        &self,
        options: &SetupOptions,
        progress: &dyn Progress,
    ) -> Result<Installed> {
        let scratch = Scratch::take(&self.dir.join("tmp"), progress).await?;
        let work = scratch.dir.path();

        // The user's files come first, so that a mistake in them shows before the slow part.
        let own_kernel = match (options.kernel.clone(), options.kernel_modules.clone()) {
            (None, None) => None,
            (None, Some(_)) => return Err(Error::ModulesWithoutKernel),
            (Some(file), dir) => {
                Some(self.blocking(move |this| this.add_kernel(&file, dir.as_deref())).await?)
            }
        };
        let mut warnings = Vec::new();
        if let Some(binary) = options.firecracker.clone() {
            self.blocking(move |this| this.set_firecracker(&binary)).await?;
        } else {
            let mirror = options.firecracker_url.as_deref();
            warnings.extend(self.choose_firecracker(mirror, progress).await);
        }

        let debian = self.install_debian(work, options, progress).await?;
        let kernel = match own_kernel {
            Some(kernel) => kernel,
            None => self.debian_kernel(work, debian.kernel_package, progress).await?,
        };
        let runtime = self.blocking(|this| {
            this.update(|record| {
                if record.kernel.as_ref() != Some(&kernel) {
                    (record.kernel, record.initramfs) = (Some(kernel), None);
                }
                Ok(())
            })?;
            this.current()
        });
        Ok(Installed { runtime: runtime.await?, base_rootfs: self.path(&debian.rootfs), warnings })
    }

    async fn install_debian(
        &self,
        work: &Path,
        options: &SetupOptions,
        progress: &dyn Progress,
    ) -> Result<Debian> {
        if let Some(old) = self.record()?.debian
            && old.recipe == debian::recipe()
            && self.has([&old.rootfs, &old.kernel_package, &old.bash, &old.busybox, &old.toolkit])
        {
            return Ok(old);
        }
        let built = debian::build(work, options.debian_mirror.as_deref(), progress).await?;
        self.blocking(move |this| {
            let new = Debian {
                recipe: debian::recipe(),
                rootfs: this.adopt(&built.rootfs)?,
                kernel_package: this.adopt(&built.kernel_package)?,
                bash: this.adopt(&built.bash)?,
                busybox: this.adopt(&built.busybox)?,
                toolkit: this.adopt(&built.toolkit)?,
            };
            let old = this.update(|record| {
                record.initramfs = None;
                Ok(record.debian.replace(new.clone()))
            })?;
            // Unlike other assets, the replaced tar is removed: it is large, and no snapshot needs
            // it.
            if let Some(old) = old.filter(|old| old.rootfs != new.rootfs) {
                let _ = fs::remove_file(this.path(&old.rootfs));
            }
            Ok(new)
        })
        .await
    }

    async fn debian_kernel(
        &self,
        work: &Path,
        package: Digest,
        progress: &dyn Progress,
    ) -> Result<Kernel> {
        if let Some(old) = self.record()?.kernel
            && old.source == package
            && old.selection == Some(modules::selection())
            && self
                .has(old.modules.iter().chain(&old.on_demand).map(|m| &m.file).chain([&old.image]))
        {
            return Ok(old);
        }
        progress.progress("Unpacking the guest kernel", 0, 0);
        let dir = work.join("kernel");
        self.blocking(move |this| {
            let file = debian::unpack_kernel(&this.path(&package), &dir)?;
            Ok(Kernel { source: package, ..this.add_kernel(&file, Some(&dir))? })
        })
        .await
    }

    fn add_kernel(&self, path: &Path, module_dir: Option<&Path>) -> Result<Kernel> {
        let unusable = |source| Error::Kernel { path: path.into(), source };
        let file = fs::read(path).map_err(unusable)?;
        let image = kernel::bootable(&file, HOST.kernel).map_err(unusable)?;
        let [modules, on_demand] = [modules::select, modules::on_demand].map(|choose| {
            let files = module_dir.map(choose).transpose()?.into_iter().flatten();
            let add =
                |(name, bytes): (_, Vec<u8>)| Ok(Module { name, file: self.add(&bytes, DATA)? });
            files.map(add).collect::<Result<_>>()
        });
        Ok(Kernel {
            source: Digest::of(&file),
            image: self.add(&image, DATA)?,
            modules: modules?,
            on_demand: on_demand?,
            selection: Some(modules::selection()),
        })
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        tokio::task::spawn_blocking(move || work(&this)).await?
    }
}

/// A folder to work in. Holding it keeps other setups out.
struct Scratch {
    dir: TempDir,
    _lock: File,
}

impl Scratch {
    async fn take(parent: &Path, progress: &dyn Progress) -> Result<Self> {
        fs::create_dir_all(parent).cannot("create", parent)?;
        let lock = File::open(parent).cannot("open", parent)?;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(error).cannot("lock", parent),
                Err(TryLockError::WouldBlock) => {
                    progress.progress("Waiting for another setup to finish", 0, 0);
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
        for left in fs::read_dir(parent).cannot("list", parent)?.flatten() {
            fs::remove_dir_all(left.path()).cannot("remove", left.path())?;
        }
        Ok(Self { dir: TempDir::new_in(parent).cannot("write in", parent)?, _lock: lock })
    }
}
