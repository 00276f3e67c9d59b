//! Fuzz targets for the parsers of outside input, and their seeds.
//!
//! Each module has `run`, which returns whether the parser accepted an input and panics if it broke
//! an invariant, and `seeds`, which makes valid inputs.
//! `docs/fuzzing.md` says how to run them.

pub mod connect;
pub mod copy_tar;
pub mod disk_diff;
pub mod dns;
pub mod greeting;
pub mod image_layer;
pub mod image_tar;
pub mod layer;
pub mod names;
pub mod package_index;
pub mod packet_log;
pub mod recording_tar;
pub mod request;
mod tars;
pub mod writable_log;
