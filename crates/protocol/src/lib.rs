//! Wire types and IDs, shared by host, guest and client.

#[cfg(feature = "api")]
pub mod api;
#[cfg(feature = "api")]
pub mod builds;
#[cfg(feature = "api")]
pub mod cluster;
pub mod container;
pub mod control;
pub mod diff;
#[cfg(feature = "api")]
pub mod egress;
pub mod envd;
#[cfg(feature = "api")]
pub mod images;
#[cfg(feature = "api")]
pub mod keys;
#[cfg(feature = "api")]
pub mod memory;
#[cfg(feature = "api")]
pub mod networks;
pub mod paths;
#[cfg(feature = "api")]
pub mod ranges;
#[cfg(feature = "api")]
pub mod records;
#[cfg(feature = "api")]
pub mod storage;
#[cfg(feature = "api")]
pub mod templates;
#[cfg(feature = "api")]
pub mod volumes;
#[cfg(feature = "api")]
pub mod watching;

use std::error::Error;

/// An error and all its sources on one line, outermost first.
pub fn error_chain(error: &(dyn Error + 'static)) -> String {
    let messages = std::iter::successors(Some(error), |&error| error.source());
    messages.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
