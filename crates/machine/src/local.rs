//! Runs VMs on this host, from a pool where one has what a start needs.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_model::{Error, Record, Result};
use coppice_net::{Attached, Policy};
use coppice_protocol::error_chain;
use coppice_store::{Learn, Recording, Snapshot};
use coppice_supervise::supervise;
use coppice_vmm::Cgroups;
use futures_util::FutureExt;
use tokio::time::Instant;

use crate::adopt;
use crate::host::Host;
use crate::hypervisor::{Adopted, Hypervisor, PolicyOf, Start, Warm, WarmSpec};
use crate::instance::{Instance, Mode};
use crate::launcher::Launcher;
use crate::microvm::{Failure, MicroVm};
use crate::parts::VmSlot;
use crate::pool::{Pool, Shape, Spare};

/// The most warm VMs, unless that is set.
const WARM_FOR_EACH_CORE: usize = 4;
/// The most spares, unless that is set. They hold no guest, and so cost far less.
const SPARES_FOR_EACH_WARM: usize = 8;
/// Background work waits for a new sandbox's first command, which is slow where starts are. So it
/// waits twice as long as the start took, within these bounds.
const LEAST_QUIET: Duration = Duration::from_millis(250);
const MOST_QUIET: Duration = Duration::from_secs(1);

pub struct LocalHypervisor {
    pub launcher: Arc<Launcher>,
    warm: Pool<Warm>,
    spares: Pool<Spare>,
    /// Each start holds a clone until its first command is likely to be over.
    pub busy: Arc<()>,
}

impl LocalHypervisor {
    pub fn new(launcher: Launcher, warm: Option<u16>, spares: Option<u16>) -> Arc<Self> {
        let warm = warm.map_or(launcher.tasks.cores * WARM_FOR_EACH_CORE, usize::from);
        let spares = Pool::new(spares.map_or(warm * SPARES_FOR_EACH_WARM, usize::from));
        let (launcher, warm) = (Arc::new(launcher), Pool::new(warm));
        Arc::new(Self { launcher, warm, spares, busy: Arc::default() })
    }

    /// Fills the pools from now on. The node's close waits until they have been emptied.
    pub fn start_pools(self: &Arc<Self>) {
        let (this, other) = (self.clone(), self.clone());
        let warm = async move {
            supervise("the pool", || this.warm.keep_filled(&this.launcher, &this.busy)).await;
        };
        let spares = async move {
            supervise("the spares", || other.spares.keep_filled(&other.launcher, &other.busy))
                .await;
        };
        self.launcher.tasks.spawn(warm.boxed());
        self.launcher.tasks.spawn(spares.boxed());
    }

    /// Lets go of the host. If no VM is left running, nothing else is left there either.
    pub async fn close(&self, is_idle: bool) -> Result<()> {
        let Launcher { blockd, jailer, network, .. } = &*self.launcher;
        blockd.shutdown().await;
        jailer.cgroups.iter().filter(|_| is_idle).for_each(Cgroups::close);
        if let Some(network) = network {
            network.stop(is_idle).await?;
        }
        Ok(())
    }

    /// A namespace with a way out, in which `policy` holds from the start.
    async fn namespace(&self, policy: Policy) -> Result<VmSlot> {
        let mut attached = match self.launcher.network()?.take().await {
            Ok(attached) => attached,
            // Spares may have the last addresses.
            Err(error) => self.spares.take_any().ok_or(error)?.into_network().await,
        };
        attached.enforce(policy).await?;
        Ok(attached.into())
    }

    /// Puts the root disk of `snapshot` under a warm generic guest. `None` if the guest is unfit.
    async fn give_disk(
        &self,
        mut warm: Warm,
        Snapshot { manifest, .. }: &Snapshot,
    ) -> Result<Option<Warm>> {
        let (Launcher { store, tasks, .. }, kind) = (&*self.launcher, warm.vm.manifest().layers());
        let mut steps = tasks.steps("handover");
        let recording = store.prepare(manifest, manifest.memory.as_ref(), Learn::Image).await?;
        if let Err(error) = warm.vm.take_disk(manifest).await {
            // The first release's block daemon refuses this, until the node is drained.
            tracing::warn!(error = error_chain(&error), "a warm VM cannot take a disk");
            self.warm.bar(&(kind, None));
            return Ok(None);
        }
        steps.lap("disk");
        recording.into_iter().for_each(Recording::finish_later);
        Ok(Some(warm))
    }

    async fn start_connected(&self, start: Start<'_>, policy: Policy) -> Result<MicroVm> {
        let (Start { snapshot, mode, identity, warm, on_unfit, on_namespace, .. }, launcher) =
            (start, &self.launcher);
        if let Some(tell) = on_namespace {
            let mut slot = self.namespace(policy).await?;
            slot.boot_args = tell(slot.network.namespace.clone()).await?;
            let mode = if slot.boot_args.is_empty() { mode } else { Mode::Boot };
            let slot = async { Ok(slot) }.boxed();
            return Ok(MicroVm::start(launcher, snapshot, mode, identity, slot).boxed().await?);
        }
        let warm = match warm {
            Some(generic) if generic.lacks_disk_of(snapshot) => {
                self.give_disk(generic, snapshot).await?
            }
            warm => warm,
        };
        if let Some(warm) = warm {
            match warm.hand_over(&launcher.tasks, policy.clone(), identity.clone()).await {
                Ok(vm) => return Ok(vm),
                Err(error) => {
                    tracing::warn!(error = error_chain(&error), "a warm VM is unfit");
                    on_unfit(&error);
                }
            }
        }
        let start_in =
            |slot| MicroVm::start(launcher, snapshot, mode, identity.clone(), slot).boxed();
        let shape = mode.memory_of(snapshot).and_then(|_| Shape::of(launcher, snapshot));
        let spare = shape.as_ref().and_then(|shape| self.spares.take(shape));
        let mut failure = None;
        if let Some(spare) = spare.filter(Spare::is_whole) {
            match start_in(spare.into_slot(policy.clone(), snapshot).boxed()).await {
                Err(Failure {
                    error: error @ (Error::Step { .. } | Error::Internal(_)),
                    has_run: false,
                }) => {
                    failure = shape.map(|shape| (shape, error));
                }
                started => return Ok(started?),
            }
        }
        let vm = start_in(self.namespace(policy).boxed()).await?;
        // The same snapshot started without the spare, so stop using spares of this shape.
        if let Some((shape, error)) = failure {
            tracing::warn!(error = error_chain(&error), "a spare is unfit");
            on_unfit(&error);
            self.spares.bar(&shape);
        }
        Ok(vm)
    }
}

#[async_trait]
impl Hypervisor for LocalHypervisor {
    fn host(&self) -> &Host {
        &self.launcher.host
    }

    async fn start(&self, mut start: Start<'_>) -> Result<Box<dyn Instance>> {
        let Some((policy, network)) = start.policy.take().zip(self.launcher.network.clone()) else {
            let Start { snapshot, mode, identity, .. } = start;
            let slot = async { Ok(Attached::isolated().await?.into()) }.boxed();
            let vm = MicroVm::start(&self.launcher, snapshot, mode, identity, slot).await?;
            return Ok(Box::new(vm));
        };
        let (busy, began) = (self.busy.clone(), Instant::now());
        let vm = self.start_connected(start, policy).await;
        tokio::spawn(async move {
            tokio::time::sleep((2 * began.elapsed()).clamp(LEAST_QUIET, MOST_QUIET)).await;
            network.replenish().await;
            drop(busy);
        });
        Ok(Box::new(vm?))
    }

    async fn adopt(&self, running: &[Record], policy: PolicyOf<'_>) -> Result<Vec<Adopted>> {
        adopt::adopt_all(&self.launcher, running, policy).await
    }

    fn take_warm(&self, spec: &WarmSpec) -> Option<Warm> {
        self.warm.take(spec)
    }

    fn forget_warm(&self, snapshot: &Snapshot) {
        let layers = snapshot.manifest.layers();
        self.warm.forget(|kind| kind.0 == layers);
    }

    fn pooled(&self) -> (u32, u32) {
        (self.warm.count(), self.spares.count())
    }
}
