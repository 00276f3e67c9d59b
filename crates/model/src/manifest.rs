//! What a snapshot is made of. These types are stored, inside the catalog's records.

use std::hash::Hash;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_layers::LayerId;
use coppice_protocol::api::{JsonMap, StringMap};
use coppice_protocol::control::{Init, Mount};
use coppice_vmm::Machine;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::runtime::Runtime;

/// The format of a record. Reading one from a later release fails, rather than misreads it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Version;

impl From<Version> for u32 {
    fn from(Version: Version) -> Self {
        1
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(number: u32) -> std::result::Result<Self, String> {
        let newer = || format!("its format {number} is newer than this Coppice; upgrade Coppice");
        (number == u32::from(Self)).then_some(Self).ok_or_else(newer)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub machine: Machine,
    pub disk: Chain,
    pub disk_bytes: u64,
    pub drives: Vec<Drive>,
    /// Absent if only the disk was kept.
    pub memory: Option<Memory>,
    pub defaults: Arc<Defaults>,
    /// What the registry called the image that the disk began as: `sha256:` and the digest of its
    /// index or manifest. Absent if it came from no registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_digest: Option<String>,
    /// The disk that its sandbox started from, unless that is the base of its chain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub origin: Vec<LayerId>,
}

impl Manifest {
    /// The size of the device that a pool makes for its root disk before that is known. Sizes are
    /// rounded up, so that most images can share pooled devices and generic guests.
    pub fn device_bytes(&self) -> u64 {
        self.disk_bytes.max(32 << 30).next_power_of_two()
    }

    /// Its root disk, for another VM to mount.
    pub fn as_drive(&self, path: String, read_only: bool) -> Drive {
        Drive { chain: self.disk.clone(), bytes: self.disk_bytes, path, read_only }
    }

    /// What envd is told when a VM starts from this. The clock and the randomness are added later.
    pub fn identity(&self, sandbox_id: &str, access_token: &str) -> Init {
        let mount = |drive: &Drive| Mount { path: drive.path.clone(), read_only: drive.read_only };
        Init {
            sandbox_id: sandbox_id.to_owned(),
            access_token: access_token.to_owned(),
            env: self.defaults.env.clone(),
            user: self.defaults.user.clone(),
            workdir: self.defaults.workdir.clone(),
            init: self.defaults.init.clone(),
            mounts: self.drives.iter().map(mount).collect(),
            ..Init::default()
        }
    }

    pub fn layers(&self) -> Vec<LayerId> {
        let memory = self.memory.iter().flat_map(|memory| &memory.chain.layers);
        self.disks().flat_map(|disk| &disk.layers).chain(memory).copied().collect()
    }

    /// Those that it runs on, and those that its changes are told against. A merge may have taken
    /// the latter out of its chain.
    pub fn kept_layers(&self) -> Vec<LayerId> {
        let merged = self.origin.iter().filter(|layer| !self.disk.layers.contains(layer));
        self.layers().into_iter().chain(merged.copied()).collect()
    }

    /// The layers of the disk that its sandbox started from.
    pub fn origin(&self) -> &[LayerId] {
        if self.origin.is_empty() { &self.disk.layers[..self.disk.base] } else { &self.origin }
    }

    pub fn with_origin(&self, layers: &[LayerId]) -> Self {
        let is_base = *layers == self.disk.layers[..self.disk.base];
        let origin = if is_base { Vec::new() } else { layers.to_vec() };
        Self { origin, ..self.clone() }
    }

    /// The root disk, then the drives.
    pub fn disks(&self) -> impl Iterator<Item = &Chain> {
        [&self.disk].into_iter().chain(self.drives.iter().map(|drive| &drive.chain))
    }

    pub fn disks_mut(&mut self) -> impl Iterator<Item = &mut Chain> {
        [&mut self.disk].into_iter().chain(self.drives.iter_mut().map(|drive| &mut drive.chain))
    }
}

/// A snapshot as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Portable {
    pub manifest: Manifest,
    /// In base64.
    state: String,
}

impl Portable {
    pub fn new(manifest: Manifest, state: &[u8]) -> Self {
        Self { manifest, state: BASE64_STANDARD.encode(state) }
    }

    pub fn state(&self) -> Result<Vec<u8>> {
        BASE64_STANDARD.decode(&self.state).step("read a device state")
    }
}

/// A volume or an image, mounted in the guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drive {
    pub chain: Chain,
    pub bytes: u64,
    pub path: String,
    pub read_only: bool,
}

/// A stack of layers, bottom first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Chain {
    pub layers: Vec<LayerId>,
    /// How many of them came with the image's template. Many share those, so none is merged.
    pub base: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    pub chain: Chain,
    /// How many of the layers the VM had mapped as a file. Others probably map that file too.
    pub mapped: usize,
    pub runtime: Arc<Runtime>,
}

/// How commands run, unless they say otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Defaults {
    pub env: StringMap,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// The image's own init, if that is to run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub init: Option<String>,
    /// More words for the kernel's command line, at each boot.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub boot_args: String,
    /// For the operator's hooks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extension_params: Option<JsonMap>,
}

impl From<coppice_image::Config> for Defaults {
    fn from(coppice_image::Config { env, user, workdir, .. }: coppice_image::Config) -> Self {
        Self { env, user, workdir, ..Self::default() }
    }
}
