//! What only a cluster's catalog has. Every time limit goes by the database's clock.

mod import;
mod layers;
mod nodes;
mod tenure;

pub use nodes::{Lease, NodeRow};
pub use tenure::{Held, Labelled, Search};
