//! The operations on sandboxes that a node offers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_net::{Attached, Network, Policy};
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event};

use crate::capture::{Flush, Keep};
use crate::create::Wanted;
use crate::error::{Context, Result};
use crate::instance::Instance;
use crate::node::Node;
use crate::parts::Mode;
use crate::pool::{Shape, Spare, Warm};
use crate::record::{self, Egress, Phase, Record};
use crate::sandbox::{self, Claims, Sandbox, State};
use crate::store::Snapshot;
use crate::table::Status;
use crate::templates::{Reference, Template};
use crate::usage::Visit;

/// Background work waits for a new sandbox's first command, which is slow where starts are. So it
/// waits twice as long as the start took, within these bounds.
const LEAST_QUIET: Duration = Duration::from_millis(250);
const MOST_QUIET: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Resume {
    pub size: Wanted,
    pub timeout: u32,
    pub reboot: bool,
    pub auto_pause: Option<bool>,
}

impl Node {
    /// Keeps a sandbox's present state as a template, durably.
    pub async fn snapshot(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        name: Option<&str>,
        memory: bool,
    ) -> Result<Template> {
        let source = self.table.owned(owner, id)?;
        let name = name.map(|name| Reference::for_new(owner, name)).transpose()?;
        self.detached(|node| async move {
            let (keep, flush) =
                (Keep::memory_if(memory), if memory { Flush::Try } else { Flush::Must });
            let mut steps = node.steps("snapshot");
            let (record, snapshot) =
                source.ask(&node, move |s| Box::pin(s.checkpoint(keep, flush))).await?;
            steps.lap("capture");
            let mut manifest = snapshot.manifest.clone();
            manifest.defaults.env.extend(record.env.clone());
            let snapshot = node.store.snapshot(manifest, snapshot.state.clone());
            node.keep_snapshot(&record, name, &snapshot).await.inspect(|_| steps.lap("keep"))
        })
        .await
    }

    /// Puts a sandbox back at a snapshot, under its own identity.
    pub async fn rollback(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        snapshot: &str,
        reboot: bool,
    ) -> Result<Arc<Record>> {
        let status = self.table.owned(owner, id)?;
        let (_, snapshot) = self.runnable(owner, snapshot).await?;
        status.ask(self, move |s| Box::pin(s.rollback(snapshot, reboot))).await
    }

    /// Resumes a sandbox, or lengthens its life. Says whether it was resumed.
    pub async fn connect(
        &self,
        owner: &str,
        id: &str,
        resume: Resume,
    ) -> Result<(Arc<Record>, bool)> {
        let status = self.table.owned(owner, id)?;
        let mut steps = self.steps("resume");
        let _room = match status.record.is_paused() {
            true => Some(self.room(owner, Instant::now()).await.inspect(|_| steps.lap("queue"))?),
            false => None,
        };
        status.ask(self, |s| Box::pin(s.connect(resume))).await
    }

    pub async fn pause(
        &self,
        owner: &str,
        id: &str,
        memory: bool,
        only_healthy: bool,
    ) -> Result<()> {
        let status = self.table.owned(owner, id)?;
        if only_healthy {
            status.ask(self, |s| Box::pin(s.check_health())).await?;
        }
        let flush = if memory { Flush::No } else { Flush::Must };
        status.ask(self, move |s| Box::pin(s.pause(Keep::memory_if(memory), flush))).await
    }

    pub async fn set_timeout(&self, owner: &str, id: &str, seconds: u32) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, move |s| Box::pin(s.set_timeout(seconds))).await
    }

    pub async fn set_retention(&self, owner: &str, id: &str, seconds: Option<u64>) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, move |s| Box::pin(s.set_retention(seconds))).await
    }

    pub async fn set_egress(&self, owner: &str, id: &str, egress: Egress) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, |s| Box::pin(s.set_egress(egress))).await
    }

    /// Lengthens a running sandbox's life.
    pub async fn refresh(&self, owner: &str, id: &str, seconds: u32) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, move |s| Box::pin(s.refresh(seconds))).await
    }

    pub async fn kill(&self, owner: &str, id: &str) -> Result<()> {
        match self.table.owned(owner, id) {
            Ok(status) => status.ask(self, |s| Box::pin(s.end(EndReason::Killed, None))).await,
            Err(missing) => self.kill_forsaken(owner, id).await?.then_some(()).ok_or(missing),
        }
    }

    pub fn info(&self, owner: &str, id: &str) -> Result<Arc<Record>> {
        Ok(self.table.owned(owner, id)?.record)
    }

    /// Every sandbox of this node, newest first.
    pub fn records(&self) -> Vec<Arc<Record>> {
        self.table.list(false, None, usize::MAX, |_| true)
    }

    /// Why there is no [`Self::status`] of a sandbox.
    pub fn absence(&self, id: &str) -> crate::Error {
        self.table.missing("", id)
    }

    /// Any owner's sandbox, for the proxy, which goes by tokens.
    pub fn status(&self, id: &str) -> Option<Status> {
        self.table.get(id)
    }

    /// The link for a proxied request. It waits out a change of state, wakes a hibernated sandbox,
    /// and resumes one that asked for that. `None` if the sandbox stays paused.
    pub async fn reach(&self, status: &Status) -> Result<Option<Visit>> {
        match status.link.as_ref().and_then(|link| link.visit()) {
            Some(visit) => Ok(Some(visit)),
            None => status.ask(self, |s| Box::pin(s.wake())).await,
        }
    }

    /// Starts a new sandbox and its task.
    pub(crate) async fn add(
        self: &Arc<Self>,
        record: Record,
        snapshot: &Snapshot,
        mode: Mode,
        warm: Option<Warm>,
        timeout: u32,
        claims: Claims,
    ) -> Result<Arc<Record>> {
        let _open = self.admit().await?;
        let _settling = self.settling(&record.id).await;
        let (record, instance) = self.start(record, snapshot, mode, warm, Some(timeout)).await?;
        for alone in &claims.until_recorded {
            if let Err(error) = alone.check().await {
                instance.end(self).await;
                self.store.member.iter().for_each(|member| member.remove_later(&record));
                return Err(error);
            }
        }
        let record = Arc::new(record);
        self.history.mark(&record, Event::Created);
        self.store.member.iter().for_each(|member| member.count_spawn(&record.template_id));
        Sandbox::spawn(self, record.clone(), State::Running(Box::new(instance)), claims);
        Ok(record)
    }

    pub(crate) fn network(&self) -> Result<&Arc<Network>> {
        self.network.as_ref().ok_or("the node has no network").step("run a VM")
    }

    /// A namespace with a way out, in which `policy` holds from the start.
    pub(crate) async fn namespace(&self, policy: Policy) -> Result<Attached> {
        let mut attached = match self.network()?.take().await {
            Ok(attached) => attached,
            // Spares may have the last addresses.
            Err(error) => self.pool.spares.take_any().ok_or(error)?.into_network().await,
        };
        attached.enforce(policy).await?;
        Ok(attached)
    }

    /// Starts a VM for a sandbox and records it as running. `timeout` counts from its readiness.
    pub(crate) async fn start(
        &self,
        mut record: Record,
        snapshot: &Snapshot,
        mode: Mode,
        warm: Option<Warm>,
        timeout: Option<u32>,
    ) -> Result<(Record, Instance)> {
        let _starting = self.starting.clone();
        let is_counted = record.tenure > 0 && !record.is_paused();
        let quota =
            self.keys.quota(&record.owner).filter(|_| !is_counted && self.store.member.is_some());
        if let Some(most) = quota {
            self.check_shared_quota(&record, most).await?;
        }
        let (rush, began) = (self.pool.rush.clone(), Instant::now());
        let instance = self.instance(&record, snapshot, mode, warm).await;
        if let Some(network) = self.network.clone() {
            tokio::spawn(async move {
                tokio::time::sleep((2 * began.elapsed()).clamp(LEAST_QUIET, MOST_QUIET)).await;
                network.replenish().await;
                drop(rush);
            });
        }
        let instance = instance?;
        record.phase = Phase::Running { vm: instance.vm.id().to_owned() };
        record.manifest = instance.manifest.clone();
        if self.table.get(&record.id).is_none() {
            record.started_at = record::now();
        }
        record.end_at = timeout.map_or(record.end_at, record::after);
        let mut _counting = None;
        if let Some(most) = quota {
            _counting = Some(self.store.exclusive(format!("quota {}", record.owner)).await?);
            self.check_shared_quota(&record, most).await?;
        }
        record.node = self.cluster().map(|(name, _)| name.to_owned());
        sandbox::save(self, &record, &[]).await?;
        record.tenure = record.tenure.max(1);
        Ok((record, instance))
    }

    async fn instance(
        &self,
        record: &Record,
        snapshot: &Snapshot,
        mode: Mode,
        warm: Option<Warm>,
    ) -> Result<Instance> {
        let identity = || record.identity(&snapshot.manifest);
        if let Some(warm) = warm {
            match warm.hand_over(self, record.egress.policy()?, identity()).await {
                Ok(instance) => return Ok(instance),
                Err(error) => tracing::warn!(error = error_chain(&error), "a warm VM is unfit"),
            }
        }
        let shape = mode.memory_of(snapshot).and_then(|_| Shape::of(self, snapshot));
        let spare = shape.as_ref().and_then(|shape| self.pool.spares.take(shape));
        let mut failure = None;
        if let Some(spare) = spare.filter(Spare::is_whole) {
            let berth = spare.under(record.egress.policy()?);
            match Box::pin(Instance::start(self, snapshot, mode, identity(), berth)).await {
                Ok(instance) => return Ok(instance),
                Err(error) => failure = shape.map(|shape| (shape, error)),
            }
        }
        let namespace = self.namespace(record.egress.policy()?);
        let instance = Instance::start(self, snapshot, mode, identity(), namespace).await?;
        // So it was the spare's fault, and not the snapshot's.
        if let Some((shape, error)) = failure {
            tracing::warn!(error = error_chain(&error), "a spare is unfit");
            self.pool.spares.bar(&shape);
        }
        Ok(instance)
    }
}
