//! Gives a sandbox a VM, from a pool if one has it, and records the sandbox as running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_net::{Attached, Network, Policy};
use coppice_protocol::error_chain;
use coppice_protocol::records::Event;

use crate::error::{Context, Error, Result};
use crate::instance::Instance;
use crate::node::Node;
use crate::parts::Mode;
use crate::pool::{Shape, Spare, Warm};
use crate::record::{self, Phase, Record};
use crate::sandbox::{self, Claims, Sandbox, State};
use crate::store::Snapshot;

/// Background work waits for a new sandbox's first command, which is slow where starts are. So it
/// waits twice as long as the start took, within these bounds.
const LEAST_QUIET: Duration = Duration::from_millis(250);
const MOST_QUIET: Duration = Duration::from_secs(1);

impl Node {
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
        let instance = instance.inspect_err(|error| self.note_failed_start(&record, error))?;
        record.phase = Phase::running(&instance.vm);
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

    /// Leaves a record of a start that the machine spoiled, as a guest's panic does. A new sandbox
    /// has no other record, so it is noted as lost.
    fn note_failed_start(&self, record: &Record, error: &Error) {
        if !matches!(error, Error::Step { .. } | Error::Internal(_) | Error::Unresponsive) {
            return;
        }
        match self.table.get(&record.id) {
            Some(_) => self.note_failed_vm(record, error),
            None => self.mourn(record, error_chain(error)),
        }
    }

    fn note_failed_vm(&self, record: &Record, error: &Error) {
        self.history.note(&record.id, Event::VmFailed { detail: error_chain(error) });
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
                Err(error) => {
                    tracing::warn!(error = error_chain(&error), "a warm VM is unfit");
                    self.note_failed_vm(record, &error);
                }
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
        // The same snapshot started without the spare, so stop using spares of this shape.
        if let Some((shape, error)) = failure {
            tracing::warn!(error = error_chain(&error), "a spare is unfit");
            self.note_failed_vm(record, &error);
            self.pool.spares.bar(&shape);
        }
        Ok(instance)
    }
}
