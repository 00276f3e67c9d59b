//! A VMM with its disks, its memory view and its network namespace.

mod capture;
mod start;

pub(crate) use start::Failure;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_blockd::{Disk, View};
use coppice_model::{Manifest, Memory, Result};
use coppice_net::{Attached, Policy};
use coppice_protocol::error_chain;
use coppice_protocol::records::Verdict;
use coppice_store::{Pins, Snapshot};
use coppice_tasks::blocking;
use coppice_vmm::{Meter, Switch, Vm};
use futures_util::future::{BoxFuture, select_all, try_join_all};
use hyper::body::Incoming;
use tokio::task::JoinSet;

use crate::condition::{Condition, Loss};
use crate::events::{self, Observer};
use crate::guest;
use crate::instance::{Instance, Keep, Mode, Then, Uncache};
use crate::launcher::Launcher;
use crate::link::Link;
use crate::page_cache::ViewFile;
use crate::parts::Parts;

/// A VMM that has not exited after this long no longer holds up the ends of others.
const END_TURN: Duration = Duration::from_millis(50);
const KILL_PATIENCE: Duration = Duration::from_secs(2);
const DAEMON_PATIENCE: Duration = Duration::from_secs(3);

/// Dropping it releases everything, in the order of the fields.
pub(crate) struct MicroVm {
    pub(crate) vm: Vm,
    /// The root disk, then the drives.
    disks: Vec<Disk>,
    view: Option<(View, Pins)>,
    pub(crate) network: Attached,
    link: Arc<Link>,
    manifest: Manifest,
    launcher: Arc<Launcher>,
    balloon_mib: u32,
    pins: Pins,
    /// What envd reports, until [`Instance::observe`] reads it.
    events: Option<Incoming>,
    observer: JoinSet<Option<()>>,
}

impl MicroVm {
    pub fn new(
        launcher: &Arc<Launcher>,
        vm: Vm,
        disks: Vec<Disk>,
        view: Option<View>,
        network: Attached,
        mut manifest: Manifest,
    ) -> Self {
        manifest.disks_mut().zip(&disks).for_each(|(chain, disk)| chain.layers = disk.layers());
        let pins = launcher.store.pin(&manifest.layers());
        let view = view.map(|view| {
            let pins = launcher.store.pin(&view.layers());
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
            launcher: launcher.clone(),
            balloon_mib: 0,
            pins,
            events: None,
            observer: JoinSet::new(),
        }
    }

    /// Gives a generic guest, which has not used its root disk, the one of `manifest`.
    pub(crate) async fn take_disk(&mut self, manifest: &Manifest) -> Result<()> {
        self.manifest = Manifest { memory: self.manifest.memory.take(), ..manifest.clone() };
        self.restack(manifest).await
    }

    fn view_file(&self) -> Option<ViewFile> {
        let (view, _) = self.view.as_ref()?;
        Some(ViewFile { path: view.path().into(), layers: view.layers() })
    }

    /// The first write that failed since this was last asked.
    async fn write_errors(&self) -> Result<Option<String>> {
        let mut first = None;
        for disk in &self.disks {
            first = first.or(disk.write_errors().await?);
        }
        Ok(first)
    }
}

#[async_trait]
impl Instance for MicroVm {
    fn id(&self) -> &str {
        self.vm.id()
    }

    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn link(&self) -> &Arc<Link> {
        &self.link
    }

    fn switch(&self) -> Switch {
        self.vm.switch()
    }

    fn meter(&self) -> Option<Meter> {
        Some(self.vm.meter())
    }

    fn observe(&mut self, observer: Arc<dyn Observer>) {
        let follow = events::follow(observer.clone(), self.link.clone(), self.events.take());
        self.observer.spawn(follow);
        self.network.on_refusal(move |target| observer.refused(target));
    }

    async fn enforce(&mut self, policy: Policy) -> Result<()> {
        Ok(self.network.enforce(policy).await?)
    }

    async fn pause(&self) -> Result<()> {
        Ok(self.vm.pause().await?)
    }

    async fn thaw(&self) {
        if let Err(error) = self.vm.resume().await {
            tracing::error!(vm = self.vm.id(), error = error_chain(&error), "ending a stuck VM");
            self.vm.kill().await;
        }
    }

    async fn make_room(&self) -> Result<()> {
        let capacity = &self.launcher.capacity;
        capacity.ensure_above_last_reserve("saving a sandbox")?;
        let reading = capacity.disk();
        if reading.space.available < reading.low_mark() + self.manifest.machine.memory_bytes() {
            for disk in &self.disks {
                // The first release's block daemon refuses this, and makes no write wait.
                let _ = disk.favour().await;
            }
        }
        Ok(())
    }

    async fn capture(&mut self, keep: Keep, then: Then) -> Result<(Arc<Snapshot>, Duration)> {
        self.snapshot(keep, then).await
    }

    async fn forget_saved(&self) -> Result<()> {
        Ok(self.vm.forget_dirty().await?)
    }

    fn can_spill(&self) -> bool {
        self.vm.can_spill()
    }

    async fn replace_vmm(self: Box<Self>, id: &str, saved: &Snapshot) -> Result<Box<dyn Instance>> {
        self.vm.kill().await;
        let Self { launcher, network, link, observer, vm, disks, view, .. } = *self;
        drop((vm, disks, view));
        let launch = async {
            let (mut steps, slot) = (launcher.tasks.steps("start"), network.into());
            let parts = Parts::gather(&launcher, id, saved, Mode::Shared, slot, &mut steps).await?;
            Self::launch(&launcher, parts, &mut steps).await
        };
        let mut vm = launch.await.inspect_err(|_| link.end())?;
        (vm.link, vm.observer) = (link.clone(), observer);
        tokio::spawn(guest::set_clock(link));
        Ok(Box::new(vm))
    }

    fn set_low_priority(&self, is_low: bool) {
        self.vm.set_low_priority(is_low);
    }

    fn uncache(&self, what: Uncache) -> BoxFuture<'static, Result<()>> {
        let (dir, view) = (self.launcher.store.local.clone(), self.view_file());
        let chain = self.manifest.memory.iter().flat_map(|memory| memory.chain.layers.clone());
        let layers: Vec<_> = chain.chain(view.iter().flat_map(|it| it.layers.clone())).collect();
        let disk = (what >= Uncache::Swap).then(|| self.disks[0].uncache());
        let Launcher { capacity, uncached_views, .. } = &*self.launcher;
        let is_due = |view: &ViewFile| !capacity.is_at_ease() || uncached_views.claim(view);
        let view = view.filter(|view| what >= Uncache::FreeMemory && is_due(view));
        Box::pin(async move {
            blocking(move || {
                view.map(|view| view.uncache_gaps(&dir)).transpose()?;
                layers.into_iter().for_each(|layer| dir.uncache(layer));
                Result::Ok(())
            })
            .await?;
            Ok(try_join_all(disk).await.map(drop)?)
        })
    }

    async fn balloon(&mut self, mib: u32) -> Result<()> {
        if mib != self.balloon_mib {
            self.vm.balloon(mib).await?;
            self.balloon_mib = mib;
        }
        Ok(())
    }

    async fn seal(&mut self) -> Result<()> {
        let mut sealed = Ok(());
        for disk in &mut self.disks {
            sealed = sealed.and(disk.seal().await);
        }
        self.rebase(None);
        Ok(sealed?)
    }

    async fn restack(&mut self, manifest: &Manifest) -> Result<()> {
        let mut restacked = Ok(());
        for (index, disk) in self.disks.iter_mut().enumerate() {
            let layers = manifest.disks().nth(index).map_or(&[][..], |chain| &chain.layers);
            restacked = restacked.and(disk.restack(layers).await);
        }
        self.rebase(None);
        Ok(restacked?)
    }

    fn rebase(&mut self, memory: Option<Memory>) {
        let disks = self.manifest.disks_mut().zip(&self.disks);
        disks.for_each(|(chain, disk)| chain.layers = disk.layers());
        self.manifest.memory = memory.or(self.manifest.memory.take());
        self.pins = self.launcher.store.pin(&self.manifest.layers());
    }

    async fn lost(&self) -> Loss {
        let disks_lost: Vec<_> = self.disks.iter().map(|disk| Box::pin(disk.lost())).collect();
        let view_lost = async {
            match &self.view {
                Some((view, _)) => view.lost().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            (verdict, ..) = select_all(disks_lost) => verdict.into(),
            words = self.vm.exited() => Loss { verdict: self.vm.verdict(), console: Some(words) },
            () = view_lost => Verdict::machine("the block daemon lost its memory").into(),
        }
    }

    async fn condition(&self) -> Condition {
        let meter = self.vm.meter();
        let mut condition = Condition {
            cpu_used: meter.cpu().unwrap_or_default(),
            cpu_waited: meter.stalled(),
            hindrance: meter.is_stopped().then_some("its VMM has been stopped"),
            ..Condition::default()
        };
        let ask = async {
            for disk in &self.disks {
                let health = disk.health().await.unwrap_or_default();
                condition.disk_waited = condition.disk_waited.max(health.waited);
                condition.disk_error = condition.disk_error.take().or(health.error);
                condition.is_blocked |= health.is_blocked;
                condition.unblocked += health.unblocked;
            }
            if let Some((view, _)) = &self.view {
                let health = view.health().await.unwrap_or_default();
                condition.memory_error = health.error;
                condition.is_blocked |= health.is_blocked;
                condition.unblocked += health.unblocked;
            }
        };
        let is_silent = tokio::time::timeout(DAEMON_PATIENCE, ask).await.is_err();
        let storage = is_silent.then_some("the block daemon does not answer");
        Condition { hindrance: condition.hindrance.or(storage), ..condition }
    }

    async fn end(mut self: Box<Self>) {
        self.link.end();
        // Hundreds of VMMs that exit at once would leave no core for the sandboxes that run on.
        let tasks = self.launcher.tasks.clone();
        self.vm.switch().freeze();
        let turn = tasks.locks.turn("ends".into(), tasks.cores).await;
        let _ = tokio::time::timeout(END_TURN, self.vm.kill()).await;
        drop(turn);
        if tokio::time::timeout(KILL_PATIENCE, self.vm.kill()).await.is_err() {
            // It may be in a read that waits for the repository. Releasing its disks ends that.
            self.disks.clear();
            self.vm.kill().await;
        }
        tasks.spawn(Box::pin(async move {
            let Self { disks, view, pins, .. } = *self;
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
        }));
    }

    fn leave(self: Box<Self>) {
        self.link.end();
        std::mem::forget(self);
    }
}
