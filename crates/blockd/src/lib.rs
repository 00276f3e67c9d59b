//! Serves layer stacks to VMMs, as ublk devices or FUSE files.
//!
//! The server holds a [`Blockd`] client. The daemon behind it ([`run`]) is a pair of processes of
//! its own, so guests keep their disks and memory when the server, or either of the pair, dies.
//!
//! `docs/layers.md` gives the stored files and the rules of recovery.

mod client;
mod daemon;
mod error;
mod fuse;
mod layout;
mod protocol;
mod rate;
mod ublk;

use std::fmt;

pub use client::{Blockd, Config, Disk, View, supply};
pub use daemon::{DaemonArgs, run};
pub use error::{Error, Result};
pub use fuse::usable as fuse_usable;
pub use protocol::{DiskUsage, Health};
pub use rate::Rate;
use serde::{Deserialize, Serialize};
pub use ublk::{trial as ublk_trial, usable as ublk_usable};

/// How disks reach a VMM. Memory views are always FUSE files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Ublk,
    Fuse,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ublk => "ublk",
            Self::Fuse => "fuse",
        })
    }
}
