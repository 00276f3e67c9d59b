//! OCI images as files and documents: names, manifests, layers' bytes and credentials.
//!
//! Clients use this too, so it needs nothing of Linux. `coppice-image` turns images into disks.

pub mod blob;
pub mod credentials;
pub mod digest;
pub mod error;
pub mod local;
pub mod manifest;
pub mod overlaybd;
pub mod reference;
pub mod stream;

pub use coppice_protocol::images::Config;
