//! A VM with all that it runs on, and the one way to start it from a snapshot.

use std::sync::Arc;
use std::time::Duration;

use coppice_blockd::{Disk, View};
use coppice_net::Attached;
use coppice_protocol::control::Init;
use coppice_protocol::error_chain;
use coppice_vmm::Vm;
use futures_util::future::select_all;
use hyper::body::Incoming;
use tokio::task::JoinSet;

use crate::error::{Context, Error, Result};
use crate::history::Watch;
use crate::link::Link;
use crate::manifest::{Manifest, Memory};
use crate::node::Node;
use crate::page_cache::ViewFile;
use crate::parts::{Berth, Mode, Parts, Vmm};
use crate::record::Record;
use crate::steps::Steps;
use crate::store::{Pins, Snapshot};
use crate::{blocking, guest};

/// How long envd may take to answer: less than the SDKs wait, except for a boot under emulation.
const RESTORE_LIMIT: Duration = Duration::from_secs(45);
const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// A restored guest that has not answered after this long no longer holds up other starts.
const RESTORE_TURN: Duration = Duration::from_secs(3);
const KILL_PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it releases everything, in the order of the fields.
pub(crate) struct Instance {
    pub(crate) vm: Vm,
    /// The root disk, then the drives.
    pub(crate) disks: Vec<Disk>,
    view: Option<(View, Pins)>,
    pub(crate) network: Attached,
    pub(crate) link: Arc<Link>,
    /// What the next capture builds on. It always has memory, perhaps of no layers.
    pub(crate) manifest: Manifest,
    /// How long its latest capture kept it from running.
    pub(crate) last_stop: Duration,
    balloon_mib: u32,
    pins: Pins,
    /// What envd reports, until [`Self::observe`] reads it.
    events: Option<Incoming>,
    observer: JoinSet<Option<()>>,
}

impl Instance {
    /// Starts a VM, and returns once envd has taken `identity`.
    pub(crate) async fn start(
        node: &Node,
        snapshot: &Snapshot,
        mode: Mode,
        identity: Init,
        berth: impl Future<Output = Result<impl Into<Berth>>>,
    ) -> Result<Self> {
        let saved = mode.memory_of(snapshot);
        if let Some(Memory { runtime, .. }) = saved
            && let Some(reason) = node.host.misfit(runtime)
        {
            return Err(Error::Misfit { reason, needs: runtime.clone().into() });
        }
        let mut steps = node.steps(mode.operation(snapshot));
        // Before the turn, so that a start that waits for the repository holds up no other.
        let recording = node.store.prepare(snapshot, mode).await?;
        steps.lap("layers");
        // Boots take seconds, and must not hold up restores.
        let queue = if saved.is_some() { &node.restores } else { &node.boots };
        let turn = queue.acquire().await.step("wait for a turn to start")?;
        let (limit, longest_turn) =
            if saved.is_some() { (RESTORE_LIMIT, RESTORE_TURN) } else { (BOOT_LIMIT, BOOT_LIMIT) };
        steps.lap("turn");
        let berth: Berth = berth.await?.into();
        steps.done("network")?;
        let parts =
            Parts::gather(node, &identity.sandbox_id, snapshot, mode, berth, &mut steps).await?;

        let run = async {
            let mut instance = Self::launch(node, parts, &mut steps).await?;
            let events = {
                let mut greeting = std::pin::pin!(instance.greet(identity, limit));
                let early = tokio::time::timeout(longest_turn, &mut greeting).await;
                drop(turn);
                match early {
                    Ok(answer) => answer?,
                    Err(_) => greeting.await?,
                }
            };
            instance.events = Some(events);
            recording.into_iter().for_each(|recording| recording.finish_later(node));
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

    async fn launch(node: &Node, parts: Parts, steps: &mut Steps) -> Result<Self> {
        let Parts { vmm, start, disks, view, network, manifest } = parts;
        let vm = match vmm {
            Vmm::Waiting(vmm) => vmm.start(start, || steps.lap("jail")).await?,
            Vmm::New(launch) => Vm::launch(launch, start, || steps.lap("jail")).await?,
        };
        if view.is_some() {
            let sizes: Vec<_> = manifest.drives.iter().map(|drive| drive.bytes).collect();
            vm.announce(sizes.into_iter()).await?;
        }
        steps.done("vm")?;
        Ok(Self::new(node, vm, disks, view, network, manifest))
    }

    /// Carries the guest on from `saved`, its latest capture, with its identity and connections.
    pub(crate) async fn replace_vmm(self, node: &Node, id: &str, saved: &Snapshot) -> Result<Self> {
        self.vm.kill().await;
        let Self { network, link, observer, vm, disks, view, .. } = self;
        drop((vm, disks, view));
        let launch = async {
            let mut steps = node.steps("start");
            let parts =
                Parts::gather(node, id, saved, Mode::Shared, network.into(), &mut steps).await?;
            Self::launch(node, parts, &mut steps).await
        };
        let mut instance = launch.await.inspect_err(|_| link.end())?;
        (instance.link, instance.observer) = (link.clone(), observer);
        tokio::spawn(guest::set_clock(link));
        Ok(instance)
    }

    /// Gives a guest that runs another identity.
    pub(crate) async fn rename(&mut self, identity: Init) -> Result<()> {
        self.events = Some(self.greet(identity, RESTORE_LIMIT).await?);
        Ok(())
    }

    async fn greet(&self, identity: Init, limit: Duration) -> Result<Incoming> {
        let init = tokio::time::timeout(limit, guest::init(&self.network.namespace, identity));
        tokio::select! {
            answer = init => match answer {
                Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidInput => {
                    Err(Error::Invalid(error.to_string()))
                }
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
        disks: Vec<Disk>,
        view: Option<View>,
        network: Attached,
        mut manifest: Manifest,
    ) -> Self {
        manifest.disks_mut().zip(&disks).for_each(|(chain, disk)| chain.layers = disk.layers());
        let pins = node.store.pin(&manifest.layers());
        let view = view.map(|view| {
            let pins = node.store.pin(&view.layers());
            (view, pins)
        });
        let link = Arc::new(Link::new(network.namespace.clone()));
        Self {
            vm,
            disks,
            view,
            network,
            link,
            manifest,
            last_stop: Duration::ZERO,
            balloon_mib: 0,
            pins,
            events: None,
            observer: JoinSet::new(),
        }
    }

    /// Makes this the VM of a sandbox: what happens in it is recorded from here on.
    pub(crate) fn observe(&mut self, record: &Record, watch: &Arc<Watch>) {
        self.link.configure(&record.ingress);
        self.observer.spawn(watch.clone().follow(self.link.clone(), self.events.take()));
        let watch = watch.clone();
        self.network.on_refusal(move |target| watch.refused(target));
    }

    pub(crate) fn root_disk(&self) -> &Disk {
        &self.disks[0]
    }

    pub(crate) fn view_file(&self) -> Option<ViewFile> {
        self.view
            .as_ref()
            .map(|(view, _)| ViewFile { path: view.path().into(), layers: view.layers() })
    }

    pub(crate) async fn balloon(&mut self, mib: u32) -> Result<()> {
        if mib != self.balloon_mib {
            self.vm.balloon(mib).await?;
            self.balloon_mib = mib;
        }
        Ok(())
    }

    /// The first write or flush that failed since this was last asked.
    pub(crate) async fn write_errors(&self) -> Result<Option<String>> {
        let mut first = None;
        for disk in &self.disks {
            first = first.or(disk.write_errors().await?);
        }
        Ok(first)
    }

    /// Makes what has been written to the disks part of the manifest.
    pub(crate) async fn seal(&mut self, node: &Node) -> Result<()> {
        let mut sealed = Ok(());
        for disk in &mut self.disks {
            sealed = sealed.and(disk.seal().await);
        }
        self.rebase(node, None);
        Ok(sealed?)
    }

    /// Swaps the disks' sealed layers for those of `manifest`, which hold the same.
    pub(crate) async fn restack(&mut self, node: &Node, manifest: &Manifest) -> Result<()> {
        let mut restacked = Ok(());
        for (index, disk) in self.disks.iter_mut().enumerate() {
            let layers = manifest.disks().nth(index).map_or(&[][..], |chain| &chain.layers);
            restacked = restacked.and(disk.restack(layers).await);
        }
        self.rebase(node, None);
        Ok(restacked?)
    }

    /// Takes `memory` and the disks' present stacks as what the next capture builds on.
    pub(crate) fn rebase(&mut self, node: &Node, memory: Option<Memory>) {
        let disks = self.manifest.disks_mut().zip(&self.disks);
        disks.for_each(|(chain, disk)| chain.layers = disk.layers());
        self.manifest.memory = memory.or(self.manifest.memory.take());
        self.pins = node.store.pin(&self.manifest.layers());
    }

    /// Waits until the guest cannot go on, and says why.
    pub(crate) async fn lost(&self) -> String {
        let disks_lost: Vec<_> = self.disks.iter().map(|disk| Box::pin(disk.lost())).collect();
        let view_lost = async {
            match &self.view {
                Some((view, _)) => view.lost().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            (why, ..) = select_all(disks_lost) => why,
            words = self.vm.exited() => match words.is_empty() {
                true => "its VM ended".to_owned(),
                false => format!("its VM ended: {words}"),
            },
            () = view_lost => "the block daemon lost its memory".to_owned(),
        }
    }

    /// Ends the VM, and returns when its process is gone. The rest is released in the background.
    pub(crate) async fn end(mut self, node: &Node) {
        self.link.end();
        if tokio::time::timeout(KILL_PATIENCE, self.vm.kill()).await.is_err() {
            // It may be in a read that waits for the repository. Releasing its disks ends that.
            self.disks.clear();
            self.vm.kill().await;
        }
        node.tasks.spawn(async move {
            let Self { disks, view, pins, .. } = self;
            let mut result = Ok(());
            for disk in disks {
                result = result.and(disk.detach().await);
            }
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
