//! A node's sandboxes: one task for each, their admission, the governor, and their records.
//!
//! ```text
//! Sandboxes::create -> Admission::admit -> Services::start -> the sandbox's task
//!                                          (Hypervisor::start, Ownership::save)
//! ```
//!
//! Create, pause, resume, fork, snapshot and rollback are compositions of a start and a capture.
//! A sandbox's task runs them one after another. [`Node`] only wires the parts together.

mod admission;
mod governor;
mod history;
mod hooks;
mod keys;
mod node;
mod request;
mod sandbox;
mod sandboxes;
mod services;
mod table;

pub use coppice_catalog::HistoryFilter;
pub use governor::{Governor, Rules};
pub use history::{History, Transcript, Webhooks};
pub use hooks::Hooks;
pub use keys::Keys;
pub use node::{Config, Node};
pub use request::{Command, Resume};
pub use sandboxes::{Content, Create, Fork, Mount, OwnDefaults, Sandboxes};
pub use services::Services;
pub use table::{Lost, Status, Table};
