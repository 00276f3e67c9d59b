//! Runs jailed microVMs on Firecracker or QEMU.
//!
//! A [`Vm`] is one VMM process and the [`Engine`] that knows how to talk to it. The VMM finds its
//! files under fixed names in its working folder, since snapshots hold those names.

mod arch;
mod baseline;
mod cgroup;
mod confine;
mod confinement;
mod console;
mod engine;
mod exit;
mod firecracker;
mod host;
mod jail;
mod launch;
mod memory;
mod meter;
mod process;
mod qemu;
mod root;
mod seccomp;
mod spawner;
mod state;
mod switch;
mod vm;

pub use baseline::Baseline;
pub use cgroup::{Cgroups, Room};
pub use confine::INHERITED;
pub use confinement::{Confinement, Invocation, Label, Needs, Spawned};
pub use engine::{Engine, EngineKind, MAX_DRIVES, Machine, Start};
pub use host::{Cpu, find_program, find_qemu, kvm_usable, version_of};
pub use jail::Jailer;
pub use launch::{IdleVmm, Launch};
pub use memory::{Dirty, keeps_holes};
pub use meter::Meter;
pub use root::Root;
pub use spawner::run_spawner;
pub use switch::{Signal, Switch};
pub use vm::{Saving, Vm};

use std::io;

/// Guest memory is tracked in pages of this size.
pub const PAGE: usize = 4096;

/// A step that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}{}", if console_excerpt.is_empty() { String::new() } else { format!(" (the VM said: {console_excerpt})") })]
pub struct Error {
    step: &'static str,
    console_excerpt: String,
    source: io::Error,
}

impl Error {
    fn at(step: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self { step, console_excerpt: String::new(), source }
    }
}

/// Runs blocking work off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
