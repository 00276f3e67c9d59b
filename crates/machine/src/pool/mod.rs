//! Makes ahead of time what starts are likely to need. `docs/node.md` says what users notice.

mod backoff;
mod demand;
mod spare;
mod stock;
mod warm;

pub use spare::{Shape, Spare};
pub use stock::{Item, Pool};

use std::sync::Arc;
use std::time::Duration;

use coppice_model::Error;
use coppice_supervise::catch;
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::backoff::Backoff;
use crate::launcher::Launcher;

const ROUND: Duration = Duration::from_millis(250);

impl<T: Item> Pool<T> {
    /// Keeps it filled while few starts hold a clone of `busy`. It returns when the node closes,
    /// and leaves the pool empty.
    pub(crate) async fn keep_filled(&self, launcher: &Arc<Launcher>, busy: &Arc<()>) {
        let Launcher { capacity, store, tasks, .. } = &**launcher;
        let (mut making, mut backoff) = (JoinSet::new(), Backoff::new(Instant::now()));
        while !tasks.closing.is_cancelled() {
            let is_open = store.ownership.takes_work() && capacity.gate.is_open();
            let is_at_ease = capacity.is_at_ease();
            if !is_at_ease && self.count() > 0 {
                backoff.begin(Instant::now());
            }
            let may_fill = is_open && is_at_ease && backoff.is_over(Instant::now());
            let has_time = Arc::strong_count(busy) <= tasks.cores.div_ceil(2);
            let starts = if has_time { tasks.cores.div_ceil(4) - making.len() } else { 0 };
            let (surplus, lacking) = self.plan(may_fill, starts);
            for spec in lacking {
                let launcher = launcher.clone();
                making.spawn(async move {
                    let made = catch(T::NAME, T::make(&launcher, &spec)).await;
                    (made.unwrap_or_else(|| Err(Error::panicked())), spec)
                });
            }
            join_all(surplus.into_iter().map(T::end)).await;
            let is_unused = self.is_unused();
            tokio::select! {
                () = self.asked.notified(), if is_unused => {}
                () = tokio::time::sleep(ROUND), if !is_unused => {}
                Some(Ok((made, spec))) = making.join_next() => self.stock(&spec, made),
                () = tasks.closing.cancelled() => {}
            }
        }
        for (made, spec) in making.join_all().await {
            self.stock(&spec, made);
        }
        join_all(self.clear().into_iter().map(T::end)).await;
    }
}
