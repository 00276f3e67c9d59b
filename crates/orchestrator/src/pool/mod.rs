//! Makes ahead of time what starts are likely to need. `docs/node.md` says what users notice.

mod blank;
mod demand;
mod rest;
mod shelves;
mod spare;
mod warm;

pub(crate) use blank::Blank;
pub(crate) use spare::{Shape, Spare};
pub(crate) use warm::Warm;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::JoinSet;

use self::rest::Rest;
use self::shelves::{Item, Shelves};
use crate::node::Node;
use crate::store::Snapshot;

/// The most warm VMs, unless that is set.
const WARM_FOR_EACH_CORE: usize = 4;
/// The most spares, unless that is set. They hold no guest, and so cost far less.
const SPARES_FOR_EACH_WARM: usize = 8;
const ROUND: Duration = Duration::from_millis(250);

pub(crate) struct Pool {
    pub(crate) warm: Shelves<Warm>,
    pub(crate) spares: Shelves<Spare>,
    empties: blank::Empties,
    /// Each start holds a clone until its first command is likely to be over.
    pub(crate) rush: Arc<()>,
}

impl Pool {
    pub(crate) fn new(warm: Option<u16>, spares: Option<u16>, cores: usize) -> Self {
        let warm = warm.map_or(cores * WARM_FOR_EACH_CORE, usize::from);
        let spares = spares.map_or(warm * SPARES_FOR_EACH_WARM, usize::from);
        let (empties, rush) = Default::default();
        Self { warm: Shelves::new(warm), spares: Shelves::new(spares), empties, rush }
    }
}

impl Node {
    /// Replaces the most warm VMs that the node was opened with.
    pub fn limit_pool(&self, most: usize) {
        self.pool.warm.limit(most);
    }

    /// Has the node keep `count` spares and no more, as after such a burst of starts of `snapshot`.
    pub fn expect_starts(&self, snapshot: &Snapshot, count: usize) {
        self.pool.spares.limit(count);
        Shape::of(self, snapshot).iter().for_each(|shape| self.pool.spares.expect(shape, count));
    }

    /// Whether the work that follows a start is over, apart from filling the pools.
    pub fn is_calm(&self) -> bool {
        Arc::strong_count(&self.pool.rush) == 1
    }

    /// It returns when the node closes, and leaves the pools empty.
    pub(crate) async fn keep_pools(self: Arc<Self>) {
        tokio::join!(self.keep_stocked(&self.pool.warm), self.keep_stocked(&self.pool.spares));
    }

    async fn keep_stocked<T: Item>(self: &Arc<Self>, shelves: &Shelves<T>) {
        let (mut making, mut rest) = (JoinSet::new(), Rest::new(Instant::now()));
        while !self.closing.is_cancelled() {
            let is_open = self.takes_work() && self.open.try_read().is_ok_and(|open| *open);
            let is_at_ease = self.governor.is_at_ease() && self.disk_refusal().is_none();
            if !is_at_ease && shelves.len() > 0 {
                rest.begin(Instant::now());
            }
            let may_fill = is_open && is_at_ease && rest.is_over(Instant::now());
            let has_time = Arc::strong_count(&self.pool.rush) <= self.cores.div_ceil(2);
            let starts = if has_time { self.cores.div_ceil(4) - making.len() } else { 0 };
            let (surplus, lacking) = shelves.plan(may_fill, starts);
            for order in lacking {
                let node = self.clone();
                making.spawn(async move { (T::make(&node, &order).await, order) });
            }
            join_all(surplus.into_iter().map(|item| item.end(self))).await;
            let is_unused = shelves.is_unused();
            tokio::select! {
                () = shelves.asked.notified(), if is_unused => {}
                () = tokio::time::sleep(ROUND), if !is_unused => {}
                Some(Ok((made, order))) = making.join_next() => shelves.stock(&order, made),
                () = self.closing.cancelled() => {}
            }
        }
        for (made, order) in making.join_all().await {
            shelves.stock(&order, made);
        }
        join_all(shelves.clear().into_iter().map(|item| item.end(self))).await;
    }
}
