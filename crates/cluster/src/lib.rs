//! Several nodes as one: leases, placement, moves, and the way of a request to its node.
//! `docs/cluster.md` gives the rules that all keep.
//!
//! A [`Member`] is a node's side of the catalog: it answers who owns a sandbox, and commits records
//! under the node's lease. A [`ClusterNode`] acts on the node's sandboxes to keep that true. A
//! [`Front`] carries requests.

mod errand;
mod front;
mod hops;
mod member;
mod membership;
mod migrate;
mod node;
mod peers;
mod report;
mod socket;

pub use errand::{Errand, Task, refer};
pub use front::{Front, Route, RoutingError, origin};
pub use hops::{splice, strip_hop_headers};
pub use member::{Member, put_record};
pub use membership::{Joining, KEY_SETTING};
pub use migrate::{Migrated, migrate};
pub use node::ClusterNode;
pub use peers::Peers;
pub use report::Report;
pub use socket::Socket;
