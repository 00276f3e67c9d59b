//! A node's lease, and how far the node can count on it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coppice_model::{Error, Result};
use coppice_store::{DataDir, Ownership};
use tokio::time::{Instant, sleep};

use super::Member;
use crate::report::Report;

/// The share of its lease that a node counts on. The rest is its time to freeze sandboxes.
const TRUSTED: f32 = 0.8;
const RENEWALS: u32 = 10;

#[derive(Default)]
pub(super) struct Standing {
    /// Until then no other node takes any of its sandboxes.
    until: Option<Instant>,
    /// It has not missed a renewal since then.
    steady_since: Option<Instant>,
}

impl Member {
    pub(crate) fn sure_until(&self) -> Option<Instant> {
        self.standing.lock().until.filter(|&until| Instant::now() < until)
    }

    /// For how long the catalog has surely been there for the others too.
    pub(crate) fn steady_for(&self) -> Duration {
        let since = self.standing.lock().steady_since;
        since.filter(|_| self.has_lease()).map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// After an outage of the catalog every lease is over, so all first get the time to renew.
    pub(crate) fn may_judge(&self) -> bool {
        self.steady_for() > self.term()
    }

    pub(crate) fn term(&self) -> Duration {
        Duration::from_secs(self.lease.seconds.into())
    }

    pub(crate) fn beat(&self) -> Duration {
        self.term() / RENEWALS
    }

    pub(crate) fn extend(&self, asked: Instant) {
        let mut standing = self.standing.lock();
        standing.until = Some(asked + self.term().mul_f32(TRUSTED));
        standing.steady_since.get_or_insert(asked);
    }

    /// Renews the lease in the catalog, with a new report or else the last.
    pub(crate) async fn announce(&self, report: Option<Report>) -> Result<()> {
        let mut last = self.report.lock().await;
        *last = report.or(last.take());
        let (is_open, predecessor) = (self.is_open.load(Relaxed), &self.membership.token);
        if !self.catalog.renew(&self.lease, predecessor, is_open, &*last).await? {
            let name = self.name();
            return Err(Error::Invalid(format!(
                "another node is called `{name}`: give each its own --node-name"
            )));
        }
        self.locks.renew().await
    }

    /// Notes that a renewal has failed, and says whether the one before had not.
    pub(crate) fn miss_renewal(&self) -> bool {
        self.standing.lock().steady_since.take().is_some()
    }

    pub(crate) async fn join(&self, folder: &DataDir, report: Report) -> Result<()> {
        // The name may be that of a host that died a moment ago.
        let patience = Instant::now() + self.term() + self.beat();
        let asked = loop {
            let asked = Instant::now();
            match self.announce(Some(report.clone())).await {
                Err(Error::Invalid(_)) if asked < patience => sleep(self.beat()).await,
                joined => break joined.map(|()| asked)?,
            }
        };
        self.extend(asked);
        let mut membership = self.membership.clone();
        membership.token.clone_from(&self.lease.token);
        // A node must start on a full disk. The next one then waits for this lease to end.
        let is_new = self.membership.token.is_empty();
        membership.write(folder).or_else(|error| if is_new { Err(error) } else { Ok(()) })
    }
}
