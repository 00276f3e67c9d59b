//! The egress gateway: it ends a guest's TLS, and decides what becomes of each request.
//!
//! ```text
//! guest -> gateway (TLS, or a tunnel) -> connection -> rules -+-> replay
//!                                                             +-> record -> packages -> upstream
//! ```
//!
//! A node has one [`Gateways`], which makes a gateway for each sandbox or build that needs one.
//! Everything that a guest or an upstream server sends is untrusted. `docs/egress.md` and
//! `docs/replay.md` say what users get.

mod authority;
mod buffers;
mod connection;
mod content;
mod credentials;
mod dial;
mod drain;
mod evidence;
mod gateway;
mod mask;
mod message;
mod packages;
mod proxy;
mod recording;
mod rules;
mod secrets;
mod service;
mod socket;
mod spool;
mod tunnel;
mod upstream;

pub use packages::AptSnapshot;
pub use recording::Recordings;
pub use secrets::Secrets;
pub use service::{Client, Config, Gateways, visible};

/// What `coppice-fuzz` calls.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::credentials::redact;
    pub use crate::mask::Mask;
    pub use crate::message::plain_path;
    pub use crate::packages::{Index, PackageFile, filter};
    pub use crate::recording::{canonical_body, read_archive};
}
