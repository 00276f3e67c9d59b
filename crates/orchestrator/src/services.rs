//! What every sandbox's task works with, and the steps that a task shares with a create.

use std::sync::Arc;

use coppice_library::Volumes;
use coppice_machine::{Capacity, Hypervisor, Instance, Mode, Start, Warm};
use coppice_model::{Error, Phase, Record, Result, clock};
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event};
use coppice_store::{Ownership, Snapshot, Store};
use coppice_tasks::Tasks;

use crate::admission::{Admission, Grant};
use crate::history::History;
use crate::keys::Keys;
use crate::table::Table;

pub struct Services {
    pub table: Table,
    pub keys: Arc<Keys>,
    pub history: Arc<History>,
    pub capacity: Arc<Capacity>,
    pub hypervisor: Arc<dyn Hypervisor>,
    pub ownership: Arc<dyn Ownership>,
    pub store: Arc<Store>,
    pub tasks: Arc<Tasks>,
    pub(crate) admission: Admission,
    pub(crate) volumes: Arc<Volumes>,
}

/// What a sandbox's VM starts from.
pub(crate) struct Launch<'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) mode: Mode,
    pub(crate) warm: Option<Warm>,
    /// Its new lifetime, counted from when it is ready.
    pub(crate) timeout: Option<u32>,
}

impl Services {
    /// Starts a VM for a sandbox that has been admitted, and records the sandbox as running.
    pub(crate) async fn start(
        &self,
        mut record: Record,
        Launch { snapshot, mode, warm, timeout }: Launch<'_>,
        grant: &Grant,
    ) -> Result<(Record, Box<dyn Instance>)> {
        let is_new = self.table.get(&record.id).is_none();
        let note = |error: &Error| {
            self.history.note(&record.id, Event::VmFailed { detail: error_chain(error) });
        };
        let (identity, policy) =
            (record.identity(&snapshot.manifest), Some(record.egress.policy()?));
        let start = Start { snapshot, mode, identity, policy, warm, on_unfit: &note };
        let vm = self.hypervisor.start(start).await.inspect_err(|error| match error {
            // A start that the machine spoiled leaves a record, as a guest's panic does. A new
            // sandbox has no other record, so it is noted as lost.
            Error::Step { .. } | Error::Internal(_) | Error::Unresponsive => match is_new {
                true => self.mark_lost(&record, error_chain(error)),
                false => note(error),
            },
            _ => {}
        })?;
        grant.memory.iter().for_each(|ticket| ticket.used_by(vm.link()));
        (record.phase, record.manifest) = (Phase::running(vm.id()), vm.manifest().clone());
        if is_new {
            record.started_at = clock::now();
        }
        record.end_at = timeout.map_or(record.end_at, clock::after);
        record.node = self.ownership.node_name().map(str::to_owned);
        if let Some(reservation) = &grant.reservation {
            reservation.check().await?;
        }
        self.save(&record, &[]).await?;
        record.tenure = record.tenure.max(1);
        Ok((record, vm))
    }

    /// Writes a sandbox's record, without syncing it.
    pub(crate) async fn save(&self, record: &Record, state: &[u8]) -> Result<()> {
        let mut steps = self.tasks.steps("record");
        steps.fails_at("begin")?;
        self.ownership.save(record, state).await.inspect(|()| steps.lap("write"))
    }

    pub fn mark_lost(&self, record: &Record, why: String) {
        self.table.note_lost(record, &why);
        self.history.mark(record, Event::Ended { reason: EndReason::Lost, detail: Some(why) });
    }

    pub fn mark_recovered(&self, record: &Record) {
        if let Some(checkpoint_at) = record.recovered_from {
            tracing::warn!(sandbox = record.id, %checkpoint_at, "goes back to its checkpoint");
            self.history.mark(record, Event::Recovered { checkpoint_at });
        }
    }
}
