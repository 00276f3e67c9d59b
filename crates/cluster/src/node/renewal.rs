//! Keeps a node's lease, and stops what may go on elsewhere before that ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_machine::guest;
use coppice_model::{Error, Record, Result};
use coppice_orchestrator::Status;
use coppice_protocol::error_chain;
use coppice_store::Ownership;
use coppice_vmm::Switch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::ClusterNode;

const WHILE_LAPSED: Duration = Duration::from_millis(100);

impl ClusterNode {
    pub(super) async fn keep_lease(self: Arc<Self>) {
        loop {
            sleep(self.member.beat()).await;
            let late = |_| Err(Error::Unavailable("the catalog does not answer".into()));
            let renewed = timeout(4 * self.member.beat(), self.renew_lease()).await;
            if let Err(error) = renewed.unwrap_or_else(late)
                && self.member.miss_renewal()
            {
                tracing::warn!(error = error_chain(&error), "cannot renew the lease");
            }
        }
    }

    async fn renew_lease(&self) -> Result<()> {
        let asked = Instant::now();
        self.member.announce(Some(self.report())).await?;
        if !self.member.has_lease() {
            self.member.miss_renewal();
            self.reconcile().await?;
            tracing::info!("the lease is renewed");
        }
        self.member.extend(asked);
        Ok(())
    }

    /// Ends here what has been taken from this node, and looks into what it holds unawares.
    pub(super) async fn reconcile(&self) -> Result<()> {
        let (table, member) = (&self.services.table, &self.member);
        let believed = table.records();
        let mut held: HashMap<_, _> =
            member.catalog.tenures(member.name()).await?.into_iter().collect();
        for Record { id, tenure, .. } in believed.iter().map(Arc::as_ref) {
            if held.remove(id) != Some(*tenure)
                && let Some(status) = table.get(id).filter(|now| now.record.tenure == *tenure)
            {
                self.sandboxes.depart(&status);
            }
        }
        held.keys().for_each(|id| member.recheck(id));
        Ok(())
    }

    pub(super) async fn keep_freezing(self: Arc<Self>) {
        let mut frozen = HashMap::<String, Status>::new();
        loop {
            let Some(until) = self.member.sure_until() else {
                for status in
                    self.services.table.awake().into_iter().filter(|it| it.record.may_fail_over())
                {
                    status.switch.iter().for_each(Switch::freeze);
                    let id = status.record.id.clone();
                    if frozen.insert(id.clone(), status).is_none() {
                        tracing::warn!(sandbox = id, "frozen, since the lease is ending");
                    }
                }
                sleep(WHILE_LAPSED).await;
                continue;
            };
            for (_, Status { switch, link, .. }) in frozen.drain() {
                switch.iter().for_each(Switch::thaw);
                link.into_iter().for_each(|link| drop(tokio::spawn(guest::set_clock(link))));
            }
            sleep_until(until).await;
        }
    }
}
