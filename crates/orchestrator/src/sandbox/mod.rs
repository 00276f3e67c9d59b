//! The task that owns one sandbox.
//!
//! Requests wait in a queue, so they cannot race, and a client that hangs up cancels nothing. A
//! transition takes effect when the catalog has its record: before that, a failure or a crash
//! leaves the sandbox as it was. [`State::after`] has the legal transitions.

mod capture;
mod checkpoints;
mod container;
mod ending;
mod health;
mod moving;
mod relief;
mod settings;
mod starting;
mod turns;

pub(crate) use starting::RESUMED_SECONDS;

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Flush, Instance, Keep, Loss};
use coppice_model::{Error, Manifest, Record, Result, State, Transition, clock};
use coppice_protocol::error_chain;
use coppice_protocol::records::{self, EndReason};
use coppice_store::{Exclusive, Merged, Snapshot};
use coppice_supervise::catch;
use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tracing::Instrument;

use self::checkpoints::Checkpoints;
use self::health::Health;
use crate::admission::Slot;
use crate::history::Watch;
use crate::request::{Command, Message, Request};
use crate::services::Services;
use crate::table::{Inbox, Status};

/// How long to wait before trying again what failed at a deadline.
const RETRY_SECONDS: u32 = 10;
const REWRITE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) type LiveState = State<Box<dyn Instance>, Arc<Snapshot>>;

pub(crate) struct Sandbox {
    services: Arc<Services>,
    record: Arc<Record>,
    state: LiveState,
    /// Present while it counts as running.
    slot: Option<Slot>,
    /// Present while its record may say that it is paused, though the pause can still be undone.
    /// Another start would otherwise take its place in the quota.
    reservation: Option<Exclusive>,
    watch: Arc<Watch>,
    /// At most one merge.
    merging: JoinSet<Result<Merged>>,
    retry_at: Timestamp,
    /// A write that failed may have taken effect all the same, so the catalog may lack the device
    /// state that this task has. It is not parked until a later write succeeds.
    is_unconfirmed: bool,
    /// When a record that is known to be wrong may next be written again.
    rewrite_at: tokio::time::Instant,
    /// When a container that has no main process is next looked at, to be stopped.
    stop_at: tokio::time::Instant,
    /// New proxied requests wait in the queue, until its state changes or they are released.
    holds_requests: bool,
    checkpoints: Checkpoints,
    health: Health,
}

/// What the task has waited for.
enum Input {
    Request(Message),
    /// The node has closed.
    Closed,
    Deadline,
    Lost(Loss),
    /// It has a new VM, whose waits so far are no part of its life.
    Started,
    Merged(Result<Merged>),
    Checkpoint(checkpoints::Step),
    /// Whether envd answered.
    Probed(bool),
    /// It is time to write its record again.
    Misrecorded,
    /// Of a container's main process.
    Status(Box<coppice_protocol::container::Status>),
    Lingered,
}

impl Sandbox {
    /// For a sandbox that the catalog has.
    pub(crate) fn new(
        services: &Arc<Services>,
        (record, watch): (Arc<Record>, Arc<Watch>),
        state: LiveState,
        slot: Option<Slot>,
    ) -> Self {
        let mut sandbox = Self {
            services: services.clone(),
            record,
            state,
            slot,
            reservation: None,
            watch,
            merging: JoinSet::new(),
            retry_at: Timestamp::MIN,
            rewrite_at: tokio::time::Instant::now(),
            stop_at: tokio::time::Instant::now(),
            is_unconfirmed: false,
            holds_requests: false,
            checkpoints: Checkpoints::new(),
            health: Health::default(),
        };
        sandbox.observe();
        sandbox.reset_linger();
        sandbox
    }

    /// For one whose VM has just been started, and was not adopted.
    pub(crate) fn just_started(self) -> Self {
        Self { health: Health::of_new_vm(true), ..self }
    }

    /// Starts its task. One that has no `inbox` is not in the table yet, and is added.
    pub(crate) fn spawn(self, inbox: Option<Inbox>) {
        let inbox = inbox.unwrap_or_else(|| self.services.table.add(self.status()));
        self.services.tasks.clone().spawn(self.run(inbox).boxed());
    }

    async fn run(mut self, mut inbox: Inbox) {
        while !matches!(self.state, State::Gone) {
            if self.may_park() && self.services.table.park(&self.record, &inbox) {
                return;
            }
            let input = self.next(&mut inbox).await;
            // Boxed, so that an idle sandbox does not hold the room for a transition.
            if catch("a sandbox's task", self.apply(input).boxed()).await.is_none() {
                self.recover_from_panic().boxed().await;
            }
        }
    }

    fn may_park(&self) -> bool {
        matches!(self.state, State::Paused(_))
            && self.merging.is_empty()
            && !self.is_unconfirmed
            && self.retry_at < Timestamp::now()
            && self.record.deadline().is_none_or(|at| at > Timestamp::now())
    }

    /// Whether the catalog may have a pause that failed and could not be undone there. A restart
    /// would take the sandbox back to that. A cluster's member reads such records again by itself.
    fn is_misrecorded(&self) -> bool {
        self.is_unconfirmed && self.state.vm().is_some() && !self.services.ownership.is_shared()
    }

    /// Leaves the sandbox as a transition that failed would: running if it was, and so recorded.
    async fn recover_from_panic(&mut self) {
        self.retry_at = clock::after(RETRY_SECONDS);
        match &self.state {
            State::Gone => return self.services.table.remove(&self.record),
            State::Running(vm) => vm.thaw().await,
            _ => {}
        }
        self.hold_requests(false);
        if let Err(error) = self.confirm().await {
            tracing::warn!(sandbox = self.record.id, error = error_chain(&error), "cannot record");
        }
    }

    async fn next(&mut self, inbox: &mut Inbox) -> Input {
        let deadline = self.record.deadline();
        let wait = deadline.map(|at| Timestamp::now().duration_until(at.max(self.retry_at)));
        let deadline = async {
            match wait.map(Duration::try_from) {
                Some(Ok(wait)) => tokio::time::sleep(wait).await,
                Some(Err(_past)) => {}
                None => std::future::pending().await,
            }
        };
        let lost = async {
            match self.state.vm() {
                Some(vm) => vm.lost().await,
                None => std::future::pending().await,
            }
        };
        let (is_misrecorded, is_lingering) = (self.is_misrecorded(), self.is_lingering());
        tokio::select! {
            biased;
            loss = lost => Input::Lost(loss),
            () = std::future::ready(()), if self.health.is_new() => Input::Started,
            () = tokio::time::sleep_until(self.rewrite_at), if is_misrecorded => Input::Misrecorded,
            () = deadline => Input::Deadline,
            Some(merged) = self.merging.join_next() => Input::Merged(merged.unwrap_or_else(|e| Err(e.into()))),
            step = self.checkpoints.next(&self.record) => Input::Checkpoint(step),
            has_answered = self.health.next(self.state.vm().map(|vm| vm.link())) => Input::Probed(has_answered),
            message = inbox.recv() => message.map_or(Input::Closed, Input::Request),
            // After requests, which a guest that reports without end must not keep waiting.
            status = self.watch.next_status() => Input::Status(status),
            () = tokio::time::sleep_until(self.stop_at), if is_lingering => Input::Lingered,
        }
    }

    async fn apply(&mut self, input: Input) {
        let (what, result) = match input {
            Input::Request(message) => return self.answer(message.0).instrument(message.1).await,
            Input::Closed => {
                self.leave();
                return;
            }
            Input::Merged(merged) => ("merge", async { self.take_merged(merged?).await }.await),
            Input::Checkpoint(step) => ("take a checkpoint", self.advance_checkpoint(step).await),
            Input::Probed(has_answered) => {
                ("record its health", self.note_probe(has_answered).await)
            }
            Input::Lost(loss) => ("clean up", self.lose(loss).await),
            Input::Started => return self.begin_stalls().await,
            Input::Misrecorded => {
                let written = self.confirm().await;
                self.rewrite_at = tokio::time::Instant::now() + REWRITE_INTERVAL;
                ("write its record again", written)
            }
            Input::Status(status) => ("record its main process", self.note_status(*status).await),
            Input::Lingered => ("stop a container", self.end_linger().await),
            Input::Deadline => ("expire or wake", self.meet_deadline().await),
        };
        if let Err(error) = result
            && !matches!(error, Error::Elsewhere(_))
        {
            tracing::warn!(sandbox = self.record.id, error = error_chain(&error), "cannot {what}");
        }
    }

    async fn meet_deadline(&mut self) -> Result<()> {
        let policy = self.record.policy;
        let result = match self.state {
            State::Hibernated(_) | State::Spilled(_) if self.record.end_at > Timestamp::now() => {
                self.wake().await
            }
            State::Running(_) | State::Hibernated(_) | State::Spilled(_) if policy.auto_pause => {
                self.pause(Keep::memory_if(!policy.auto_pause_disk_only), Flush::Try).await
            }
            _ => self.end(EndReason::Expired, None).await,
        };
        result.inspect_err(|_| self.retry_at = clock::after(RETRY_SECONDS))
    }

    /// An asker that has gone away gets no reply.
    async fn answer(&mut self, request: Request) {
        match request {
            Request::Run(command, reply) => drop(reply.send(self.obey(command).await)),
            Request::Connect(resume, grant, reply) => {
                drop(reply.send(self.connect(resume, grant).await))
            }
            Request::RollBack { to, turn, reboot, grant, reply } => {
                drop(reply.send(self.roll_back(&to, turn, reboot, grant).await));
            }
            Request::Capture { keep, flush, is_for_clones, reply } => {
                let captured = self.capture(keep, flush, is_for_clones).await;
                drop(reply.send(captured.map(|snapshot| (self.record.clone(), snapshot))));
            }
            Request::Disk(reply) => drop(reply.send(self.disk().await)),
            Request::BeginTurn(reply) => drop(reply.send(self.begin_turn().await)),
            Request::Examine(reply) => {
                let (probed, condition) = (self.probe_now().await, self.examine().await);
                drop(reply.send(probed.map(|()| self.health.stalled(&condition))));
            }
            Request::Visit(reply) => {
                let woken = self.wake().await;
                drop(reply.send(woken.map(|()| self.state.vm()?.link().visit())));
            }
            Request::Hibernate(unused, reply) => drop(reply.send(self.hibernate(unused).await)),
            Request::HandOver { only_paused, reply } => {
                drop(reply.send(self.hand_over(only_paused).await))
            }
            Request::Uncache(what, reply) => drop(reply.send(self.vm().map(|vm| vm.uncache(what)))),
            Request::Leave(reply) => {
                if self.is_misrecorded()
                    && let Err(error) = self.confirm().await
                {
                    tracing::warn!(
                        sandbox = self.record.id,
                        error = error_chain(&error),
                        "cannot record"
                    );
                }
                drop(reply.send(Ok(self.leave())));
            }
        }
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Wait => Ok(()),
            Command::Pause(keep, flush) => self.pause(keep, flush).await,
            Command::Kill => self.end(EndReason::Killed, None).await,
            Command::SetTimeout(seconds) => self.set_end(clock::after(seconds)).await,
            Command::Refresh(seconds) => {
                self.set_end(self.record.end_at.max(clock::after(seconds))).await
            }
            Command::SetRetention(seconds) => self.set_retention(seconds).await,
            Command::SetEgress(egress) => self.change_network(|it| it.egress = egress).await,
            Command::SetNetworks(networks) => {
                self.change_network(|it| it.networks = networks).await
            }
            Command::Rename(name) => self.rename(name).await,
            Command::PatchParams(patch) => self.patch_params(patch).await,
            Command::CheckHealth => self.check_health().await,
            Command::EndTurn(number) => self.end_turn(number).await,
            Command::SaveVolumes => self.save_volumes(Flush::Must).await,
            Command::Confirm => self.confirm().await,
            Command::Depart => {
                self.depart().await;
                Ok(())
            }
            Command::Balloon(mib) => self.vm()?.balloon(mib).await,
            Command::SetLowPriority(is_low) => self.vm().map(|vm| vm.set_low_priority(is_low)),
            Command::Compact => self.compact().await,
            Command::Stall => self.stall().await,
            Command::Spill => self.spill().await,
        }
    }

    /// The state that `transition` leads to. It fails if that is not legal now.
    fn after(&self, transition: Transition) -> Result<State> {
        self.state.after(transition).ok_or_else(|| no_vm(&self.record))
    }

    fn vm(&mut self) -> Result<&mut dyn Instance> {
        match &mut self.state {
            State::Running(vm) => Ok(&mut **vm),
            _ => Err(no_vm(&self.record)),
        }
    }

    fn manifest(&self) -> &Manifest {
        self.state.vm().map_or(&self.record.manifest, |vm| vm.manifest())
    }

    fn status(&self) -> Status {
        let vm = self.state.vm();
        Status {
            record: self.record.clone(),
            link: vm.filter(|_| !self.holds_requests).map(|vm| vm.link().clone()),
            meter: vm.and_then(|vm| vm.meter()),
            switch: vm.map(|vm| vm.switch()),
            watch: self.watch.clone(),
        }
    }

    fn publish(&self) {
        self.services.table.update(self.status());
        self.watch.tell_followers(Some(&self.record));
    }

    fn hold_requests(&mut self, holds: bool) {
        self.holds_requests = holds;
        self.publish();
    }

    /// Has what happens in a new VM recorded from here on.
    fn observe(&mut self) {
        if let State::Running(vm) = &mut self.state {
            vm.link().configure(&self.record.ingress);
            vm.observe(self.watch.clone());
        }
    }

    async fn save(&mut self, record: &Record, state: &[u8]) -> Result<()> {
        self.is_unconfirmed = true;
        self.services.save(record, state).await.inspect(|()| self.is_unconfirmed = false)
    }

    /// Changes the record in a way that leaves the state as it is.
    async fn update(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = Record::clone(&self.record);
        change(&mut record);
        let state = self.state.snapshot().map(|saved| saved.state.clone()).unwrap_or_default();
        self.save(&record, &state).await?;
        self.replace_record(record);
        self.publish();
        Ok(())
    }

    /// Follows the catalog. The layers that only the old record named can now be freed.
    fn replace_record(&mut self, record: Record) {
        let old = std::mem::replace(&mut self.record, Arc::new(record));
        self.reservation = None;
        self.services.store.review(&old.layers());
    }

    /// Enters a state whose record the catalog has, and ends the VM of the one before.
    async fn enter(&mut self, record: Record, state: LiveState, event: records::Event) {
        self.end_stalls().await;
        self.health = Health::of_new_vm(state.vm().is_some());
        let before = std::mem::replace(&mut self.state, state);
        let earlier = self.record.clone();
        self.replace_record(record);
        self.observe();
        self.reset_linger();
        if self.record.is_stopped() {
            self.services.table.release_holds(&self.record.id);
        }
        if matches!(self.state, State::Paused(_) | State::Gone) {
            (self.slot, self.checkpoints) = (None, Checkpoints::new());
        }
        // Before the VM ends, which takes time, so that a crash meanwhile does not lose the event.
        match event {
            // These are no steps in its life as clients know it, so webhooks are not told.
            records::Event::Hibernated | records::Event::Woken => {
                self.services.history.note(&self.record.id, event);
            }
            _ => self.services.history.mark(&self.record, event),
        }
        // Clients whose streams break ask at once whether the sandbox is still there.
        match self.state {
            State::Gone => {
                self.services.table.remove(&self.record);
                self.watch.tell_followers(None);
            }
            _ => self.hold_requests(false),
        }
        if let State::Running(vm) = before {
            self.services.report_stop(&earlier).await;
            vm.end().await;
        }
    }

    fn note_stall(&self, time: Duration) {
        let ms = time.as_millis().try_into().unwrap_or(u64::MAX);
        if ms > 0 {
            self.services.history.note(&self.record.id, records::Event::Stalled { ms });
        }
    }
}

fn no_vm(record: &Record) -> Error {
    Error::Conflict(format!("sandbox {} is paused", record.id))
}
