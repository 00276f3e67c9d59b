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
mod convert;
mod disk;
mod download;
mod fetcher;
mod overlaybd;
mod pull;
mod push;
mod registry;
mod remote;
mod retry;
mod sparse;
mod stream;
mod unpack;

use coppice_layers::LayerId;
use coppice_oci::{blob, credentials, digest, error, local, manifest, reference};
use futures_util::future::BoxFuture;

pub use access::{Access, Mirror};
pub use convert::empty;
pub use coppice_oci::Config;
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
