//! The HTTP API and the sandbox proxy, on the same listeners.

mod auth;
mod builds;
mod changes;
mod cluster;
mod containers;
mod dashboard;
mod error;
mod extract;
mod groups;
mod idempotency;
mod images;
mod listing;
mod metrics;
mod networks;
mod new_sandbox;
mod node;
mod openapi;
mod paging;
mod proxy;
mod recordings;
mod records;
mod routes;
mod rpc_stream;
mod sandboxes;
mod secrets;
mod server;
mod stall;
mod target;
mod templates;
mod tls;
mod traffic;
mod views;
mod volumes;

pub use cluster::serve_gateway;
pub use server::serve;
pub use tls::Tls;

use std::collections::BTreeMap;
use std::sync::Arc;

use coppice_model::Wanted;
use coppice_orchestrator::Node;
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub struct Api {
    pub node: Arc<Node>,
    /// The operator's.
    pub key: Arc<str>,
    pub options: Arc<Options>,
    /// Present in a cluster.
    pub cluster: Option<Cluster>,
    /// Cancelled to stop the server, also by the server itself after a drain.
    pub stop: CancellationToken,
}

#[derive(Clone)]
pub struct Cluster {
    pub front: Arc<coppice_cluster::Front>,
    pub node: Arc<coppice_cluster::ClusterNode>,
}

#[derive(Default)]
pub struct Options {
    /// What sandboxes' host names end in. It may have a port.
    pub domain: Option<String>,
    /// The metadata key that names an image to start in place of `base`.
    pub image_key: Option<String>,
    /// What the metadata key `size` may name.
    pub sizes: BTreeMap<String, Wanted>,
}

fn same_secret(given: &[u8], secret: &str) -> bool {
    given.ct_eq(secret.as_bytes()).into()
}
