//! Several nodes as one: leases, placement, moves, and the way of a request to its node.
//! `docs/cluster.md` gives the rules that all keep.
//!
//! A [`Member`] is a node's side of the catalog: it answers who owns a sandbox, and commits records
//! under the node's lease. A [`ClusterNode`] acts on the node's sandboxes to keep that true. A
//! [`Front`] carries requests.

mod front;
mod hops;
mod member;
mod membership;
mod migrate;
mod node;
mod report;
mod routed;
mod socket;

pub use front::{Front, Route, RoutingError, origin};
pub use hops::{splice, strip_hop_headers};
pub use member::{Member, Peers, put_record};
pub use membership::{Joining, KEY_SETTING, check_operator_key};
pub use migrate::{Migrated, migrate};
pub use node::ClusterNode;
pub use report::Report;
pub use routed::{Routed, Task, refer};
pub use socket::Socket;
