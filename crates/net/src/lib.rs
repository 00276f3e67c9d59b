//! Network namespaces, NAT and DNS for sandboxes.
//!
//! ```text
//! guest eth0 --- tap0 [ the sandbox's namespace: NAT, DNS ] uplink --- cop<N> [ host: filter, NAT ]
//! ```
//!
//! Every guest has the same address, so a clone needs no renumbering. Nothing is routed inwards:
//! the node reaches a guest with a socket made inside its namespace. Namespaces have no name and
//! no mount, so the kernel removes each, with its devices, when its VMM and the node let go of it.

mod dns;
mod firewall;
mod namespace;
mod netlink;
mod network;
mod subnet;

pub use dns::{host_resolvers, parse_resolver};
pub use namespace::{Namespace, TAP, TAP_GROUP};
pub use network::{Attached, Config, Network};
pub use subnet::Subnet;

use std::io;

/// A step that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}")]
pub struct Error {
    step: &'static str,
    source: io::Error,
}

trait Step<T> {
    fn step(self, step: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error { step, source: source.into() })
    }
}
