//! What the node's other crates agree on: records, manifests, IDs, errors, and the states of a
//! sandbox with their legal transitions. Nothing here waits, or touches a file.

pub mod boot_args;
pub mod clock;
mod error;
pub mod ids;
pub mod labels;
mod manifest;
mod record;
mod reference;
mod runtime;
mod selection;
mod size;
mod state;
pub mod traffic;

pub use error::{Context, Elsewhere, Error, Result};
pub use manifest::{Chain, Defaults, Drive, Manifest, Memory, Portable, Version};
pub use record::{
    Checkpoint, Egress, ForkBatch, Idempotency, Ingress, Lifecycle, Mounted, OpenTurn, Record,
};
pub use reference::Reference;
pub use runtime::Runtime;
pub use selection::{Page, Position, Selection};
pub use size::{Size, Wanted, host_mib};
pub use state::{Phase, State, Transition};

/// Owns what the node's own key makes.
pub const OPERATOR: &str = "default";
