//! Keeps a node's lease, and stops what may go on elsewhere before that ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coppice_protocol::error_chain;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Member;
use crate::error::{Error, Result};
use crate::guest;
use crate::node::Node;
use crate::table::Status;

/// The share of its lease that a node counts on. The rest is its time to freeze sandboxes.
const TRUSTED: f32 = 0.8;
const RENEWALS: u32 = 10;
const WHILE_LAPSED: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Standing {
    /// Until then no other node takes any of its sandboxes.
    until: Option<Instant>,
    /// It has not missed a renewal since then.
    steady_since: Option<Instant>,
}

impl Member {
    fn sure_until(&self) -> Option<Instant> {
        self.standing.lock().until.filter(|&until| Instant::now() < until)
    }

    pub(crate) fn has_lease(&self) -> bool {
        self.sure_until().is_some()
    }

    /// For how long the catalog has surely been there for the others too.
    pub(super) fn steady_for(&self) -> Duration {
        let since = self.standing.lock().steady_since;
        since.filter(|_| self.has_lease()).map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(super) fn term(&self) -> Duration {
        Duration::from_secs(self.lease.seconds.into())
    }

    pub(super) fn beat(&self) -> Duration {
        self.term() / RENEWALS
    }

    fn extend(&self, asked: Instant) {
        let mut standing = self.standing.lock();
        standing.until = Some(asked + self.term().mul_f32(TRUSTED));
        standing.steady_since.get_or_insert(asked);
    }

    /// Takes a node that holds nothing out of the cluster.
    pub(crate) async fn leave(&self) {
        let _ = self.catalog.leave(&self.lease).await;
    }
}

impl Node {
    async fn announce(&self, member: &Member) -> Result<()> {
        let _in_order = member.renewing.lock().await;
        let (lease, heir_of) = (&member.lease, &member.membership.token);
        let (is_open, report) = (member.is_open.load(Relaxed), self.own_report());
        let taken = || {
            Error::Invalid(format!(
                "another node is called `{}`: give each its own --node-name",
                lease.node
            ))
        };
        member
            .catalog
            .renew(lease, heir_of, is_open, &report)
            .await?
            .then_some(())
            .ok_or_else(taken)
    }

    pub(crate) async fn join(&self, member: &Member) -> Result<()> {
        // The name may be that of a host that died a moment ago.
        let patience = Instant::now() + member.term() + member.beat();
        let asked = loop {
            let asked = Instant::now();
            match self.announce(member).await {
                Err(Error::Invalid(_)) if asked < patience => sleep(member.beat()).await,
                joined => break joined.map(|()| asked)?,
            }
        };
        member.extend(asked);
        let mut membership = member.membership.clone();
        membership.token.clone_from(&member.lease.token);
        // A node must start on a full disk. The next one then waits for this lease to end.
        let is_new = member.membership.token.is_empty();
        self.data_dir
            .remember(&membership)
            .or_else(|error| if is_new { Err(error) } else { Ok(()) })
    }

    /// Whether new sandboxes are placed here.
    pub fn takes_work(&self) -> bool {
        self.store.member.as_ref().is_none_or(|it| it.is_open.load(Relaxed) && it.has_lease())
    }

    pub(crate) async fn take_work(&self, is_open: bool) {
        if let Some(member) = &self.store.member
            && member.is_open.swap(is_open, Relaxed) != is_open
        {
            // Otherwise the next renewal tells the others.
            let _ = timeout(member.beat(), self.announce(member)).await;
        }
    }

    pub(crate) async fn keep_lease(self: Arc<Self>, member: Arc<Member>) {
        loop {
            sleep(member.beat()).await;
            let late = |_| Err(Error::Unavailable("the catalog does not answer".into()));
            let renewed = timeout(4 * member.beat(), self.renew_lease(&member)).await;
            if let Err(error) = renewed.unwrap_or_else(late)
                && member.standing.lock().steady_since.take().is_some()
            {
                tracing::warn!(error = error_chain(&error), "cannot renew the lease");
            }
        }
    }

    async fn renew_lease(&self, member: &Member) -> Result<()> {
        let asked = Instant::now();
        self.announce(member).await?;
        let tokens: Vec<_> = member.locks.lock().iter().cloned().collect();
        if !tokens.is_empty() {
            member.catalog.renew_locks(&tokens, member.lease.seconds).await?;
        }
        if !member.has_lease() {
            member.standing.lock().steady_since = None;
            self.reconcile(member).await?;
            tracing::info!("the lease is renewed");
        }
        member.extend(asked);
        Ok(())
    }

    /// Ends here what has been taken from this node, and looks into what it holds unawares.
    pub(super) async fn reconcile(&self, member: &Member) -> Result<()> {
        let believed = self.table.all();
        let mut held: HashMap<_, _> =
            member.catalog.tenures(member.name()).await?.into_iter().collect();
        for status in believed {
            let (id, tenure) = (&status.record.id, status.record.tenure);
            if held.remove(id) != Some(tenure)
                && let Some(status) = self.table.get(id).filter(|now| now.record.tenure == tenure)
            {
                status.switch.iter().for_each(coppice_vmm::Switch::kill);
                // One poll puts it in the queue.
                status.ask(self, |s| Box::pin(s.depart().map(Ok))).now_or_never();
            }
        }
        held.keys().for_each(|id| member.doubt(id));
        Ok(())
    }

    pub(crate) async fn keep_freezing(self: Arc<Self>, member: Arc<Member>) {
        let mut frozen = HashMap::<String, Status>::new();
        loop {
            let Some(until) = member.sure_until() else {
                for status in self.table.awake().into_iter().filter(|it| it.record.may_fail_over())
                {
                    status.switch.iter().for_each(coppice_vmm::Switch::freeze);
                    let id = status.record.id.clone();
                    if frozen.insert(id.clone(), status).is_none() {
                        tracing::warn!(sandbox = id, "frozen, since the lease is ending");
                    }
                }
                sleep(WHILE_LAPSED).await;
                continue;
            };
            for (_, Status { switch, link, .. }) in frozen.drain() {
                switch.iter().for_each(coppice_vmm::Switch::thaw);
                link.into_iter().for_each(|link| drop(tokio::spawn(guest::set_clock(link))));
            }
            sleep_until(until).await;
        }
    }
}
