//! What sandboxes start from: images, templates, builds and volumes.
//!
//! Each part uses only those before it: the cache, images, templates, the booter, and then volumes
//! and builds. [`Library`] wires them together, and has the operations that span several.

mod boot;
mod builds;
mod cache;
mod config;
mod diff;
mod generic;
mod images;
mod library;
mod network;
mod origin;
mod pull;
mod push;
mod templates;
mod volumes;

pub use config::Config;
pub use coppice_catalog::Filter;
pub use diff::Differences;
pub use images::{Progress, Source};
pub use library::Library;
pub use origin::{Origin, StartFrom};
pub use push::Pushed;
pub use templates::{Made, Template};
pub use volumes::{Hold, Volume, Volumes};
