//! What a host's VMs are made from.

use std::path::Path;
use std::sync::Arc;

use coppice_blockd::{Blockd, Rate};
use coppice_model::{Context, Result};
use coppice_net::Network;
use coppice_store::{DataDir, Store};
use coppice_tasks::Tasks;
use coppice_vmm::{Cgroups, Jailer, keeps_holes};

use crate::capacity::Capacity;
use crate::empty::EmptyLayers;
use crate::host::Host;
use crate::page_cache::UncachedViews;

pub struct Launcher {
    pub host: Host,
    pub blockd: Blockd,
    /// Absent for a node that only builds templates, and leaves the host's network alone.
    pub network: Option<Arc<Network>>,
    pub jailer: Arc<Jailer>,
    /// Of each disk.
    pub disk_rate: Rate,
    pub empties: EmptyLayers,
    pub uncached_views: UncachedViews,
    pub capacity: Arc<Capacity>,
    pub store: Arc<Store>,
    pub tasks: Arc<Tasks>,
}

impl Launcher {
    pub(crate) fn network(&self) -> Result<&Arc<Network>> {
        self.network.as_ref().ok_or("the node has no network").step("run a VM")
    }
}

/// What a data folder's VMs are confined by, with their cgroups under `cgroup`.
pub fn jailer(folder: &DataDir, cgroup: &Path) -> Result<Jailer> {
    let scratch = folder.scratch();
    let clear = || {
        std::fs::create_dir_all(&scratch)?;
        std::fs::read_dir(&scratch)?.try_for_each(|entry| std::fs::remove_file(entry?.path()))
    };
    let scratch = (clear().is_ok() && keeps_holes(&scratch)).then_some(scratch);
    let cgroups = Cgroups::open(cgroup, &folder.identity.replace(':', "-"))
        .inspect_err(|error| tracing::warn!(%error, "VMs get no cgroups, and so no limits"));
    Jailer::new(folder.identity.clone(), cgroups.ok(), scratch).step("start the spawner")
}
