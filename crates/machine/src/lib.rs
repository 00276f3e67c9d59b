//! One VM and its parts: its start, its capture, its end, the link to its envd, and the pools.
//!
//! There is one way to start a VM from a snapshot ([`Hypervisor::start`]), and one way to make a
//! snapshot of a VM ([`Instance::capture`]). The crates above know VMs only by those two traits,
//! which the simulation implements too.

mod adopt;
mod capacity;
mod condition;
mod empty;
mod events;
mod exec;
mod fold;
mod gate;
pub mod guest;
mod host;
mod hypervisor;
mod instance;
mod launcher;
mod link;
mod local;
mod microvm;
mod page_cache;
mod parts;
mod pool;
mod queue;

pub use capacity::{Capacity, DiskReading};
pub use condition::{Condition, Loss};
pub use events::Observer;
pub use exec::{Command, Shell, in_memory};
pub use gate::Pass;
pub use guest::Flush;
pub use host::Host;
pub use hypervisor::{
    Adopted, Hypervisor, Lost, OnNamespace, PolicyOf, Source, Start, Warm, WarmSpec,
};
pub use instance::{Instance, Keep, Mode, Then, Uncache};
pub use launcher::{Launcher, jailer};
pub use link::{Body, Duplex, Link, LinkError, Ports, Visit};
pub use local::LocalHypervisor;
pub use page_cache::uncache_saved;
pub use parts::disk_name;

pub use queue::Ticket;
