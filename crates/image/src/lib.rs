//! Turns OCI images into disk layers.
//!
//! Each layer of an image is applied to its parent's ext4 file system, and the blocks that change
//! are sealed as one disk layer. Its ID follows from the image layer's chain ID, so images with a
//! common base share it. Nothing is mounted, and nothing from the image is run.
//!
//! The layers of an overlaybd image need no conversion, and are not downloaded: see [`Remote`].

mod access;
mod archive;
mod auth;
mod blob;
mod convert;
mod credentials;
mod digest;
mod disk;
mod download;
mod error;
mod fetcher;
mod local;
mod manifest;
mod overlaybd;
mod pull;
mod push;
mod reference;
mod registry;
mod remote;
mod retry;
mod sparse;
mod stream;
mod unpack;

use std::collections::BTreeMap;

use coppice_layers::LayerId;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

pub use access::{Access, Mirror, read_certificates};
pub use convert::empty;
pub use credentials::{Credentials, docker_credentials};
pub use disk::{add_files, count_converted, grow};
pub use error::{Error, ErrorKind};
pub use fetcher::download;
pub use local::LocalImage;
pub use pull::{pull, resolve};
pub use push::push;
pub use reference::full_name;
pub use remote::{Connections, Remote, RemoteBlob};
pub use stream::import;

/// What `coppice-fuzz` calls.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::archive::Archive;
    pub use crate::blob::{Budget, MAX_UNPACKED};
    pub use crate::unpack::unpack;
}

/// How an image asks for its programs to be run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// What runs a Dockerfile's `RUN`, if the image names its own.
    pub shell: Vec<String>,
    /// Its `ONBUILD` instructions.
    pub on_build: Vec<String>,
    /// Its `HEALTHCHECK`, as Docker stores it: `CMD`, `CMD-SHELL` or `NONE`, then the command.
    pub healthcheck: Vec<String>,
}

/// An image as a disk. Its file system is nearly full: see [`grow`].
#[derive(Clone, Debug)]
pub struct Converted {
    /// Bottom first.
    pub layers: Vec<LayerId>,
    pub config: Config,
    /// Those of the layers that are still in their registry.
    pub remote: Vec<(LayerId, Remote)>,
    /// Of its index or manifest, if it came from a registry.
    pub digest: Option<String>,
}

/// Follows a conversion.
pub trait Observer: Send + Sync {
    /// Called before a layer is looked up or written. The caller pins it against collection, and
    /// frees it if the conversion fails.
    fn claim(&self, layer: LayerId);
    /// Waits until no other pull is at this layer. The turn ends when the result is dropped.
    fn turn(&self, _layer: LayerId) -> BoxFuture<'_, Box<dyn Send>> {
        Box::pin(async { Box::new(()) as _ })
    }
    /// Whether the caller has supplied this layer's content before.
    fn has_shown(&self, _layer: LayerId) -> bool {
        false
    }
    /// `done` of the `total` bytes of `step` have been read.
    fn progress(&self, step: &str, done: u64, total: u64);
}
