//! What `coppice setup` gets: the guest kernel, the initramfs with envd and the guest tools,
//! Firecracker, and the root file system of the template `base`.
//!
//! ```text
//! installed.json   which files are current; replaced atomically, after the files it names
//! sha256/<digest>  the files, which never change: snapshots pin them by digest
//! tmp/             the work of a running setup; the next one clears it
//! ```

mod arch;
mod debian;
mod digest;
mod error;
mod firecracker;
mod initramfs;
mod install;
mod kernel;
mod modules;
mod record;
mod store;
#[cfg(test)]
mod tests;

pub use digest::Digest;
pub use error::{Error, Result};
pub use install::{Installed, Progress, SetupOptions};
pub use store::{Assets, Runtime};
