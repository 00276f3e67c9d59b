//! What every sandbox's task works with, and the steps that a task shares with a create.

use std::sync::Arc;
use std::time::Duration;

use coppice_egress::Client;
use coppice_library::{Differences, Library};
use coppice_machine::{
    Capacity, Hypervisor, Instance, Loss, Mode, OnNamespace, Source, Start, Warm, WarmSpec, guest,
};
use coppice_model::{Context, Error, Page, Phase, Record, Result, Selection, clock, ids};
use coppice_net::Policy;
use coppice_protocol::control::Trust;
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event, Fault, Verdict};
use coppice_store::{Ownership, Snapshot, Store};
use coppice_tasks::Tasks;
use futures_util::FutureExt;
use tokio::time::timeout;

use crate::admission::{Admission, Grant};
use crate::history::History;
use crate::hooks::Hooks;
use crate::keys::Keys;
use crate::table::Table;

const CARRY_LIMIT: Duration = Duration::from_secs(600);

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
    pub(crate) library: Arc<Library>,
    pub(crate) hooks: Option<Hooks>,
}

/// What a sandbox's VM starts from.
pub(crate) struct Launch<'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) mode: Mode,
    pub(crate) warm: Option<Warm>,
    /// Its new lifetime, counted from when it is ready.
    pub(crate) timeout: Option<u32>,
    /// It has nothing of a sandbox's or a template's saved memory.
    pub(crate) is_fresh: bool,
    /// Files of another sandbox, which it gets before any client is let in.
    pub(crate) carried: Option<Differences>,
}

impl<'a> Launch<'a> {
    pub(crate) fn new(snapshot: &'a Snapshot, mode: Mode, timeout: Option<u32>) -> Self {
        Self {
            snapshot,
            mode,
            warm: None,
            timeout,
            is_fresh: mode.memory_of(snapshot).is_none(),
            carried: None,
        }
    }
}

impl Services {
    /// A warm VM of `spec`, if one can serve `launch`.
    pub(crate) async fn take_warm(
        &self,
        mut spec: WarmSpec,
        launch: &Launch<'_>,
        record: &Record,
    ) -> Result<Option<Warm>> {
        let manifest = &launch.snapshot.manifest;
        let is_usual = launch.mode.memory_of(launch.snapshot).is_some()
            && manifest.drives.is_empty()
            && manifest.defaults.init.is_none()
            && self.hooks.is_none();
        if !is_usual {
            return Ok(None);
        }
        // A generic guest has no disk yet to write a CA to.
        if spec.source != Source::GenericGuest
            && let Some(trust) = self.trust(record).await?
        {
            spec.gateway = Some((trust, self.policy(record)?.impersonal()));
        }
        Ok(self.hypervisor.take_warm(&spec))
    }

    /// What a sandbox's guest may reach, with its egress gateway if it needs one.
    pub(crate) fn policy(&self, record: &Record) -> Result<Policy> {
        let (mut policy, history, id) =
            (record.network_policy()?, self.history.clone(), record.id.clone());
        policy.gateway = self.library.gateways.gateway(Client {
            owner: record.owner.clone(),
            id: record.id.clone(),
            egress: record.egress.clone(),
            traffic: record.traffic.clone().unwrap_or_default(),
            tally: record.tally.clone(),
            report: Box::new(move |event| history.note(&id, event)),
        })?;
        Ok(policy)
    }

    /// What it has to trust for that.
    pub(crate) async fn trust(&self, record: &Record) -> Result<Option<Trust>> {
        self.library
            .gateways
            .trust(&record.egress, &record.traffic.clone().unwrap_or_default())
            .boxed()
            .await
    }

    /// Starts a VM for a sandbox that has been admitted, and records the sandbox as running.
    pub(crate) async fn start(
        &self,
        mut record: Record,
        launch: Launch<'_>,
        grant: &Grant,
    ) -> Result<(Record, Box<dyn Instance>)> {
        record.instance = self.hooks.as_ref().map(|_| ids::uuid());
        match self.start_instance(&mut record, launch, grant).await {
            Ok(vm) => Ok((record, vm)),
            Err(error) => {
                self.report_stop(&record).await;
                Err(error)
            }
        }
    }

    /// Tells the hooks that the VM which `record` had last is gone, or is about to go.
    pub(crate) async fn report_stop(&self, record: &Record) {
        if let Some(hooks) = &self.hooks {
            hooks.stop(record).boxed().await;
        }
    }

    async fn start_instance(
        &self,
        record: &mut Record,
        Launch { snapshot, mode, warm, timeout, is_fresh, carried }: Launch<'_>,
        grant: &Grant,
    ) -> Result<Box<dyn Instance>> {
        let is_new = self.table.get(&record.id).is_none();
        let note = |error: &Error| {
            self.history.note(&record.id, Event::VmFailed { detail: error_chain(error) });
        };
        let (mut identity, policy) =
            (record.identity(&snapshot.manifest), Some(self.policy(record)?));
        identity.trust = self.trust(record).await?;
        let asking = &*record;
        let on_namespace = self.hooks.as_ref().map(|hooks| -> OnNamespace<'_> {
            Box::new(move |it| async move { hooks.start(asking, is_fresh, &it).await }.boxed())
        });
        let start = Start { snapshot, mode, identity, policy, warm, on_unfit: &note, on_namespace };
        let vm = self.hypervisor.start(start).await.inspect_err(|error| match error {
            // A start that the machine spoiled leaves a record, as a guest's panic does. A new
            // sandbox has no other record, so it is noted as lost.
            Error::Step { .. } | Error::Internal(_) | Error::Unresponsive => match is_new {
                true if let Error::Step { source, .. } = error
                    && let Some(loss) = source.downcast_ref::<Loss>().filter(|_| !is_fresh) =>
                {
                    self.note_lost(record, loss.verdict.clone(), error_chain(error));
                }
                // A fork that does not answer has that from its parent.
                true if matches!(error, Error::Unresponsive) && record.parent.is_some() => {
                    let verdict = Verdict::guest("it is a fork of a guest that does not answer");
                    self.note_lost(record, verdict, error_chain(error));
                }
                true => self.note_lost(
                    record,
                    Verdict::machine("its VM did not start"),
                    error_chain(error),
                ),
                false => note(error),
            },
            _ => {}
        })?;
        // An envd that would ignore `init` refuses this too.
        if !record.networks.is_empty() || snapshot.manifest.defaults.init.is_some() {
            guest::set_addresses(vm.link(), &record.networks).boxed().await?;
        }
        if let Some(files) = carried {
            let mut steps = self.tasks.steps("carry");
            carry(&*vm, files).boxed().await?;
            steps.lap("unpack");
        }
        record.failure = None;
        grant.memory.iter().for_each(|ticket| ticket.used_by(vm.link()));
        (record.phase, record.manifest) = (Phase::running(vm.id()), vm.manifest().clone());
        if is_new {
            record.started_at = clock::now();
        }
        let end_at = timeout.map_or(record.end_at, clock::after);
        // A container that has no time limit does not get one by being resumed.
        let keeps_end = record.container.is_some() && !is_new;
        record.end_at = if keeps_end { record.end_at.max(end_at) } else { end_at };
        record.node = self.ownership.node_name().map(str::to_owned);
        if let Some(reservation) = &grant.reservation {
            reservation.check().await?;
        }
        self.save(record, &[]).await?;
        record.tenure = record.tenure.max(1);
        Ok(vm)
    }

    pub(crate) async fn select(&self, wanted: &Selection, page: Page) -> Result<Vec<Arc<Record>>> {
        let everywhere = self.ownership.search(wanted, page.clone()).await?;
        Ok(everywhere.unwrap_or_else(|| self.table.list(page, |it| wanted.matches(it))))
    }

    /// Writes a sandbox's record, without syncing it.
    pub(crate) async fn save(&self, record: &Record, state: &[u8]) -> Result<()> {
        let mut steps = self.tasks.steps("record");
        steps.fails_at("begin")?;
        self.ownership.save(record, state).await.inspect(|()| steps.lap("write"))
    }

    /// For a sandbox that the machine has lost, while it had no task.
    pub fn mark_lost(&self, record: &Record, why: String) {
        self.note_lost(record, Verdict::machine(&why), why);
    }

    fn note_lost(&self, record: &Record, verdict: Verdict, why: String) {
        let record = &Record { failure: Some(verdict.into()), ..record.clone() };
        self.table.note_lost(record, &why);
        self.history.mark(record, Event::Ended { reason: EndReason::Lost, detail: Some(why) });
    }

    pub fn mark_recovered(&self, record: &Record) {
        if let Some(checkpoint_at) = record.recovered_from {
            tracing::warn!(sandbox = record.id, %checkpoint_at, "goes back to its checkpoint");
            self.history
                .mark(record, Event::Recovered { checkpoint_at, turn: record.recovered_turn });
        }
    }
}

/// Puts another sandbox's files into a VM. Those can make the work as long and as large as they like.
async fn carry(vm: &dyn Instance, files: Differences) -> Result<()> {
    let too_much = || Error::BadFiles("the carried files take too much time or memory".into());
    let carried = tokio::select! {
        carried = timeout(CARRY_LIMIT, guest::carry(vm.link(), files.into_replica())) => {
            carried.unwrap_or_else(|_| Err(too_much()))
        }
        loss = vm.lost() => match loss.verdict.fault {
            Fault::Guest => Err(too_much()),
            Fault::Machine => Err(loss).step("carry the files"),
        },
    };
    if let Err(Error::BadFiles(_)) = carried
        && let Some(error) = vm.condition().await.disk_error
    {
        return Err(error).step("carry the files");
    }
    carried
}
