//! The node's sandboxes, as readers see them without waiting for any sandbox's task.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::RwLock;

use crate::error::{Error, Result};
use crate::history::Watch;
use crate::link::Link;
use crate::record::Record;
use crate::sandbox::Queue;

/// How many lost sandboxes are remembered, to tell their owners why.
const LOST_KEPT: usize = 1024;

/// A sandbox's place in a listing: when it started, and its ID.
pub type Position = (Timestamp, String);

#[derive(Clone)]
pub struct Status {
    pub record: Arc<Record>,
    /// Absent while it has no VM, or is changing state.
    pub link: Option<Arc<Link>>,
    /// Absent while it has no VM.
    pub meter: Option<coppice_vmm::Meter>,
    pub(crate) switch: Option<coppice_vmm::Switch>,
    pub(crate) queue: Queue,
    pub(crate) watch: Arc<Watch>,
}

#[derive(Default)]
pub(crate) struct Table(RwLock<Inner>);

#[derive(Default)]
struct Inner {
    by_id: HashMap<String, Status>,
    by_age: BTreeMap<Position, Arc<Record>>,
    /// ID, owner and reason.
    lost: VecDeque<[String; 3]>,
    /// How many this node has found lost since it started.
    lost_count: u64,
    /// Those that went to other nodes, for the requests that were on their way here.
    moved: VecDeque<String>,
}

impl Record {
    pub fn position(&self) -> Position {
        (self.started_at, self.id.clone())
    }
}

impl Table {
    pub(crate) fn put(&self, status: Status) {
        let mut inner = self.0.write();
        inner.by_age.insert(status.record.position(), status.record.clone());
        inner.by_id.insert(status.record.id.clone(), status);
    }

    pub(crate) fn remove(&self, record: &Record) {
        let mut inner = self.0.write();
        inner.by_age.remove(&record.position());
        inner.by_id.remove(&record.id);
    }

    pub(crate) fn note_lost(&self, record: &Record, reason: &str) {
        tracing::warn!(sandbox = record.id, reason, "lost a sandbox");
        self.0.write().lost_count += 1;
        self.note_gone(&record.id, Some([&record.owner, reason]));
    }

    pub(crate) fn lost_count(&self) -> u64 {
        self.0.read().lost_count
    }

    /// For a sandbox that no node has, perhaps with its owner and why it was lost.
    pub(crate) fn note_gone(&self, id: &str, lost: Option<[&str; 2]>) {
        let mut inner = self.0.write();
        inner.moved.retain(|moved| moved != id);
        if let Some([owner, reason]) = lost {
            inner.lost.retain(|[known, ..]| known != id);
            inner.lost.truncate(LOST_KEPT - 1);
            inner.lost.push_front([id, owner, reason].map(str::to_owned));
        }
    }

    pub(crate) fn note_moved(&self, id: &str) {
        let moved = &mut self.0.write().moved;
        moved.truncate(LOST_KEPT - 1);
        moved.push_front(id.to_owned());
    }

    pub(crate) fn get(&self, id: &str) -> Option<Status> {
        self.0.read().by_id.get(id).cloned()
    }

    pub(crate) fn owned(&self, owner: &str, id: &str) -> Result<Status> {
        let status = self.get(id).filter(|status| status.record.owner == owner);
        status.ok_or_else(|| self.missing(owner, id))
    }

    pub(crate) fn missing(&self, owner: &str, id: &str) -> Error {
        let inner = self.0.read();
        if inner.moved.iter().any(|moved| moved == id) {
            return Error::moved(id);
        }
        Error::NotFound(match inner.lost.iter().find(|[i, o, _]| i == id && o == owner) {
            Some([.., reason]) => format!("sandbox {id} was lost: {reason}"),
            None => format!("sandbox {id} was not found"),
        })
    }

    pub(crate) fn all(&self) -> Vec<Status> {
        self.0.read().by_id.values().cloned().collect()
    }

    pub(crate) fn awake(&self) -> Vec<Status> {
        self.0.read().by_id.values().filter(|status| status.meter.is_some()).cloned().collect()
    }

    pub(crate) fn list(
        &self,
        ascending: bool,
        after: Option<Position>,
        limit: usize,
        wanted: impl Fn(&Record) -> bool,
    ) -> Vec<Arc<Record>> {
        let inner = self.0.read();
        let after = after.map_or(Bound::Unbounded, Bound::Excluded);
        let entries: Box<dyn Iterator<Item = _>> = match ascending {
            true => Box::new(inner.by_age.range((after, Bound::Unbounded))),
            false => Box::new(inner.by_age.range((Bound::Unbounded, after)).rev()),
        };
        entries.map(|(_, record)| record).filter(|r| wanted(r)).take(limit).cloned().collect()
    }
}
