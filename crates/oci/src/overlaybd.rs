//! What a manifest says of overlaybd layers.

use crate::blob::MAX_UNPACKED;
use crate::error::{Error, Result};
use crate::manifest::{Descriptor, Manifest};

pub const ANNOTATIONS: &str = "containerd.io/snapshot/overlaybd/";

impl Descriptor {
    pub fn overlaybd(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(&format!("{ANNOTATIONS}{key}"))?)
    }

    pub fn is_overlaybd(&self) -> bool {
        let mut keys = self.annotations.iter().flat_map(|all| all.keys());
        keys.any(|key| key.starts_with(ANNOTATIONS)) || self.media_type.contains(".overlaybd.")
    }

    fn check_overlaybd(&self) -> Result<()> {
        let is_turbo = self.overlaybd("version").is_some_and(|it| it.contains(['-']))
            || self.overlaybd("turbo-oci/target-digest").is_some()
            || self.overlaybd("fastoci/target-digest").is_some();
        let problem = match self.overlaybd("blob-fs-type") {
            _ if !self.is_overlaybd() => "it mixes overlaybd layers with plain ones".into(),
            _ if is_turbo => "turboOCI is not supported; use the plain OCI image".into(),
            _ if !(1..=MAX_UNPACKED).contains(&self.size) => {
                "a layer has an impossible size".into()
            }
            Some(kind) if !matches!(kind, "" | "ext4") => format!("it holds {kind:.20}, not ext4"),
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("the overlaybd image cannot be used: {problem}")))
    }
}

impl Manifest {
    pub fn is_overlaybd(&self) -> bool {
        self.layers.iter().any(Descriptor::is_overlaybd)
    }

    /// Without upstream's prefetch trace, which is no disk layer.
    pub fn disk_layers(&self) -> Result<Vec<&Descriptor>> {
        let layers = self.layers.iter().filter(|it| it.overlaybd("acceleration-layer").is_none());
        let layers: Vec<_> = layers.collect();
        layers.iter().try_for_each(|layer| layer.check_overlaybd())?;
        let none = || Error::invalid("the overlaybd image has no disk layer");
        (!layers.is_empty()).then_some(layers).ok_or_else(none)
    }
}
