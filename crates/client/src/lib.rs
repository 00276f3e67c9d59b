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
mod storage;
mod transport;

pub use control::{Client, SandboxFilter, SnapshotFilter};
pub use envd::{Command, Download, Envd, Finished, Process, ProcessEvent};
pub use error::{Error, Result};
pub use lines::Lines;
pub use reqwest::Body;
