//! A namespace, a blank disk and a VMM with no VM, for any restore of one size.

use std::hash::Hash;
use std::path::PathBuf;
use std::sync::Arc;

use coppice_blockd::Disk;
use coppice_model::{Result, ids};
use coppice_net::{Attached, Policy};
use coppice_store::Snapshot;
use coppice_vmm::{IdleVmm, Launch, Machine};
use futures_util::FutureExt;

use super::stock::Item;
use crate::empty::Empty;
use crate::launcher::Launcher;
use crate::parts::VmSlot;

/// All that a spare settles. The size of a jail and its limits follow from it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    machine: Machine,
    device_bytes: u64,
    program: PathBuf,
}

impl Shape {
    /// `None` if no spare can restore `snapshot`.
    pub fn of(launcher: &Launcher, Snapshot { manifest, .. }: &Snapshot) -> Option<Self> {
        let runtime = &manifest.memory.as_ref()?.runtime;
        (manifest.drives.is_empty() && launcher.host.misfit(runtime).is_none()).then(|| Self {
            machine: manifest.machine,
            device_bytes: manifest.device_bytes(),
            program: launcher.host.program(runtime),
        })
    }
}

pub struct Spare {
    vmm: Option<IdleVmm>,
    /// It is on an empty layer, so that no cache can hold anything of another sandbox.
    disk: Disk,
    _empty: Arc<Empty>,
    network: Attached,
}

impl Spare {
    /// Whether its VMM and its disk have lasted.
    pub(crate) fn is_whole(&self) -> bool {
        let exited = self.vmm.as_ref().and_then(|vmm| vmm.exited().now_or_never());
        exited.is_none() && self.disk.lost().now_or_never().is_none()
    }

    pub(crate) async fn into_slot(self, policy: Policy, snapshot: &Snapshot) -> Result<VmSlot> {
        let Self { vmm, mut disk, mut network, _empty } = self;
        network.enforce(policy).await?;
        disk.restack(&snapshot.manifest.disk.layers).await?;
        Ok(VmSlot { vmm, disk: Some(disk), ..network.into() })
    }

    /// Ends all the rest.
    pub(crate) async fn into_network(self) -> Attached {
        if let Some(vmm) = self.vmm {
            vmm.kill().await;
        }
        // Nothing was written to it, and the next run of the node releases what is left.
        let _ = self.disk.detach().await;
        self.network
    }
}

impl Item for Spare {
    const NAME: &str = "spare";
    type Spec = Shape;
    type Kind = Shape;

    fn kind(shape: &Shape) -> Shape {
        shape.clone()
    }

    async fn make(launcher: &Arc<Launcher>, shape: &Shape) -> Result<Self> {
        let (id, engine) = (format!("spare-{}", ids::id()), launcher.host.engine());
        let network = launcher.network()?.make().await?;
        let empty = launcher.empties.get(&launcher.store, shape.device_bytes).await?;
        let disk = launcher.blockd.attach_at(&id, &empty.layers, launcher.disk_rate).await?;
        let launch = Launch {
            id,
            engine,
            program: shape.program.clone(),
            machine: shape.machine,
            baseline: None,
            confinement: launcher.jailer.clone(),
            network: network.namespace.clone(),
            disks: vec![disk.path().to_owned()],
        };
        let vmm = if engine.can_wait() { Some(IdleVmm::new(launch).await?) } else { None };
        Ok(Self { vmm, disk, _empty: empty, network })
    }

    async fn end(self) {
        self.into_network().await;
    }
}
