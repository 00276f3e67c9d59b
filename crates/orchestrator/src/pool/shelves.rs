//! One pool: a shelf for each kind of item that is in demand, and their shares of the room.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use coppice_protocol::error_chain;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::demand::{self, Demand};
use crate::error::Result;
use crate::node::Node;

/// How long a kind that failed to be made, perhaps slowly, leaves the turns to others.
const BARRED: Duration = Duration::from_secs(300);

pub(crate) trait Item: Sized + Send + 'static {
    const NAME: &str;
    /// What one is made from.
    type Order: Clone + Send + Sync;
    /// Equal for orders that the same item serves.
    type Kind: Eq + Hash + Send;

    fn kind(order: &Self::Order) -> Self::Kind;
    fn make(node: &Node, order: &Self::Order) -> impl Future<Output = Result<Self>> + Send;
    fn end(self, node: &Node) -> impl Future<Output = ()> + Send;
}

pub(crate) struct Shelves<T: Item> {
    most: AtomicUsize,
    shelves: Mutex<HashMap<T::Kind, Shelf<T>>>,
    pub(super) asked: Notify,
}

struct Shelf<T: Item> {
    demand: Demand,
    /// Present once it is in demand, until making one fails or the kind is forgotten.
    order: Option<T::Order>,
    ready: Vec<T>,
    making: usize,
    failed_at: Option<Instant>,
}

impl<T: Item> Shelves<T> {
    pub(super) fn new(most: usize) -> Self {
        Self { most: most.into(), shelves: Mutex::default(), asked: Notify::new() }
    }

    pub(super) fn limit(&self, most: usize) {
        self.most.store(most, Relaxed);
    }

    /// Notes a start, and gives it an item if there is one.
    pub(crate) fn take(&self, order: &T::Order) -> Option<T> {
        self.note(order, 1, |shelf| shelf.ready.pop())?
    }

    pub(crate) fn take_any(&self) -> Option<T> {
        self.shelves.lock().values_mut().find_map(|shelf| shelf.ready.pop())
    }

    /// Notes enough starts at once for `count` items to be wanted.
    pub(super) fn expect(&self, order: &T::Order, count: usize) {
        self.note(order, count.max(demand::LEAST_STARTS), |_| ());
    }

    fn note<R>(
        &self,
        order: &T::Order,
        starts: usize,
        then: impl FnOnce(&mut Shelf<T>) -> R,
    ) -> Option<R> {
        if self.most.load(Relaxed) == 0 {
            return None;
        }
        let mut shelves = self.shelves.lock();
        let shelf = shelves.entry(T::kind(order)).or_insert_with(Shelf::new);
        (0..starts).for_each(|_| shelf.demand.note(Instant::now()));
        if shelf.demand.is_high() && !shelf.is_barred() {
            shelf.order.get_or_insert_with(|| order.clone());
        }
        self.asked.notify_one();
        Some(then(shelf))
    }

    /// Its items end in the next round, and so let go of what they hold.
    pub(crate) fn forget(&self, kind: &T::Kind) {
        self.shelves.lock().get_mut(kind).map(Shelf::close);
    }

    /// The same, and no more are made for a while.
    pub(crate) fn bar(&self, kind: &T::Kind) {
        self.shelves.lock().get_mut(kind).map(Shelf::bar);
    }

    pub(crate) fn len(&self) -> u32 {
        let len: usize = self.shelves.lock().values().map(|shelf| shelf.ready.len()).sum();
        len.try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn is_unused(&self) -> bool {
        self.shelves.lock().is_empty()
    }

    /// The items to end, which is all unless it `may_fill`, and up to `starts` orders to make.
    pub(super) fn plan(&self, may_fill: bool, starts: usize) -> (Vec<T>, Vec<T::Order>) {
        let (mut shelves, now) = (self.shelves.lock(), Instant::now());
        shelves.retain(|_, it| it.demand.age(now) || it.count() > 0 || it.is_barred());
        let stocked: Vec<_> = shelves.values_mut().filter(|it| it.is_stocked()).collect();
        let wanted = stocked.iter().map(|it| it.order.as_ref().map_or(0, |_| it.demand.wanted()));
        let room = if may_fill { self.most.load(Relaxed) } else { 0 };
        let shares = demand::share(room, &wanted.collect::<Vec<_>>());
        let mut stocked: Vec<_> = stocked.into_iter().zip(shares).collect();
        stocked.sort_by_key(|(shelf, _)| shelf.count());
        let (mut surplus, mut lacking) = (Vec::new(), Vec::new());
        for (shelf, share) in stocked {
            surplus.extend(shelf.ready.drain(share.min(shelf.ready.len())..));
            while shelf.count() < share && lacking.len() < starts {
                shelf.making += 1;
                lacking.extend(shelf.order.clone());
            }
        }
        (surplus, lacking)
    }

    pub(super) fn stock(&self, order: &T::Order, made: Result<T>) {
        let mut shelves = self.shelves.lock();
        let shelf = shelves.entry(T::kind(order)).or_insert_with(Shelf::new);
        shelf.making = shelf.making.saturating_sub(1);
        match made {
            Ok(item) => shelf.ready.push(item),
            Err(error) => {
                tracing::info!(error = error_chain(&error), "cannot make a {}", T::NAME);
                shelf.bar();
            }
        }
    }

    pub(super) fn clear(&self) -> Vec<T> {
        self.shelves.lock().drain().flat_map(|(_, shelf)| shelf.ready).collect()
    }
}

impl<T: Item> Shelf<T> {
    fn new() -> Self {
        Self {
            demand: Demand::default(),
            order: None,
            ready: Vec::new(),
            making: 0,
            failed_at: None,
        }
    }

    fn count(&self) -> usize {
        self.ready.len() + self.making
    }

    /// Its demand has to build up again.
    fn close(&mut self) {
        (self.order, self.demand) = (None, Demand::default());
    }

    fn bar(&mut self) {
        self.close();
        self.failed_at = Some(Instant::now());
    }

    fn is_barred(&self) -> bool {
        self.failed_at.is_some_and(|at| at.elapsed() < BARRED)
    }

    fn is_stocked(&self) -> bool {
        self.order.is_some() || !self.ready.is_empty()
    }
}
