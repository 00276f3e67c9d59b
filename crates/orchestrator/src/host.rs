//! The engine that this node runs, and whether saved memory fits it.

use std::path::PathBuf;

use coppice_assets::Assets;
use coppice_protocol::control;
use coppice_vmm::{Cpu, EngineKind, Start};

use crate::error::{Context, Error, Result};
use crate::manifest::Runtime;

pub struct Host {
    assets: Assets,
    /// What a VM that boots now runs on.
    pub(crate) runtime: Runtime,
    program: PathBuf,
}

impl Host {
    pub(crate) fn new(assets: Assets, engine: EngineKind) -> Result<Self> {
        let current = assets.current()?;
        let firecracker = current.firecracker.filter(|_| engine == EngineKind::Firecracker);
        let program = match (engine, &firecracker) {
            (EngineKind::Qemu, _) => coppice_vmm::find_qemu().step("find QEMU")?,
            (EngineKind::Firecracker, Some(digest)) => assets.path(digest),
            (EngineKind::Firecracker, None) => {
                return Err(Error::Invalid("Firecracker is missing: run `coppice setup`".into()));
            }
        };
        let version = coppice_vmm::version_of(&program);
        let runtime = Runtime {
            engine,
            engine_version: version.step(format!("run {}", program.display()))?,
            firecracker,
            cpu: Cpu::of_host().step("read /proc/cpuinfo")?,
            kernel: current.kernel,
            initramfs: current.initramfs,
            control: control::VERSION,
        };
        Ok(Self { assets, runtime, program })
    }

    pub fn engine(&self) -> EngineKind {
        self.runtime.engine
    }

    pub fn engine_version(&self) -> &str {
        &self.runtime.engine_version
    }

    pub(crate) fn toolkit(&self) -> Result<PathBuf> {
        Ok(self.assets.toolkit()?)
    }

    /// See [`Start::Boot`].
    pub fn boot(&self, quiet: bool) -> Start {
        let Runtime { kernel, initramfs, .. } = &self.runtime;
        Start::Boot {
            kernel: self.assets.path(kernel),
            initramfs: self.assets.path(initramfs),
            quiet,
        }
    }

    /// The VMM for a runtime that fits. Firecracker refuses the snapshots of other versions, so
    /// each is restored by the binary that made it.
    pub fn program(&self, runtime: &Runtime) -> PathBuf {
        runtime.firecracker.as_ref().map_or_else(|| self.program.clone(), |d| self.assets.path(d))
    }

    /// Why memory saved under `saved` cannot run here, if it cannot.
    pub(crate) fn misfit(&self, saved: &Runtime) -> Option<String> {
        let here = &self.runtime;
        let series = |runtime: &Runtime| {
            runtime.engine_version.split('.').take(2).collect::<Vec<_>>().join(".")
        };
        if saved.engine != here.engine {
            Some(format!("it ran on {} and this node runs {}", saved.engine, here.engine))
        } else if saved.engine == EngineKind::Qemu && series(saved) != series(here) {
            Some(format!("it ran on QEMU {} and this node has {}", series(saved), series(here)))
        } else if saved.firecracker != here.firecracker && !self.program(saved).exists() {
            Some(format!("its Firecracker {} is not in the assets", saved.engine_version))
        } else if saved.control > here.control {
            Some("its guest tools are newer than this Coppice".to_owned())
        } else {
            here.cpu.cannot_replace(&saved.cpu)
        }
    }

    /// Whether a boot now would give the same kernel, guest tools and VMM.
    pub(crate) fn is_current(&self, saved: &Runtime) -> bool {
        let parts = |r: &Runtime| (r.kernel.clone(), r.initramfs.clone(), r.firecracker.clone());
        self.misfit(saved).is_none() && parts(saved) == parts(&self.runtime)
    }
}
