//! Keeps warm VMs of the templates that are in demand. `docs/node.md` says what users notice.

mod demand;
mod rest;
mod warm;

pub(crate) use warm::Warm;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use coppice_layers::LayerId;
use coppice_protocol::error_chain;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use self::demand::Demand;
use self::rest::Rest;
use crate::error::Result;
use crate::node::Node;
use crate::store::Snapshot;

/// The most warm VMs, unless that is set.
const FOR_EACH_CORE: usize = 4;
const ROUND: Duration = Duration::from_millis(250);
/// How long a template that failed to warm, perhaps slowly, leaves the turns to others.
const BARRED: Duration = Duration::from_secs(300);

/// A snapshot's layers.
type Key = Vec<LayerId>;

pub(crate) struct Pool {
    most: AtomicUsize,
    shelves: Mutex<HashMap<Key, Shelf>>,
    asked: Notify,
    /// Each start holds a clone until its first command is likely to be over.
    pub(crate) rush: Arc<()>,
}

#[derive(Default)]
struct Shelf {
    demand: Demand,
    /// Present once it is in demand, until warming it fails or its template is removed.
    snapshot: Option<Arc<Snapshot>>,
    ready: Vec<Warm>,
    warming: usize,
    failed_at: Option<Instant>,
}

impl Pool {
    pub(crate) fn new(most: Option<u16>, cores: usize) -> Self {
        let (shelves, asked, rush) = Default::default();
        Self { most: most.map_or(cores * FOR_EACH_CORE, usize::from).into(), shelves, asked, rush }
    }

    /// Notes a create, and gives it a VM if there is one.
    pub(crate) fn take(&self, snapshot: &Arc<Snapshot>) -> Option<Warm> {
        if self.most.load(Relaxed) == 0 {
            return None;
        }
        let mut shelves = self.shelves.lock();
        let shelf = shelves.entry(snapshot.manifest.layers()).or_default();
        shelf.demand.note(Instant::now());
        if shelf.demand.is_high() && !shelf.is_barred() {
            shelf.snapshot.get_or_insert_with(|| snapshot.clone());
        }
        self.asked.notify_one();
        shelf.ready.pop()
    }

    /// Its VMs end in the next round, and so let go of its layers.
    pub(crate) fn forget(&self, snapshot: &Snapshot) {
        self.shelves.lock().get_mut(&snapshot.manifest.layers()).map(Shelf::close);
    }

    pub(crate) fn len(&self) -> usize {
        self.shelves.lock().values().map(|shelf| shelf.ready.len()).sum()
    }

    /// The VMs to end so as to fit in `room`, and up to `starts` snapshots to warm.
    fn plan(&self, room: usize, starts: usize) -> (Vec<Warm>, Vec<Arc<Snapshot>>) {
        let (mut shelves, now) = (self.shelves.lock(), Instant::now());
        shelves.retain(|_, it| {
            it.demand.age(now) || it.ready.len() + it.warming > 0 || it.is_barred()
        });
        let mut stocked: Vec<_> = shelves.values_mut().filter(|it| it.is_stocked()).collect();
        let wanted =
            |shelf: &&mut Shelf| shelf.snapshot.as_ref().map_or(0, |_| shelf.demand.wanted());
        let shares = demand::share(room, &stocked.iter().map(wanted).collect::<Vec<_>>());
        let mut stocked: Vec<_> = stocked.iter_mut().zip(shares).collect();
        stocked.sort_by_key(|(shelf, _)| shelf.ready.len() + shelf.warming);
        let (mut surplus, mut lacking) = (Vec::new(), Vec::new());
        for (shelf, share) in stocked {
            surplus.extend(shelf.ready.drain(share.min(shelf.ready.len())..));
            while shelf.ready.len() + shelf.warming < share && lacking.len() < starts {
                shelf.warming += 1;
                lacking.extend(shelf.snapshot.clone());
            }
        }
        (surplus, lacking)
    }

    fn stock(&self, key: Key, made: Result<Warm>) {
        let mut shelves = self.shelves.lock();
        let shelf = shelves.entry(key).or_default();
        shelf.warming = shelf.warming.saturating_sub(1);
        match made {
            Ok(warm) => shelf.ready.push(warm),
            Err(error) => {
                tracing::debug!(error = error_chain(&error), "a template gets no warm VMs");
                shelf.close();
                shelf.failed_at = Some(Instant::now());
            }
        }
    }
}

impl Shelf {
    /// Its demand has to build up again.
    fn close(&mut self) {
        (self.snapshot, self.demand) = (None, Demand::default());
    }

    fn is_barred(&self) -> bool {
        self.failed_at.is_some_and(|at| at.elapsed() < BARRED)
    }

    fn is_stocked(&self) -> bool {
        self.snapshot.is_some() || !self.ready.is_empty()
    }
}

impl Node {
    /// Replaces the most warm VMs that the node was opened with.
    pub fn limit_pool(&self, most: usize) {
        self.pool.most.store(most, Relaxed);
    }

    /// It returns when the node closes, and leaves no warm VM.
    pub(crate) async fn keep_warming(self: Arc<Self>) {
        let (pool, mut warming) = (&self.pool, JoinSet::new());
        let mut rest = Rest::new(Instant::now());
        while !self.closing.is_cancelled() {
            let is_open = self.takes_work() && self.open.try_read().is_ok_and(|open| *open);
            let is_at_ease = self.governor.is_at_ease();
            if !is_at_ease && pool.len() > 0 {
                rest.begin(Instant::now());
            }
            let may_fill = is_open && is_at_ease && rest.is_over(Instant::now());
            let room = if may_fill { pool.most.load(Relaxed) } else { 0 };
            let is_calm = Arc::strong_count(&pool.rush) <= self.cores.div_ceil(2);
            let starts = if is_calm { self.cores.div_ceil(4) - warming.len() } else { 0 };
            let (surplus, lacking) = pool.plan(room, starts);
            for snapshot in lacking {
                let node = self.clone();
                warming.spawn(async move {
                    node.pool.stock(snapshot.manifest.layers(), Warm::new(&node, &snapshot).await);
                });
            }
            join_all(surplus.into_iter().map(|warm| warm.instance.end(&self))).await;
            let is_unused = pool.shelves.lock().is_empty();
            tokio::select! {
                () = pool.asked.notified(), if is_unused => {}
                () = tokio::time::sleep(ROUND), if !is_unused => {}
                Some(_) = warming.join_next() => {}
                () = self.closing.cancelled() => {}
            }
        }
        warming.join_all().await;
        let shelves = std::mem::take(&mut *pool.shelves.lock());
        let left: Vec<_> = shelves.into_values().flat_map(|shelf| shelf.ready).collect();
        join_all(left.into_iter().map(|warm| warm.instance.end(&self))).await;
    }
}
