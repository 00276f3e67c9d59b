//! A node's memory, and what its governor does about it. All of this is Coppice's own.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The strongest measure in force. Each includes those before it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Pressure {
    #[default]
    None,
    Reclaim,
    Balloon,
    Hibernate,
    Hold,
    Brake,
}

/// When idle sandboxes hibernate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hibernate {
    Never,
    Pressure,
    Always,
}

impl std::str::FromStr for Hibernate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_value(text.to_lowercase().into())
            .map_err(|_| "expected never, pressure or always")
    }
}

/// `GET /node/memory`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct NodeMemory {
    /// Of the host, or of a cgroup that has less left.
    #[serde(rename = "totalMiB")]
    pub total_mib: u32,
    #[serde(rename = "availableMiB")]
    pub available_mib: u32,
    /// The sizes of all running sandboxes together.
    #[serde(rename = "allocatedMiB")]
    pub allocated_mib: u64,
    pub pressure: Pressure,
    /// Running sandboxes that have a VM, and those that have none.
    pub awake: u32,
    pub hibernated: u32,
    /// Starts that are held back.
    pub waiting: u32,
    /// VMs that wait in the pool.
    pub warm: u32,
    /// Namespaces with a disk and, on Firecracker, a VMM, that wait for a restore.
    pub spares: u32,
}
