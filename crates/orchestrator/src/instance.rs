//! A VM with all that it runs on, and the one way to start it from a snapshot.

use std::sync::Arc;
use std::time::Duration;

use coppice_blockd::{Disk, View};
use coppice_layers::{LayerDir, LayerId, Stack};
use coppice_net::Attached;
use coppice_protocol::control::Init;
use coppice_protocol::error_chain;
use coppice_vmm::{Confinement, Launch, Machine, Start, Vm};

use crate::error::{Context, Error, Result};
use crate::link::Link;
use crate::manifest::{Chain, Manifest, Memory};
use crate::node::Node;
use crate::store::{Pins, Snapshot};
use crate::{blocking, guest, ids};

/// A memory view is cached by the host once more, and starts cold. So up to this much changed
/// memory, over all copies, is instead written into VMs that map the view their source had.
const MAX_PRIVATE_DELTA: u64 = 64 << 20;

/// How long envd may take to answer. Both are generous, for emulation on a busy host.
const RESTORE_LIMIT: Duration = Duration::from_secs(120);
const BOOT_LIMIT: Duration = Duration::from_secs(300);

/// How a snapshot is to be started.
#[derive(Clone, Copy)]
pub(crate) enum Mode {
    /// Boot from its disk, even if it has memory.
    Boot,
    /// It is a template, so any number of VMs will map its memory.
    Shared,
    /// This many VMs start from it, and no more.
    Copies(u32),
}

/// Dropping it releases everything, in the order of the fields.
pub(crate) struct Instance {
    pub(crate) vm: Vm,
    pub(crate) disk: Disk,
    view: Option<(View, Pins)>,
    pub(crate) network: Attached,
    pub(crate) link: Arc<Link>,
    /// What the next capture builds on. It always has memory, perhaps of no layers.
    pub(crate) manifest: Manifest,
    pins: Pins,
}

impl Instance {
    /// Starts a VM, and returns once envd has taken `identity`.
    pub(crate) async fn start(
        node: &Node,
        snapshot: &Snapshot,
        mode: Mode,
        identity: Init,
        network: impl Future<Output = Result<Attached>>,
    ) -> Result<Self> {
        let mut manifest = snapshot.manifest.clone();
        let saved = manifest.memory.take().filter(|_| !matches!(mode, Mode::Boot));
        if let Some(reason) = saved.as_ref().and_then(|saved| node.host.misfit(&saved.runtime)) {
            return Err(Error::Conflict(format!(
                "the saved memory cannot be restored here: {reason}. Its disk is intact: ask \
                 again with `memory: false` (`--reboot` in the CLI) to boot from it"
            )));
        }
        // Boots take seconds, and must not hold up restores.
        let queue = if saved.is_some() { &node.restores } else { &node.boots };
        let _turn = queue.acquire().await.step("wait for a turn to start")?;
        let result = Self::launch(node, manifest, saved, snapshot, mode, identity, network).await;
        if matches!(result, Err(Error::Internal(_) | Error::Step { .. })) {
            // A VM that reads a damaged block only sees an I/O error, so find the real cause.
            let (dir, layers) = (node.store.dir.clone(), snapshot.manifest.layers());
            blocking(move || layers.iter().rev().try_for_each(|&layer| dir.verify(layer))).await?;
        }
        result
    }

    async fn launch(
        node: &Node,
        mut manifest: Manifest,
        saved: Option<Memory>,
        snapshot: &Snapshot,
        mode: Mode,
        identity: Init,
        network: impl Future<Output = Result<Attached>>,
    ) -> Result<Self> {
        let mut steps = node.steps("start");
        let name = format!("{}-{}", identity.sandbox_id, &ids::id()[..8]);
        let network = network.await?;
        steps.done("network")?;
        let disk = node.blockd.attach(&name, &manifest.disk.layers).await?;
        steps.done("disk")?;

        let (memory, view, start, limit) = match saved {
            Some(mut memory) => {
                let delta = private_delta(&node.store.dir, &mut memory, mode).await?;
                let mapped = &memory.chain.layers[..memory.mapped];
                let view = node.blockd.view(&name, mapped).await?;
                let (state, path) = (snapshot.state.clone(), view.path().to_owned());
                (memory, Some(view), Start::Restore { state, memory: path, delta }, RESTORE_LIMIT)
            }
            None => {
                manifest.machine = Machine::new(manifest.machine.cpus, manifest.machine.memory_mib);
                let runtime = node.host.runtime.clone();
                let memory = Memory { chain: Chain::default(), mapped: 0, runtime };
                (memory, None, node.host.boot(), BOOT_LIMIT)
            }
        };
        steps.done("memory")?;

        let launch = Launch {
            id: name,
            engine: memory.runtime.engine,
            program: node.host.program(&memory.runtime),
            machine: manifest.machine,
            confinement: Confinement::Jail { node: node.data_dir.identity.clone() },
            network: network.namespace.clone(),
            disk: disk.path().to_owned(),
            start,
        };
        manifest.memory = Some(memory);
        let instance = Self::new(node, Vm::launch(launch).await?, disk, view, network, manifest);
        steps.done("vm")?;

        let init = tokio::time::timeout(limit, guest::init(&instance.network.namespace, identity));
        tokio::select! {
            answer = init => answer.step("reach envd in the guest")?.step("initialise the guest")?,
            reason = instance.lost() => return Err(reason).step("start the guest"),
        }
        steps.done("envd")?;
        Ok(instance)
    }

    pub(crate) fn new(
        node: &Node,
        vm: Vm,
        disk: Disk,
        view: Option<View>,
        network: Attached,
        mut manifest: Manifest,
    ) -> Self {
        manifest.disk.layers = disk.layers();
        let pins = node.store.pin(&manifest.layers());
        let view = view.map(|view| {
            let pins = node.store.pin(&view.layers());
            (view, pins)
        });
        let link = Arc::new(Link::new(network.namespace.clone()));
        Self { vm, disk, view, network, link, manifest, pins }
    }

    /// Takes `memory` and the disk's present stack as what the next capture builds on.
    pub(crate) fn rebase(&mut self, node: &Node, memory: Option<Memory>) {
        self.manifest.disk.layers = self.disk.layers();
        self.manifest.memory = memory.or(self.manifest.memory.take());
        self.pins = node.store.pin(&self.manifest.layers());
    }

    /// Waits until the guest cannot go on, and says why.
    pub(crate) async fn lost(&self) -> String {
        let view_lost = async {
            match &self.view {
                Some((view, _)) => view.lost().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            words = self.vm.exited() => match words.is_empty() {
                true => "its VM ended".to_owned(),
                false => format!("its VM ended: {words}"),
            },
            () = self.disk.lost() => "the block daemon lost its disk".to_owned(),
            () = view_lost => "the block daemon lost its memory".to_owned(),
        }
    }

    /// Ends the VM, and returns when its process is gone. The rest is released in the background.
    pub(crate) async fn end(self, node: &Node) {
        self.link.end();
        self.vm.kill().await;
        node.tasks.spawn(async move {
            let Self { disk, view, pins, .. } = self;
            let result = disk.detach().await;
            if let Some((view, _pins)) = view {
                view.release().await;
            }
            drop(pins);
            if let Err(error) = result {
                tracing::warn!(error = error_chain(&error), "cannot release a VM's storage");
            }
        });
    }

    /// Lets go without ending anything, for the next run of the node to adopt.
    pub(crate) fn leave(self) {
        self.link.end();
        std::mem::forget(self);
    }
}

/// Decides how many of the layers are mapped as a view, and returns the stack of the others.
async fn private_delta(
    dir: &LayerDir,
    memory: &mut Memory,
    mode: Mode,
) -> Result<Option<Arc<Stack>>> {
    let all = memory.chain.layers.len();
    if let (Mode::Copies(copies), true) = (mode, (1..all).contains(&memory.mapped)) {
        let (dir, above): (_, Vec<LayerId>) =
            (dir.clone(), memory.chain.layers[memory.mapped..].into());
        let delta = blocking(move || dir.stack(&above)).await?;
        let bytes: u64 = delta.extents().map(|extent| extent.len).sum();
        if bytes * u64::from(copies) <= MAX_PRIVATE_DELTA {
            return Ok(Some(Arc::new(delta)));
        }
    }
    memory.mapped = all;
    Ok(None)
}
