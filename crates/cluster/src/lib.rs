//! Finds the node for a request, and carries the request there.
//!
//! Every node and every gateway has a [`Front`]. All that it knows is a cache: a node that gets a
//! request which is not its to answer does nothing, and says who might. A node never passes on what
//! a front has sent it, so no request goes round in circles.

mod directory;
mod errand;
mod front;
mod hops;
mod link;
mod peers;
mod placement;
mod replay;
mod socket;
mod view;

pub use errand::{Errand, Task, refer};
pub use front::{Front, Route};
pub use hops::{splice, strip_hop_headers};
pub use placement::origin;
pub use socket::Socket;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no node `{0:.64}`")]
    NoSuchNode(String),
    /// The same request may succeed later.
    #[error("{0}")]
    Unavailable(String),
    /// The node got the request and gave no answer, so it may have carried it out.
    #[error("the node {node} broke off: {cause}")]
    BrokeOff { node: String, cause: String },
    #[error(transparent)]
    Catalog(#[from] coppice_catalog::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
