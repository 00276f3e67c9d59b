//! Where a VMM's process runs, and what it is started with.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::engine::{EngineKind, Machine};
use crate::root::Root;

/// A node's VMMs all run in the jails of a [`crate::Jailer`]. Both methods block.
pub trait Confinement: Send + Sync {
    /// Makes a VMM's working folder.
    fn make_root(&self, label: &Label) -> io::Result<Root>;

    fn spawn(&self, label: &Label, root: &Root, invocation: Invocation) -> io::Result<Spawned>;
}

/// What a jail's label holds after the node's name.
#[derive(Serialize, Deserialize)]
pub struct Label {
    pub(crate) version: u32,
    pub(crate) id: String,
    pub(crate) engine: EngineKind,
    pub(crate) machine: Machine,
}

pub struct Invocation {
    pub program: PathBuf,
    pub needs: Needs,
    pub entries: Vec<Entry>,
    /// Its network namespace.
    pub network: OwnedFd,
    /// Its standard output and error.
    pub output: File,
}

/// What an engine asks of its jail.
#[derive(Default)]
pub struct Needs {
    pub args: Vec<String>,
    /// Devices and folders of the host that appear under the same path, folders read-only.
    pub(crate) host_paths: Vec<PathBuf>,
    /// See [`crate::seccomp::filter`].
    pub(crate) memory_on_stdin: bool,
    /// A descriptor that the VMM gets as [`crate::INHERITED`].
    pub inherited: Option<OwnedFd>,
}

/// A file of the host that the VMM gets under a fixed name.
pub struct Entry {
    pub name: String,
    pub source: PathBuf,
    pub(crate) writable: bool,
}

/// A child of this process.
pub struct Spawned {
    pub pid: Pid,
    pub cgroup: Option<Cgroup>,
    /// Whether it got as far as running the VMM.
    pub outcome: io::Result<()>,
}
