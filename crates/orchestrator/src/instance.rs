//! A VM with all that it runs on, and the one way to start it from a snapshot.

use std::sync::Arc;
use std::time::Duration;

use coppice_blockd::{Disk, View};
use coppice_net::Attached;
use coppice_protocol::control::Init;
use coppice_protocol::error_chain;
use coppice_vmm::Vm;

use crate::error::{Context, Error, Result};
use crate::link::Link;
use crate::manifest::{Manifest, Memory};
use crate::node::Node;
use crate::parts::{Mode, Parts};
use crate::store::{Pins, Snapshot};
use crate::{blocking, guest, ids};

/// How long envd may take to answer: less than the SDKs wait, except for a boot under emulation.
const RESTORE_LIMIT: Duration = Duration::from_secs(45);
const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// A restored guest that has not answered after this long no longer holds up other starts.
const RESTORE_TURN: Duration = Duration::from_secs(3);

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
        let saved = mode.memory_of(snapshot);
        if let Some(reason) = saved.and_then(|saved| node.host.misfit(&saved.runtime)) {
            return Err(Error::Conflict(format!(
                "the saved memory cannot be restored here: {reason}. To boot from its disk, with \
                 the files that the guest had flushed, ask again with `memory: false` \
                 (`--reboot` in the CLI)"
            )));
        }
        // Boots take seconds, and must not hold up restores.
        let queue = if saved.is_some() { &node.restores } else { &node.boots };
        let turn = queue.acquire().await.step("wait for a turn to start")?;
        let (limit, longest_turn) =
            if saved.is_some() { (RESTORE_LIMIT, RESTORE_TURN) } else { (BOOT_LIMIT, BOOT_LIMIT) };
        let mut steps = node.steps("start");
        let name = format!("{}-{}", identity.sandbox_id, &ids::id()[..8]);
        let network = network.await?;
        steps.done("network")?;
        let parts = Parts::gather(node, name, snapshot, mode, network, &mut steps).await?;

        let run = async {
            let Parts { launch, disk, view, network, manifest } = parts;
            let vm = Vm::launch(launch).await?;
            let instance = Self::new(node, vm, disk, view, network, manifest);
            steps.done("vm")?;
            {
                let mut greeting = std::pin::pin!(instance.greet(identity, limit));
                let early = tokio::time::timeout(longest_turn, &mut greeting).await;
                drop(turn);
                match early {
                    Ok(answer) => answer?,
                    Err(_) => greeting.await?,
                }
            }
            steps.done("envd").map(|()| instance)
        };
        let result = run.await;
        if result.is_err() {
            // A VM that reads a damaged block only sees an I/O error, so look for that cause.
            let _turn = node.merges.acquire().await;
            let (dir, layers) = (node.store.dir.clone(), snapshot.manifest.layers());
            blocking(move || layers.iter().rev().try_for_each(|&layer| dir.verify(layer))).await?;
        }
        result
    }

    async fn greet(&self, identity: Init, limit: Duration) -> Result<()> {
        let init = tokio::time::timeout(limit, guest::init(&self.network.namespace, identity));
        tokio::select! {
            answer = init => match answer {
                Ok(answer) => answer.step("initialise the guest"),
                Err(_) if self.view.is_some() => Err(Error::Unresponsive),
                Err(late) => Err(late).step("reach envd in the booting guest"),
            },
            reason = self.lost() => Err(reason).step("start the guest"),
        }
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
