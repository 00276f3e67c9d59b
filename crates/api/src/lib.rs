//! The HTTP API and the sandbox proxy, on one listener.

mod error;
mod extract;
mod listing;
mod new_sandbox;
mod proxy;
mod pull;
mod routes;
mod sandboxes;
mod server;
mod templates;
mod views;

pub use server::serve;

use std::sync::Arc;

use coppice_orchestrator::Node;
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;

/// Owns all that the node's one API key makes.
pub const OWNER: &str = "default";

#[derive(Clone)]
pub struct Api {
    pub node: Arc<Node>,
    pub key: Arc<str>,
    /// Cancelled to stop the server, also by the server itself after a drain.
    pub stop: CancellationToken,
}

fn same_secret(given: &[u8], secret: &str) -> bool {
    given.ct_eq(secret.as_bytes()).into()
}
