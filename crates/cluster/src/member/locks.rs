//! Locks that hold for the whole cluster, and lapse with their holder's lease. The reservations
//! that keep a key within its quota are such locks too.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_catalog::Catalog;
use coppice_model::{Error, Result, ids};
use coppice_store::{Exclusive, Lock};
use coppice_tasks::Locks;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep};

const POLL: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(250)];
/// How long a start at the edge of a quota waits to see how those before it turn out.
const QUOTA_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct SharedLocks {
    catalog: Arc<Catalog>,
    seconds: u32,
    /// Of those that this node holds.
    tokens: Mutex<HashSet<String>>,
    local: Locks,
}

struct SharedLock {
    locks: Arc<SharedLocks>,
    name: String,
    token: String,
    local: Option<OwnedSemaphorePermit>,
}

impl SharedLocks {
    pub(super) fn new(catalog: Arc<Catalog>, seconds: u32) -> Arc<Self> {
        Arc::new(Self { catalog, seconds, tokens: Mutex::default(), local: Locks::default() })
    }

    /// `local` keeps the others on this node from asking the catalog meanwhile.
    pub(super) async fn take(
        self: &Arc<Self>,
        local: Option<OwnedSemaphorePermit>,
        name: String,
    ) -> Result<Exclusive> {
        // Made first, so that a caller who gives up leaves nothing locked.
        let lock = SharedLock { locks: self.clone(), name, token: ids::id(), local };
        let mut pause = POLL[0];
        while !self.catalog.try_lock(&lock.name, &lock.token, self.seconds).await? {
            sleep(pause).await;
            pause = (2 * pause).min(POLL[1]);
        }
        self.tokens.lock().insert(lock.token.clone());
        Ok(Box::new(lock))
    }

    pub(super) async fn renew(&self) -> Result<()> {
        let tokens: Vec<_> = self.tokens.lock().iter().cloned().collect();
        if !tokens.is_empty() {
            self.catalog.renew_locks(&tokens, self.seconds).await?;
        }
        Ok(())
    }

    /// Each start adds a reservation, and then counts those and the running sandboxes. Of two that
    /// overlap at least one sees the other, so together they never pass `most`, and none waits.
    ///
    /// Near the quota they could all see too many and give up, so there they go one at a time.
    pub(super) async fn reserve(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        most: u32,
    ) -> Result<Exclusive> {
        let (prefix, deadline) = (format!("start {owner} "), Instant::now() + QUOTA_PATIENCE);
        let add = || self.take(None, format!("{prefix}{}", ids::id()));
        let fits = async || match self.catalog.running_and_locked(owner, id, &prefix).await? {
            [running, _] if running >= most.into() => Err(Error::at_quota(most)),
            [running, reserved] => Ok(running + reserved <= most.into()),
        };
        let reservation = add().await?;
        if fits().await? {
            return Ok(reservation);
        }
        drop(reservation);
        let name = format!("quota {owner}");
        let _alone = self.take(Some(self.local.lock(name.clone()).await), name).await?;
        self.catalog.remove_lapsed_locks(&prefix).await?;
        let (reservation, mut pause) = (add().await?, POLL[0]);
        while !fits().await? {
            if Instant::now() > deadline {
                return Err(Error::at_quota(most));
            }
            sleep(pause).await;
            pause = (2 * pause).min(POLL[1]);
        }
        Ok(reservation)
    }
}

#[async_trait]
impl Lock for SharedLock {
    async fn check(&self) -> Result<()> {
        let SharedLocks { catalog, seconds, .. } = &*self.locks;
        let is_held = catalog.renew_locks(std::slice::from_ref(&self.token), *seconds).await?;
        is_held
            .then_some(())
            .ok_or_else(|| Error::Unavailable("this node was cut off meanwhile".into()))
    }
}

impl Drop for SharedLock {
    fn drop(&mut self) {
        self.locks.tokens.lock().remove(&self.token);
        let (name, token) = (std::mem::take(&mut self.name), std::mem::take(&mut self.token));
        // The next one here waits its turn, and need not poll.
        let (catalog, local) = (self.locks.catalog.clone(), self.local.take());
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { drop((catalog.unlock(&name, &token).await, local)) });
        }
    }
}
