//! The task that owns one sandbox.
//!
//! ```text
//!            create, fork          pause, expiry with auto-pause
//!           -------------> Running -----------------------------> Paused
//!  snapshot, fork, rollback  |  ^ <------------------------------   |
//!  leave it running          |        connect, request, rollback    |
//!                            +--> Gone <----------------------------+
//!            kill, expiry, lost           kill, retention
//! ```
//!
//! A running sandbox may also hibernate: it is saved as for a pause, and the next request wakes it.
//!
//! In a cluster it may also go to another node, which ends its task here.
//!
//! Requests wait in a queue, so they cannot race, and a client that hangs up cancels nothing. A
//! transition takes effect when the catalog has its record: before that, a failure or a crash
//! leaves the sandbox as it was.

mod checkpoints;
mod ending;
mod health;
mod moving;
mod sleep;
mod transitions;

use std::sync::Arc;
use std::time::Duration;

use coppice_protocol::error_chain;
use coppice_protocol::records::{self, EndReason};
use coppice_supervise::catch;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tracing::{Instrument, Span};

use self::checkpoints::Checkpoints;
use self::health::Health;
use crate::capture::{Flush, Keep};
use crate::error::{Error, Result};
use crate::history::Watch;
use crate::instance::Instance;
use crate::keys::Slot;
use crate::member::Exclusive;
use crate::merge::Merged;
use crate::node::Node;
use crate::record::{self, Record};
use crate::store::Snapshot;
use crate::table::Status;
use crate::volumes::Hold;

/// How long to wait before trying again what failed at a deadline.
const RETRY_SECONDS: u32 = 10;

type Job = Box<dyn for<'a> FnOnce(&'a mut Sandbox) -> BoxFuture<'a, ()> + Send>;
pub(crate) type Queue = mpsc::UnboundedSender<Job>;

pub(crate) enum State {
    Running(Box<Instance>),
    /// Paused or hibernated, as its record says.
    Saved(Arc<Snapshot>),
    Gone,
}

/// What a sandbox keeps from others.
#[derive(Default)]
pub(crate) struct Claims {
    /// While it runs.
    pub(crate) slot: Option<Slot>,
    pub(crate) holds: Vec<Hold>,
    pub(crate) until_recorded: Vec<Exclusive>,
}

impl Claims {
    pub(crate) fn of(slot: Slot) -> Self {
        Self { slot: Some(slot), ..Self::default() }
    }
}

pub(crate) struct Sandbox {
    node: Arc<Node>,
    record: Arc<Record>,
    state: State,
    claims: Claims,
    watch: Arc<Watch>,
    queue: Queue,
    /// At most one merge.
    merging: JoinSet<Result<Merged>>,
    retry_at: Timestamp,
    checkpoints: Checkpoints,
    health: Health,
}

enum Event {
    Job(Job),
    Deadline,
    Lost(String),
    Merged(Result<Merged>),
    Checkpoint(checkpoints::Step),
    /// Whether envd answered.
    Probed(bool),
}

impl Status {
    /// Runs `work` in the sandbox's task, after all that was asked before.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        node: &Node,
        work: impl for<'a> FnOnce(&'a mut Sandbox) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        let ((reply, answer), asker) = (oneshot::channel(), Span::current());
        let job: Job = Box::new(|sandbox| {
            Box::pin(async { drop(reply.send(work(sandbox).await)) }.instrument(asker))
        });
        // If the task has ended, or the job panics, the job is dropped and `answer` says so.
        let _ = self.queue.send(job);
        answer.await.map_err(|_| match self.queue.is_closed() {
            true => node.table.missing(&self.record.owner, &self.record.id),
            false => Error::Internal("the node met a bug of its own; see its log".into()),
        })?
    }
}

impl Sandbox {
    /// Starts the task of a sandbox that the catalog has.
    pub(crate) fn spawn(
        node: &Arc<Node>,
        record: Arc<Record>,
        mut state: State,
        mut claims: Claims,
    ) {
        claims.until_recorded.clear();
        let watch = Watch::new(&record.id, &node.history);
        if let State::Running(instance) = &mut state {
            instance.observe(&record, &watch);
        }
        let (queue, jobs) = mpsc::unbounded_channel();
        let (merging, retry_at, checkpoints) = (JoinSet::new(), Timestamp::MIN, Checkpoints::new());
        let sandbox = Self {
            node: node.clone(),
            record,
            state,
            claims,
            watch,
            queue,
            merging,
            retry_at,
            checkpoints,
            health: Health::default(),
        };
        sandbox.publish();
        node.tasks.spawn(sandbox.run(jobs));
    }

    async fn run(mut self, mut jobs: mpsc::UnboundedReceiver<Job>) {
        while !matches!(self.state, State::Gone) {
            let event = self.next(&mut jobs).await;
            // Boxed, so that an idle sandbox does not hold the room for a transition.
            if catch("a sandbox's task", Box::pin(self.apply(event))).await.is_none() {
                Box::pin(self.recover_from_panic()).await;
            }
        }
    }

    /// Leaves the sandbox as a transition that failed would: running if it was, and so recorded.
    async fn recover_from_panic(&mut self) {
        self.retry_at = record::after(RETRY_SECONDS);
        match &self.state {
            State::Gone => return self.node.table.remove(&self.record),
            State::Running(instance) => instance.thaw().await,
            State::Saved(_) => {}
        }
        self.publish();
        if let Err(error) = self.confirm().await {
            tracing::warn!(sandbox = self.record.id, error = error_chain(&error), "cannot record");
        }
    }

    async fn next(&mut self, jobs: &mut mpsc::UnboundedReceiver<Job>) -> Event {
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
            match &self.state {
                State::Running(instance) => instance.lost().await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            reason = lost => Event::Lost(reason),
            () = deadline => Event::Deadline,
            Some(merged) = self.merging.join_next() => Event::Merged(merged.unwrap_or_else(|e| Err(e.into()))),
            step = self.checkpoints.next(&self.record) => Event::Checkpoint(step),
            has_answered = self.health.next(&self.state) => Event::Probed(has_answered),
            Some(job) = jobs.recv() => Event::Job(job),
        }
    }

    async fn apply(&mut self, event: Event) {
        let (what, result) = match event {
            Event::Job(job) => return job(self).await,
            Event::Merged(merged) => ("merge", async { self.take_merged(merged?).await }.await),
            Event::Checkpoint(step) => ("take a checkpoint", self.secure(step).await),
            Event::Probed(has_answered) => {
                ("record its health", self.note_probe(has_answered).await)
            }
            // It is taken up again from its row, as after a crash of the node.
            Event::Lost(detail) if self.record.checkpoint.is_some() => {
                self.node.history.note(&self.record.id, records::Event::VmFailed { detail });
                self.depart().await;
                return self.node.store.member.iter().for_each(|it| it.doubt(&self.record.id));
            }
            Event::Lost(reason) => ("clean up", self.end(EndReason::Lost, Some(reason)).await),
            Event::Deadline => {
                let policy = self.record.policy;
                let must_wake = self.record.is_spilled() && self.record.end_at > Timestamp::now();
                let result = match policy.auto_pause && !self.record.is_paused() {
                    _ if must_wake => self.rouse().await,
                    true => {
                        self.pause(Keep::memory_if(!policy.auto_pause_disk_only), Flush::Try).await
                    }
                    false => self.end(EndReason::Expired, None).await,
                };
                if result.is_err() {
                    self.retry_at = record::after(RETRY_SECONDS);
                }
                ("expire or wake", result)
            }
        };
        if let Err(error) = result
            && !matches!(error, Error::Elsewhere(_))
        {
            tracing::warn!(sandbox = self.record.id, error = error_chain(&error), "cannot {what}");
        }
    }

    fn status(&self) -> Status {
        let instance =
            if let State::Running(instance) = &self.state { Some(instance) } else { None };
        Status {
            record: self.record.clone(),
            link: instance.map(|it| it.link.clone()),
            meter: instance.map(|it| it.vm.meter()),
            switch: instance.map(|it| it.vm.switch()),
            queue: self.queue.clone(),
            watch: self.watch.clone(),
        }
    }

    fn publish(&self) {
        self.node.table.put(self.status());
    }

    /// Makes new proxied requests wait in the queue until the next [`Self::publish`].
    fn hold_requests(&self) {
        self.node.table.put(Status { link: None, ..self.status() });
    }

    /// Changes the record in a way that leaves the phase as it is.
    async fn update(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = Record::clone(&self.record);
        change(&mut record);
        let state = match &self.state {
            State::Saved(snapshot) => &snapshot.state[..],
            _ => &[],
        };
        save(&self.node, &record, state).await?;
        self.replace_record(record);
        self.publish();
        Ok(())
    }

    /// Follows the catalog. The layers that only the old record named can now be freed.
    fn replace_record(&mut self, record: Record) {
        let old = std::mem::replace(&mut self.record, Arc::new(record));
        drop(self.node.store.pin(&old.layers()));
    }

    /// Enters a state whose record the catalog has, and ends the VM of the one before.
    async fn enter(&mut self, record: Record, mut state: State, event: records::Event) {
        match &mut state {
            State::Running(instance) => instance.observe(&record, &self.watch),
            State::Saved(_) if record.is_paused() => {
                (self.claims.slot, self.checkpoints) = (None, Checkpoints::new());
            }
            State::Saved(_) => {}
            State::Gone => self.claims = Claims::default(),
        }
        self.note_stall(self.stalled());
        self.health = Health::default();
        let before = std::mem::replace(&mut self.state, state);
        self.replace_record(record);
        // Before the VM ends, which takes time, so that a crash meanwhile does not lose the event.
        match event {
            // These are no steps in its life as clients know it, so webhooks are not told.
            records::Event::Hibernated | records::Event::Woken => {
                self.node.history.note(&self.record.id, event);
            }
            _ => self.node.history.mark(&self.record, event),
        }
        // Clients whose streams break ask at once whether the sandbox is still there.
        match self.state {
            State::Gone => self.node.table.remove(&self.record),
            _ => self.publish(),
        }
        if let State::Running(instance) = before {
            instance.end(&self.node).await;
        }
    }

    /// How long its present VM has waited for the host's CPUs.
    pub(crate) fn stalled(&self) -> Duration {
        let State::Running(instance) = &self.state else { return Duration::ZERO };
        instance.vm.meter().stalled()
    }

    fn note_stall(&self, time: Duration) {
        let ms = time.as_millis().try_into().unwrap_or(u64::MAX);
        if ms > 0 {
            self.node.history.note(&self.record.id, records::Event::Stalled { ms });
        }
    }
}

/// Writes a sandbox's record, without syncing it.
pub(crate) async fn save(node: &Node, record: &Record, state: &[u8]) -> Result<()> {
    let mut steps = node.steps("record");
    steps.fails_at("begin")?;
    match &node.store.member {
        Some(member) => member.save(record, state).await?,
        None => node.store.catalog.put_sandbox(record.row(&record.layers(), state)).await?,
    }
    steps.lap("write");
    Ok(())
}
