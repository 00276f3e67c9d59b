//! The nodes of a cluster. All of this is Coppice's own.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::memory::NodeMemory;

/// In a request, the node that should answer it. In an answer, the node that did.
pub const NODE_HEADER: &str = "x-coppice-node";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Ready,
    /// It takes no new sandboxes.
    Draining,
    /// Its lease is over.
    Away,
}

/// `GET /nodes/{id}`, and each entry of `GET /nodes`. It is what the node said last.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    #[serde(rename = "nodeID")]
    pub node_id: String,
    pub state: NodeState,
    pub url: Option<String>,
    pub version: String,
    pub engine: String,
    pub cpu_count: u32,
    pub cpu_model: String,
    pub cpu_baseline: Option<String>,
    pub running: u32,
    pub paused: u32,
    pub starting: u32,
    pub memory: NodeMemory,
}

/// `POST /nodes/{id}/drain`; 200 with a [`crate::api::Drained`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    /// Let running sandboxes finish, in place of moving them.
    #[serde(default)]
    pub wait: bool,
    /// How long the node has until its host ends it. What cannot be moved in that time is paused to
    /// the node's own disk.
    #[serde(rename = "graceSeconds", skip_serializing_if = "Option::is_none")]
    pub grace_seconds: Option<u32>,
}
