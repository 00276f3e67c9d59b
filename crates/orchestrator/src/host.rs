//! The engine that this node runs, and whether saved memory fits it.

use std::path::PathBuf;

use coppice_assets::Assets;
use coppice_protocol::control;
use coppice_vmm::{Baseline, Cpu, EngineKind, Start};

use crate::error::{Context, Error, Result};
use crate::manifest::Runtime;

pub struct Host {
    assets: Assets,
    /// What a VM that boots now runs on.
    pub(crate) runtime: Runtime,
    program: PathBuf,
}

impl Host {
    pub(crate) fn new(
        assets: Assets,
        engine: EngineKind,
        baseline: Option<Baseline>,
    ) -> Result<Self> {
        let cpu = Cpu { baseline, ..Cpu::of_host().step("read /proc/cpuinfo")? };
        let unemulated =
            baseline.filter(|it| engine == EngineKind::Qemu && it.qemu_cpu().is_none());
        let unemulated = unemulated.map(|it| format!("QEMU does not emulate {it}"));
        if let Some(why) = unemulated.or_else(|| cpu.cannot_replace(&cpu)) {
            return Err(Error::Invalid(format!("the CPU baseline is too high: {why}")));
        }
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
            cpu,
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
        self.runtime.misfit(saved, self.program(saved).exists())
    }

    /// Whether a boot now would give the same kernel, guest tools, VMM and CPU features.
    pub(crate) fn is_current(&self, saved: &Runtime) -> bool {
        let parts = |r: &Runtime| {
            (r.kernel.clone(), r.initramfs.clone(), r.firecracker.clone(), r.cpu.baseline)
        };
        self.misfit(saved).is_none() && parts(saved) == parts(&self.runtime)
    }
}

impl Runtime {
    /// Why a host with this cannot run what was `saved`. `has_vmm` says that it keeps the
    /// Firecracker of that besides its own.
    pub fn misfit(&self, saved: &Self, has_vmm: bool) -> Option<String> {
        let series = |runtime: &Self| {
            runtime.engine_version.split('.').take(2).collect::<Vec<_>>().join(".")
        };
        if saved.engine != self.engine {
            Some(format!("it ran on {} and this node runs {}", saved.engine, self.engine))
        } else if saved.engine == EngineKind::Qemu && series(saved) != series(self) {
            Some(format!("it ran on QEMU {} and this node has {}", series(saved), series(self)))
        } else if saved.firecracker != self.firecracker && !has_vmm {
            Some(format!("its Firecracker {} is not in the assets", saved.engine_version))
        } else if saved.control > self.control {
            Some("its guest tools are newer than this Coppice".to_owned())
        } else {
            self.cpu.cannot_replace(&saved.cpu)
        }
    }
}
