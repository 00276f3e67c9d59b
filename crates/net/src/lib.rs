//! Network namespaces, NAT, DNS and egress policy for sandboxes.
//!
//! ```text
//! guest eth0 --- tap0 [ the sandbox's namespace: policy, DNS ] uplink --- cop<N> [ host: filter, NAT ]
//! ```
//!
//! Every guest has the same address, so a clone needs no renumbering. Nothing is routed inwards:
//! the node reaches a guest with a socket made inside its namespace. Namespaces have no name and
//! no mount, so the kernel removes each, with its devices, when its VMM and the node let go of it.

mod closed;
mod dns;
mod dns_message;
mod firewall;
mod forwarding;
mod gate;
mod guard;
mod intercept;
mod namespace;
mod netlink;
mod network;
mod nftables;
mod peers;
mod policy;
mod refusals;
mod subnet;

pub use closed::{Range, kubernetes_services};
pub use dns::{host_resolvers, parse_resolver};
pub use gate::{Greeting, read_greeting};
pub use guard::Attached;
pub use intercept::{Bars, Destination, Gateway, Route, Serving, Unreachable};
pub use namespace::{Namespace, TAP, TAP_GROUP};
pub use network::{Config, DEFAULT_CONNECTIONS, Network};
pub use peers::Membership;
pub use policy::{Opening, Policy, canonical, is_host_name};
pub use subnet::Subnet;

use std::io;

/// What `coppice-fuzz` calls.
#[doc(hidden)]
pub mod fuzzing {
    pub use simple_dns::{RCODE, TYPE};

    pub use crate::dns_message::{Query, addresses_in, new_query};
    pub use crate::gate::{Greeting, headers_start, parse_greeting};
    pub use crate::policy::{canonical, is_host_name};
    pub use crate::refusals::{destination, packet};

    pub fn allows_name(policy: &crate::Policy, name: &str) -> bool {
        policy.allows_name(name)
    }
}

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
