//! The format of `installed.json`.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::{Digest, Error, Result};

const VERSION: u32 = 1;

/// Each part is recorded as soon as it is stored, so an interrupted setup goes on from there.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub debian: Option<Debian>,
    pub kernel: Option<Kernel>,
    pub initramfs: Option<Initramfs>,
    pub firecracker: Option<Digest>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Debian {
    /// Of the instructions that made these. Names no file.
    pub recipe: Digest,
    pub rootfs: Digest,
    pub kernel_package: Digest,
    pub bash: Digest,
    pub busybox: Digest,
    pub toolkit: Digest,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    /// Of the package or file that `image` was taken from.
    pub source: Digest,
    pub image: Digest,
    /// In the order in which they are loaded.
    pub modules: Vec<Module>,
    /// The files of `/.coppice/modules`.
    pub on_demand: Vec<Module>,
    /// Of the lists by which the modules were chosen. Names no file. The first release wrote none.
    pub selection: Option<Digest>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Module {
    pub name: String,
    pub file: Digest,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Initramfs {
    /// Of the envd inside. Names no file.
    pub envd: Digest,
    pub archive: Digest,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

impl Record {
    /// A missing file is an empty record.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            other => other.cannot("read", path)?,
        };
        let damaged = |source| Error::DamagedRecord { path: path.into(), source };
        match serde_json::from_slice(&bytes).map_err(damaged)? {
            Versioned { version: VERSION, body } => serde_json::from_value(body).map_err(damaged),
            Versioned { version, .. } => Err(Error::RecordVersion { path: path.into(), version }),
        }
    }

    pub fn write(&self, to: impl io::Write) -> io::Result<()> {
        Ok(serde_json::to_writer_pretty(to, &Versioned { version: VERSION, body: self })?)
    }
}
