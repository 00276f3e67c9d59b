//! Turns a snapshot into what a VMM needs: a disk, memory, and a description of its launch.

use std::sync::Arc;

use coppice_blockd::{Disk, View};
use coppice_layers::{LayerDir, Stack};
use coppice_model::{Chain, Manifest, Memory, Result, ids};
use coppice_net::Attached;
use coppice_store::Snapshot;
use coppice_tasks::{Steps, blocking};
use coppice_vmm::{IdleVmm, Launch, Start};

use crate::instance::Mode;
use crate::launcher::Launcher;

/// Turns off the timers that wake an idle guest. The kernel passes `COPPICE_QUIET` on to envd.
const QUIET_ARGS: &str = "nowatchdog tsc=nowatchdog psi=0 sysctl.vm.compaction_proactiveness=0 \
    sysctl.vm.stat_interval=30 COPPICE_QUIET=1";

/// A new memory view is cached by the host once more, and starts cold. So up to this much changed
/// memory is instead written into a VM that maps the view it had before.
const MAX_PRIVATE_DELTA: u64 = 64 << 20;
/// The same for several copies together, which can share the cost of a new view.
const MAX_REPEATED_DELTA: u64 = 16 << 20;

/// Where a VM is to run.
pub(crate) struct VmSlot {
    pub(crate) network: Attached,
    /// Absent if its engine cannot wait for a VM, or the slot is only a namespace.
    pub(crate) vmm: Option<IdleVmm>,
    /// It already has the snapshot's layers. Its name is the VM's.
    pub(crate) disk: Option<Disk>,
    /// What a hook has added to the kernel's command line, for this boot alone.
    pub(crate) boot_args: String,
}

impl From<Attached> for VmSlot {
    fn from(network: Attached) -> Self {
        Self { network, vmm: None, disk: None, boot_args: String::new() }
    }
}

pub(crate) enum Vmm {
    Waiting(IdleVmm),
    New(Launch),
}

pub(crate) struct Parts {
    pub(crate) vmm: Vmm,
    pub(crate) start: Start,
    pub(crate) disks: Vec<Disk>,
    pub(crate) view: Option<View>,
    pub(crate) network: Attached,
    pub(crate) manifest: Manifest,
}

impl Parts {
    pub async fn gather(
        launcher: &Launcher,
        sandbox_id: &str,
        snapshot: &Snapshot,
        mode: Mode,
        VmSlot { network, vmm, disk, boot_args }: VmSlot,
        steps: &mut Steps,
    ) -> Result<Self> {
        let mut manifest = snapshot.manifest.clone();
        let (mut name, mut disks) = (format!("{sandbox_id}-{}", &ids::id()[..8]), Vec::new());
        if let Some(disk) = disk {
            tracing::info!(sandbox = sandbox_id, vm = disk.name(), "takes a spare");
            name = disk.name().to_owned();
            disks.push(disk);
        }
        let attach = async {
            for (index, disk) in snapshot.manifest.disks().enumerate().skip(disks.len()) {
                let (name, rate) = (disk_name(&name, index), launcher.disk_rate);
                disks.push(launcher.blockd.attach_at(&name, &disk.layers, rate).await?);
            }
            steps.done("disk")
        };
        let ((), (memory, view, start)) =
            tokio::try_join!(attach, memory_of(launcher, &name, snapshot, mode, &boot_args))?;
        steps.done("memory")?;

        let launch = || Launch {
            id: name,
            engine: memory.runtime.engine,
            program: launcher.host.program(&memory.runtime),
            machine: manifest.machine,
            baseline: memory.runtime.cpu.baseline,
            confinement: launcher.jailer.clone(),
            network: network.namespace.clone(),
            disks: disks.iter().map(|disk| disk.path().to_owned()).collect(),
        };
        let vmm = vmm.map_or_else(|| Vmm::New(launch()), Vmm::Waiting);
        manifest.memory = Some(memory);
        Ok(Self { vmm, start, disks, view, network, manifest })
    }
}

/// The memory that a VM has at first, the view that it maps, and how it starts.
async fn memory_of(
    launcher: &Launcher,
    name: &str,
    snapshot: &Snapshot,
    mode: Mode,
    boot_args: &str,
) -> Result<(Memory, Option<View>, Start)> {
    let Some(mut memory) = mode.memory_of(snapshot).cloned() else {
        let runtime = launcher.host.runtime.clone();
        let memory = Memory { chain: Chain::default(), mapped: 0, runtime };
        let args = [QUIET_ARGS, &snapshot.manifest.defaults.boot_args, boot_args].join(" ");
        return Ok((memory, None, launcher.host.boot(args)));
    };
    let delta = private_delta(&launcher.store.dir, &mut memory, mode).await?;
    let view = launcher.blockd.view(name, &memory.chain.layers[..memory.mapped]).await?;
    let state = snapshot.state.clone();
    let start = Start::Restore { state, memory: view.path().to_owned(), delta };
    Ok((memory, Some(view), start))
}

/// What the block daemon knows a VM's disk by. The root disk is number 0.
pub fn disk_name(vm: &str, index: usize) -> String {
    if index == 0 { vm.to_owned() } else { format!("{vm}-{index}") }
}

/// Decides how many of the layers are mapped as a view, and returns the stack of the others.
async fn private_delta(
    dir: &LayerDir,
    memory: &mut Memory,
    mode: Mode,
) -> Result<Option<Arc<Stack>>> {
    let all = memory.chain.layers.len();
    if let (Mode::Copies(copies), true) = (mode, (1..all).contains(&memory.mapped)) {
        let (dir, above) = (dir.clone(), memory.chain.layers[memory.mapped..].to_vec());
        let delta = blocking(move || dir.stack(&above)).await?;
        let bytes: u64 = delta.extents().map(|extent| extent.len).sum();
        let most = if copies == 1 { MAX_PRIVATE_DELTA } else { MAX_REPEATED_DELTA };
        if bytes * u64::from(copies) <= most {
            return Ok(Some(Arc::new(delta)));
        }
    }
    memory.mapped = all;
    Ok(None)
}
