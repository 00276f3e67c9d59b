//! What clients say to envd, the daemon of a guest: Connect RPC in JSON, and a few plain routes.

pub mod connect;
pub mod files;
pub mod filesystem;
pub(crate) mod json;
pub mod process;

use serde::{Deserialize, Serialize};

/// The guest port on which envd serves clients.
pub const PORT: u16 = 49983;
/// The E2B envd release whose behaviour ours has. The SDKs turn features on by it.
pub const VERSION: &str = "0.6.13";
/// The header that carries a sandbox's access token.
pub const TOKEN_HEADER: &str = "x-access-token";

/// A message with no fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Empty {}

/// The answer to `GET /metrics`. Sizes are in bytes unless they say otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    /// Unix seconds.
    pub ts: i64,
    pub cpu_count: u32,
    /// Over all CPUs, since the previous reading.
    pub cpu_used_pct: f64,
    pub mem_total: u64,
    pub mem_used: u64,
    pub mem_cache: u64,
    pub mem_total_mib: u64,
    pub mem_used_mib: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}
