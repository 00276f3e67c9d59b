//! The engine that this node runs, and whether saved memory fits it.

use std::path::PathBuf;
use std::sync::Arc;

use coppice_assets::Assets;
use coppice_model::{Context, Error, Result, Runtime};
use coppice_protocol::control;
use coppice_vmm::{Baseline, Cpu, EngineKind, Start};

pub struct Host {
    pub assets: Assets,
    /// What a VM that boots now runs on.
    pub runtime: Arc<Runtime>,
    pub program: PathBuf,
}

impl Host {
    pub fn new(assets: Assets, engine: EngineKind, baseline: Option<Baseline>) -> Result<Self> {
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
        Ok(Self { assets, runtime: runtime.into(), program })
    }

    pub fn engine(&self) -> EngineKind {
        self.runtime.engine
    }

    /// See [`Start::Boot`].
    pub fn boot(&self, args: String) -> Start {
        let Runtime { kernel, initramfs, .. } = &*self.runtime;
        let (kernel, initramfs) = (self.assets.path(kernel), self.assets.path(initramfs));
        Start::Boot { kernel, initramfs, args }
    }

    /// The VMM for a runtime that fits. Firecracker refuses the snapshots of other versions, so
    /// each is restored by the binary that made it.
    pub fn program(&self, runtime: &Runtime) -> PathBuf {
        runtime.firecracker.as_ref().map_or_else(|| self.program.clone(), |d| self.assets.path(d))
    }

    /// Why memory saved under `saved` cannot run here, if it cannot.
    pub fn misfit(&self, saved: &Runtime) -> Option<String> {
        self.runtime.misfit(saved, self.program(saved).exists())
    }

    /// Whether a boot now would give the same kernel, guest tools, VMM and CPU features.
    pub fn is_current(&self, saved: &Runtime) -> bool {
        let parts = |r: &Runtime| {
            (r.kernel.clone(), r.initramfs.clone(), r.firecracker.clone(), r.cpu.baseline)
        };
        self.misfit(saved).is_none() && parts(saved) == parts(&self.runtime)
    }
}
