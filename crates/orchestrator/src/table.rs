//! The node's sandboxes, as readers see them without waiting for any sandbox's task.
//!
//! A paused sandbox that has nothing to do is parked: it has no task, and only its record is in
//! memory. The next request gives it a task again.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::Hash;
use std::ops::Bound;
use std::sync::Arc;

use coppice_library::Hold;
use coppice_machine::{Link, guest};
use coppice_model::{Defaults, Error, Page, Position, Record, Result, Runtime};
use coppice_protocol::records::Verdict;
use coppice_vmm::{Meter, Switch};
use jiff::Timestamp;
use parking_lot::RwLock;
use tokio::sync::mpsc;

use crate::history::Watch;
use crate::request::Message;

/// How many lost sandboxes are remembered, to tell their owners why.
const LOST_KEPT: usize = 1024;

pub(crate) type Queue = mpsc::UnboundedSender<Message>;
pub(crate) type Inbox = mpsc::UnboundedReceiver<Message>;

#[derive(Clone)]
pub struct Status {
    pub record: Arc<Record>,
    /// Absent while it has no VM, or is changing state.
    pub link: Option<Arc<Link>>,
    /// Both are absent while it has no VM.
    pub meter: Option<Meter>,
    pub switch: Option<Switch>,
    pub(crate) watch: Arc<Watch>,
}

impl Status {
    pub(crate) fn without_vm(record: Arc<Record>, watch: Arc<Watch>) -> Self {
        Self { record, link: None, meter: None, switch: None, watch }
    }

    /// Why a request to its envd would only hang, if it would.
    pub async fn envd_failure(&self) -> Option<String> {
        let since = self.record.unresponsive_since()?;
        guest::check_health(self.link.as_ref()?).await.err()?;
        let verdict = self.record.verdict().map(|it| format!("; {it}")).unwrap_or_default();
        Some(format!(
            "The sandbox is unresponsive: its envd has not answered since {since:.0}{verdict}"
        ))
    }
}

/// What became of a message for a sandbox.
pub(crate) enum Delivery {
    Sent(Queue),
    Parked(Status, Message),
    Missing,
}

#[derive(Default)]
pub struct Table(RwLock<Inner>);

#[derive(Default)]
struct Inner {
    /// By ID, like the next two.
    active: HashMap<String, (Status, Queue)>,
    parked: HashMap<String, (Arc<Record>, Arc<Watch>)>,
    /// The volumes that each writes.
    holds: HashMap<String, Vec<Hold>>,
    by_age: BTreeMap<Position, Arc<Record>>,
    /// When the retention of parked sandboxes ends, with their IDs.
    deadlines: BTreeSet<(Timestamp, String)>,
    runtimes: Interned<Runtime>,
    defaults: Interned<Defaults>,
    lost: VecDeque<Lost>,
    /// How many this node has found lost since it started.
    lost_count: u64,
    /// Those that went to other nodes, for the requests that were on their way here.
    moved: VecDeque<String>,
}

/// What is remembered of a sandbox that was lost.
pub struct Lost {
    pub id: String,
    pub owner: String,
    pub detail: String,
    pub verdict: Option<Verdict>,
}

/// Values that are equal in many records, and larger than all the rest of one.
struct Interned<T>(HashSet<Arc<T>>);

impl<T> Default for Interned<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: Eq + Hash> Interned<T> {
    fn share(&mut self, value: &mut Arc<T>) {
        if let Some(known) = self.0.get(value) {
            return value.clone_from(known);
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|known| Arc::strong_count(known) > 1);
        }
        self.0.insert(value.clone());
    }
}

impl Inner {
    fn activate(&mut self, status: Status) -> (Queue, Inbox) {
        let (queue, inbox) = mpsc::unbounded_channel();
        self.by_age.insert(status.record.position(), status.record.clone());
        self.active.insert(status.record.id.clone(), (status, queue.clone()));
        (queue, inbox)
    }

    fn park(&mut self, mut record: Record, watch: Arc<Watch>) {
        self.defaults.share(&mut record.manifest.defaults);
        if let Some(memory) = &mut record.manifest.memory {
            self.runtimes.share(&mut memory.runtime);
        }
        let record = Arc::new(record);
        self.deadlines.extend(record.deadline().map(|at| (at, record.id.clone())));
        self.by_age.insert(record.position(), record.clone());
        self.parked.insert(record.id.clone(), (record, watch));
    }

    /// False if `record` is not, or no longer, that of a parked sandbox.
    fn take_parked(&mut self, record: &Arc<Record>) -> bool {
        let is_current = self.parked.get(&record.id).is_some_and(|it| Arc::ptr_eq(&it.0, record));
        if is_current {
            self.parked.remove(&record.id);
            record.deadline().map(|at| self.deadlines.remove(&(at, record.id.clone())));
        }
        is_current
    }

    fn parked(&self, id: &str) -> Option<Status> {
        self.parked.get(id).cloned().map(|(record, watch)| Status::without_vm(record, watch))
    }

    fn remove(&mut self, record: &Record) {
        self.active.remove(&record.id);
        self.holds.remove(&record.id);
        self.by_age.remove(&record.position());
    }

    fn note_moved(&mut self, id: &str) {
        self.moved.truncate(LOST_KEPT - 1);
        self.moved.push_front(id.to_owned());
    }
}

impl Table {
    /// Adds a sandbox that is to have a task, and returns where that gets its requests.
    pub(crate) fn add(&self, status: Status) -> Inbox {
        self.0.write().activate(status).1
    }

    pub(crate) fn add_parked(&self, record: Record, watch: Arc<Watch>) {
        self.0.write().park(record, watch);
    }

    /// Keeps `holds` until the sandbox is removed.
    pub(crate) fn keep_holds(&self, id: &str, holds: Vec<Hold>) {
        if !holds.is_empty() {
            self.0.write().holds.insert(id.to_owned(), holds);
        }
    }

    pub(crate) fn release_holds(&self, id: &str) {
        self.0.write().holds.remove(id);
    }

    /// The others that count as running here, and share a network with `member`.
    pub(crate) fn peers(&self, member: &Record) -> Vec<Arc<Record>> {
        if member.networks.is_empty() {
            return Vec::new();
        }
        let is_shared = |id: &String| member.networks.iter().any(|own| own.network_id == *id);
        let is_peer = |it: &&Arc<Record>| {
            it.id != member.id
                && !it.is_paused()
                && it.networks.iter().any(|it| is_shared(&it.network_id))
        };
        self.0.read().active.values().map(|(it, _)| &it.record).filter(is_peer).cloned().collect()
    }

    pub(crate) fn update(&self, status: Status) {
        let Inner { active, by_age, .. } = &mut *self.0.write();
        if let Some((known, _)) = active.get_mut(&status.record.id) {
            by_age.insert(status.record.position(), status.record.clone());
            *known = status;
        }
    }

    /// Parks a sandbox unless it has requests waiting, and says whether it did. Its task must then
    /// end. Requests are sent under the same lock, so none can come between.
    pub(crate) fn park(&self, record: &Record, inbox: &Inbox) -> bool {
        let mut inner = self.0.write();
        let removed = inbox.is_empty().then(|| inner.active.remove(&record.id)).flatten();
        removed.map(|(status, _)| inner.park(record.clone(), status.watch)).is_some()
    }

    /// Gives a parked sandbox a queue that has `message` in it, unless it has changed since `status`.
    pub(crate) fn unpark(
        &self,
        status: &Status,
        message: Message,
    ) -> std::result::Result<(Queue, Inbox), Message> {
        let mut inner = self.0.write();
        if !inner.take_parked(&status.record) {
            return Err(message);
        }
        let (queue, inbox) = inner.activate(status.clone());
        let _ = queue.send(message);
        Ok((queue, inbox))
    }

    pub(crate) fn send(&self, id: &str, message: Message) -> Delivery {
        let inner = self.0.read();
        if let Some((_, queue)) = inner.active.get(id) {
            // If the task has ended, the message is dropped, and its asker finds that out.
            let _ = queue.send(message);
            return Delivery::Sent(queue.clone());
        }
        inner.parked(id).map_or(Delivery::Missing, |status| Delivery::Parked(status, message))
    }

    /// For a sandbox's own task.
    pub(crate) fn remove(&self, record: &Record) {
        self.0.write().remove(record);
    }

    /// For a parked sandbox that has gone to another node. False if it has changed since `record`.
    pub(crate) fn remove_parked(&self, record: &Arc<Record>) -> bool {
        let mut inner = self.0.write();
        let is_current = inner.take_parked(record);
        if is_current {
            inner.remove(record);
            inner.note_moved(&record.id);
        }
        is_current
    }

    pub(crate) fn is_parked(&self, id: &str) -> bool {
        self.0.read().parked.contains_key(id)
    }

    /// Forgets every sandbox. The tasks end when they find their queues closed.
    pub(crate) fn clear(&self) {
        *self.0.write() = Inner::default();
    }

    pub(crate) fn note_lost(&self, record: &Record, reason: &str) {
        tracing::warn!(sandbox = record.id, reason, "lost a sandbox");
        self.0.write().lost_count += 1;
        let (id, owner, detail) = (record.id.clone(), record.owner.clone(), reason.to_owned());
        self.note_gone(&record.id, Some(Lost { id, owner, detail, verdict: record.verdict() }));
    }

    pub fn lost_count(&self) -> u64 {
        self.0.read().lost_count
    }

    /// For a sandbox that no node has, and that may have been lost.
    pub fn note_gone(&self, id: &str, lost: Option<Lost>) {
        let mut inner = self.0.write();
        inner.moved.retain(|moved| moved != id);
        if let Some(lost) = lost {
            inner.lost.retain(|known| known.id != id);
            inner.lost.truncate(LOST_KEPT - 1);
            inner.lost.push_front(lost);
        }
    }

    /// Whose fault it is that a sandbox was lost, for the proxy, which knows no owners.
    pub fn verdict_on_lost(&self, id: &str) -> Option<Verdict> {
        self.0.read().lost.iter().find(|lost| lost.id == id)?.verdict.clone()
    }

    pub(crate) fn note_moved(&self, id: &str) {
        self.0.write().note_moved(id);
    }

    pub fn owned(&self, owner: &str, id: &str) -> Result<Status> {
        let status = self.get(id).filter(|status| status.record.owner == owner);
        status.ok_or_else(|| self.missing(owner, id))
    }

    pub fn missing(&self, owner: &str, id: &str) -> Error {
        let inner = self.0.read();
        if inner.moved.iter().any(|moved| moved == id) {
            return Error::moved(id);
        }
        Error::NotFound(match inner.lost.iter().find(|it| it.id == id && it.owner == owner) {
            // The detail may have words of the guest's, which must not read as a verdict.
            Some(Lost { detail, verdict: Some(verdict), .. }) if verdict.evidence != *detail => {
                format!("sandbox {id} was lost: {verdict}: {}", detail.replace("fault:", "fault,"))
            }
            Some(Lost { verdict: Some(verdict), .. }) => {
                format!("sandbox {id} was lost: {verdict}")
            }
            Some(Lost { detail, .. }) => format!("sandbox {id} was lost: {detail}"),
            None => format!("sandbox {id} was not found"),
        })
    }

    pub fn get(&self, id: &str) -> Option<Status> {
        let inner = self.0.read();
        inner.active.get(id).map(|(status, _)| status.clone()).or_else(|| inner.parked(id))
    }

    /// Those that have a task, which includes all that count as running.
    pub fn active(&self) -> Vec<Status> {
        self.0.read().active.values().map(|(status, _)| status.clone()).collect()
    }

    /// Those that have a VM.
    pub fn awake(&self) -> Vec<Status> {
        let inner = self.0.read();
        inner.active.values().map(|it| &it.0).filter(|it| it.switch.is_some()).cloned().collect()
    }

    pub fn paused_count(&self) -> usize {
        let Inner { active, parked, .. } = &*self.0.read();
        parked.len() + active.values().filter(|(status, _)| status.record.is_paused()).count()
    }

    /// The parked ones whose retention has ended.
    pub(crate) fn expired(&self) -> Vec<Status> {
        let inner = self.0.read();
        let due = inner.deadlines.range(..(Timestamp::now(), String::new()));
        due.filter_map(|(_, id)| inner.parked(id)).collect()
    }

    /// Every sandbox's record, newest first.
    pub fn records(&self) -> Vec<Arc<Record>> {
        self.list(Page::ALL, |_| true)
    }

    pub(crate) fn list(&self, page: Page, wanted: impl Fn(&Record) -> bool) -> Vec<Arc<Record>> {
        let inner = self.0.read();
        let after = page.after.map_or(Bound::Unbounded, Bound::Excluded);
        let entries: Box<dyn Iterator<Item = _>> = match page.ascending {
            true => Box::new(inner.by_age.range((after, Bound::Unbounded))),
            false => Box::new(inner.by_age.range((Bound::Unbounded, after)).rev()),
        };
        entries.map(|(_, record)| record).filter(|r| wanted(r)).take(page.limit).cloned().collect()
    }
}
