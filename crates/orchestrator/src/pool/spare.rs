//! A namespace, a blank disk and a VMM with no VM, for any restore of one size.

use std::path::PathBuf;

use coppice_net::{Attached, Policy};
use coppice_vmm::{Confinement, Launch, Machine, Vacant};
use futures_util::FutureExt;

use super::blank::Blank;
use super::shelves::Item;
use crate::error::Result;
use crate::ids;
use crate::node::Node;
use crate::parts::Berth;
use crate::store::Snapshot;

/// All that a spare settles. The size of a jail and its limits follow from it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    machine: Machine,
    disk_bytes: u64,
    program: PathBuf,
}

impl Shape {
    /// `None` if no spare can restore `snapshot`.
    pub(crate) fn of(node: &Node, Snapshot { manifest, .. }: &Snapshot) -> Option<Self> {
        let runtime = &manifest.memory.as_ref()?.runtime;
        (manifest.drives.is_empty() && node.host.misfit(runtime).is_none()).then(|| Self {
            machine: manifest.machine,
            disk_bytes: manifest.disk_bytes,
            program: node.host.program(runtime),
        })
    }
}

pub(crate) struct Spare {
    vmm: Option<Vacant>,
    blank: Blank,
    network: Attached,
}

impl Spare {
    /// Whether its VMM and its disk have lasted.
    pub(crate) fn is_whole(&self) -> bool {
        let exited = self.vmm.as_ref().and_then(|vmm| vmm.exited().now_or_never());
        exited.is_none() && self.blank.disk.lost().now_or_never().is_none()
    }

    pub(crate) async fn under(self, policy: Policy) -> Result<Berth> {
        let Self { vmm, blank, mut network } = self;
        network.enforce(policy).await?;
        Ok(Berth { network, vmm, disk: Some(blank) })
    }

    /// Ends all the rest.
    pub(crate) async fn into_network(self) -> Attached {
        if let Some(vmm) = self.vmm {
            vmm.kill().await;
        }
        // Nothing was written to it, and the next run of the node releases what is left.
        let _ = self.blank.disk.detach().await;
        self.network
    }
}

impl Item for Spare {
    const NAME: &str = "spare";
    type Order = Shape;
    type Kind = Shape;

    fn kind(shape: &Shape) -> Shape {
        shape.clone()
    }

    async fn make(node: &Node, shape: &Shape) -> Result<Self> {
        let (id, engine) = (format!("spare-{}", ids::id()), node.host.engine());
        let network = node.network()?.make().await?;
        let blank = Blank::new(node, &id, shape.disk_bytes).await?;
        let launch = Launch {
            id,
            engine,
            program: shape.program.clone(),
            machine: shape.machine,
            baseline: None,
            confinement: Confinement::Jail(node.jailer.clone()),
            network: network.namespace.clone(),
            disks: vec![blank.disk.path().to_owned()],
        };
        let vmm = if engine.can_wait() { Some(Vacant::new(launch).await?) } else { None };
        Ok(Self { vmm, blank, network })
    }

    async fn end(self, _: &Node) {
        self.into_network().await;
    }
}
