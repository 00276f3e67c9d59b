//! One pool: a bucket for each kind of item that is in demand, and their shares of the room.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use std::time::Duration;

use coppice_model::Result;
use coppice_protocol::error_chain;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::demand::{self, Demand};
use crate::launcher::Launcher;

/// How long a kind that failed to be made, perhaps slowly, leaves the turns to others.
const BARRED: Duration = Duration::from_secs(300);

pub trait Item: Sized + Send + 'static {
    const NAME: &str;
    /// What one is made from.
    type Spec: Clone + Send + Sync;
    /// Equal for specs that the same item serves.
    type Kind: Eq + Hash + Send;

    fn kind(spec: &Self::Spec) -> Self::Kind;
    fn make(
        launcher: &Arc<Launcher>,
        spec: &Self::Spec,
    ) -> impl Future<Output = Result<Self>> + Send;
    fn end(self) -> impl Future<Output = ()> + Send;
}

pub struct Pool<T: Item> {
    most: usize,
    buckets: Mutex<HashMap<T::Kind, Bucket<T>>>,
    pub(super) asked: Notify,
}

struct Bucket<T: Item> {
    demand: Demand,
    /// Present once it is in demand, until making one fails or the kind is forgotten.
    spec: Option<T::Spec>,
    ready: Vec<T>,
    making: usize,
    failed_at: Option<Instant>,
}

impl<T: Item> Pool<T> {
    pub(crate) fn new(most: usize) -> Self {
        Self { most, buckets: Mutex::default(), asked: Notify::new() }
    }

    /// Notes a start, and gives it an item if there is one.
    pub(crate) fn take(&self, spec: &T::Spec) -> Option<T> {
        if self.most == 0 {
            return None;
        }
        let mut buckets = self.buckets.lock();
        let bucket = buckets.entry(T::kind(spec)).or_insert_with(Bucket::new);
        bucket.demand.note(Instant::now());
        if bucket.demand.is_high() && !bucket.is_barred() {
            bucket.spec.get_or_insert_with(|| spec.clone());
        }
        self.asked.notify_one();
        bucket.ready.pop()
    }

    pub(crate) fn take_any(&self) -> Option<T> {
        self.buckets.lock().values_mut().find_map(|bucket| bucket.ready.pop())
    }

    /// Its items end in the next round, and so let go of what they hold.
    pub(crate) fn forget(&self, is_meant: impl Fn(&T::Kind) -> bool) {
        self.buckets.lock().iter_mut().filter(|it| is_meant(it.0)).for_each(|it| it.1.close());
    }

    /// The same, and no more are made for a while.
    pub(crate) fn bar(&self, kind: &T::Kind) {
        self.buckets.lock().get_mut(kind).map(Bucket::bar);
    }

    pub fn count(&self) -> u32 {
        let len: usize = self.buckets.lock().values().map(|bucket| bucket.ready.len()).sum();
        len.try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn is_unused(&self) -> bool {
        self.buckets.lock().is_empty()
    }

    /// The items to end, which is all unless it `may_fill`, and up to `starts` specs to make.
    pub(super) fn plan(&self, may_fill: bool, starts: usize) -> (Vec<T>, Vec<T::Spec>) {
        let (mut buckets, now) = (self.buckets.lock(), Instant::now());
        buckets.retain(|_, it| it.demand.age(now) || it.count() > 0 || it.is_barred());
        let stocked: Vec<_> = buckets.values_mut().filter(|it| it.is_stocked()).collect();
        let wanted = stocked.iter().map(|it| it.spec.as_ref().map_or(0, |_| it.demand.wanted()));
        let room = if may_fill { self.most } else { 0 };
        let shares = demand::share(room, &wanted.collect::<Vec<_>>());
        let mut stocked: Vec<_> = stocked.into_iter().zip(shares).collect();
        stocked.sort_by_key(|(bucket, _)| bucket.count());
        let (mut surplus, mut lacking) = (Vec::new(), Vec::new());
        for (bucket, share) in stocked {
            surplus.extend(bucket.ready.drain(share.min(bucket.ready.len())..));
            while bucket.count() < share && lacking.len() < starts {
                bucket.making += 1;
                lacking.extend(bucket.spec.clone());
            }
        }
        (surplus, lacking)
    }

    pub(super) fn stock(&self, spec: &T::Spec, made: Result<T>) {
        let mut buckets = self.buckets.lock();
        let bucket = buckets.entry(T::kind(spec)).or_insert_with(Bucket::new);
        bucket.making = bucket.making.saturating_sub(1);
        match made {
            Ok(item) => bucket.ready.push(item),
            Err(error) => {
                tracing::info!(error = error_chain(&error), "cannot make a {}", T::NAME);
                bucket.bar();
            }
        }
    }

    pub(super) fn clear(&self) -> Vec<T> {
        self.buckets.lock().drain().flat_map(|(_, bucket)| bucket.ready).collect()
    }
}

impl<T: Item> Bucket<T> {
    fn new() -> Self {
        Self {
            demand: Demand::default(),
            spec: None,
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
        (self.spec, self.demand) = (None, Demand::default());
    }

    fn bar(&mut self) {
        self.close();
        self.failed_at = Some(Instant::now());
    }

    fn is_barred(&self) -> bool {
        self.failed_at.is_some_and(|at| at.elapsed() < BARRED)
    }

    fn is_stocked(&self) -> bool {
        self.spec.is_some() || !self.ready.is_empty()
    }
}
