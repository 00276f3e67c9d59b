//! What saved memory needs of a host in order to run again.

use std::hash::Hash;

use coppice_assets::Digest;
use coppice_vmm::{Cpu, EngineKind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Runtime {
    pub engine: EngineKind,
    pub engine_version: String,
    pub firecracker: Option<Digest>,
    pub cpu: Cpu,
    pub kernel: Digest,
    pub initramfs: Digest,
    /// The version of [`coppice_protocol::control`] that its envd speaks.
    pub control: u32,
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
