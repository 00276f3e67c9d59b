//! A typed client for a Coppice node ([`Client`]) and for the envd of a sandbox ([`Envd`]).

mod builds;
mod containers;
mod control;
mod duplex;
mod envd;
mod error;
mod forward;
mod lines;
mod main_process;
mod pull;
mod recordings;
mod records;
mod storage;
mod transport;

pub use control::{Client, SandboxFilter, SnapshotFilter, metadata_query};
pub use envd::{Command, Download, Envd, Finished, Process, ProcessEvent};
pub use error::{Error, Result};
pub use lines::Lines;
pub use records::Chunks;
pub use reqwest::Body;
