//! Runs jailed microVMs on Firecracker or QEMU.
//!
//! A [`Vm`] is one VMM process and the [`Engine`] that knows how to talk to it. The VMM finds its
//! files under fixed names in its working folder, since snapshots hold those names.

mod arch;
mod baseline;
mod cgroup;
mod console;
mod engine;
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
mod state;
mod switch;
mod vm;

pub use baseline::Baseline;
pub use cgroup::{Cgroups, Room};
pub use engine::{Engine, EngineKind, MAX_DRIVES, Machine, Start};
pub use host::{Cpu, find_program, find_qemu, kvm_usable, version_of};
pub use launch::{Confinement, Jailer, Launch, Vacant};
pub use memory::{Dirty, keeps_holes};
pub use meter::Meter;
pub use switch::{Signal, Switch};
pub use vm::{Saving, Vm};

use std::io;

/// Guest memory is tracked in pages of this size.
pub const PAGE: usize = 4096;

/// A step that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}{}", if last_words.is_empty() { String::new() } else { format!(" (the VM said: {last_words})") })]
pub struct Error {
    step: &'static str,
    last_words: String,
    source: io::Error,
}

impl Error {
    fn at(step: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self { step, last_words: String::new(), source }
    }
}

/// Runs blocking work off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
