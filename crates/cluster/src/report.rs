//! What nodes tell each other of themselves.

use std::sync::Arc;

use coppice_model::Runtime;
use coppice_orchestrator::{Sandboxes, Services};
use coppice_protocol::cluster::{Member, NodeState};
use coppice_protocol::memory::NodeMemory;
use serde::{Deserialize, Serialize};

/// What a node tells the others each time that it renews its lease. Nodes of different releases
/// read it, so fields may be added, with a default, but not changed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub url: Option<String>,
    pub certificate: Option<String>,
    pub runtime: Arc<Runtime>,
    pub cores: u32,
    pub memory: NodeMemory,
    pub paused: u32,
    pub starting: u32,
    /// Hashes of the templates and images that it has started lately.
    pub warm: Vec<u32>,
}

impl Report {
    /// All but how the node is reached, and what it has started.
    pub fn of(sandboxes: &Sandboxes) -> Self {
        let Services { capacity, hypervisor, table, tasks, .. } = &*sandboxes.services;
        let count = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            url: None,
            certificate: None,
            runtime: hypervisor.host().runtime.clone(),
            cores: count(tasks.cores),
            memory: sandboxes.memory(),
            paused: count(table.paused_count()),
            starting: capacity.gate.inside(),
            warm: Vec::new(),
        }
    }

    pub fn into_member(self, node_id: String, state: NodeState) -> Member {
        let Self { version, url, runtime, cores, memory, paused, starting, .. } = self;
        Member {
            node_id,
            state,
            url,
            version,
            engine: runtime.engine.to_string(),
            cpu_count: cores,
            cpu_model: runtime.cpu.model.clone(),
            cpu_baseline: runtime.cpu.baseline.map(|it| it.to_string()),
            running: memory.awake + memory.hibernated,
            paused,
            starting,
            memory,
        }
    }
}
