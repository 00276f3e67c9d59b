//! Takes hold of sandboxes, and reconciles those that it holds with the catalog.

use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::Held;
use coppice_model::{Elsewhere, Error, Record, Result, clock};
use coppice_orchestrator::{Command, Lost};
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event, Summary};
use coppice_store::Ownership;
use coppice_tasks::blocking;
use tokio::time::{Instant, sleep};

use super::ClusterNode;

/// A write that timed out may still take effect, later than it was looked into.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(60);

impl ClusterNode {
    /// Returns once a request for a sandbox can be answered here, if only with "not found". It
    /// takes one that nobody holds. One that `is_choosy` leaves what would wait or not fit.
    pub async fn hold(self: &Arc<Self>, id: &str, is_choosy: bool) -> Result<()> {
        let known = self.services.table.get(id);
        if !self.member.has_lease() && known.as_ref().is_none_or(|it| it.record.may_fail_over()) {
            return Err(Error::moved(id));
        }
        if known.is_some() {
            return Ok(());
        }
        let id = id.to_owned();
        let take = |this: Arc<Self>| async move {
            let _settling = this.sandboxes.settling(&id).await;
            if this.services.table.get(&id).is_some() {
                return Ok(());
            }
            let Some(held) = this.member.catalog.held::<Record>(&id).await? else {
                return this.learn_fate(&id).await;
            };
            match held.node.as_deref() {
                Some(holder) if holder == this.member.name() => {}
                Some(holder) => return Err(this.held_elsewhere(holder, &held).await?),
                None => {
                    this.check_placement(&held.record, is_choosy)?;
                    // Its peers may not have left the node that it came from yet, so they do not decide.
                    for network in held.record.networks.iter().filter(|_| !held.record.is_paused())
                    {
                        this.sandboxes.claim_home(&held.record.owner, &network.group).await?;
                    }
                }
            }
            this.claim(&held).await
        };
        self.services.tasks.detached(self, take).await
    }

    /// Fails if another node would do better for a sandbox that has no VM.
    pub fn check_placement(&self, record: &Record, is_choosy: bool) -> Result<()> {
        let needs = record.manifest.memory.as_ref().map(|memory| &memory.runtime);
        let fits =
            needs.is_none_or(|needs| self.services.hypervisor.host().misfit(needs).is_none());
        let is_welcome = self.member.takes_work()
            && (!is_choosy || fits && self.services.capacity.has_room())
            // Only a pause can be booted instead.
            && (fits || record.is_paused() || record.end_at < clock::now());
        is_welcome.then_some(()).ok_or_else(|| Error::Elsewhere(Elsewhere::Any(needs.cloned())))
    }

    /// The sandbox anywhere in the cluster whose access token has signed a URL.
    pub async fn find_signer(
        &self,
        has_signed: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<Option<String>> {
        let asked = Instant::now();
        // Anyone can ask for this, and it reads many records, so those who wait share a reading.
        let mut last = self.tokens.lock().await;
        let tokens =
            match last.as_ref().filter(|(at, _)| *at > asked).and_then(|(_, it)| it.upgrade()) {
                Some(tokens) => tokens,
                None => {
                    let (now, tokens) =
                        (Instant::now(), Arc::new(self.member.catalog.tokens().await?));
                    *last = Some((now, Arc::downgrade(&tokens)));
                    tokens
                }
            };
        drop(last);
        let find =
            move || tokens.iter().find(|(_, token)| has_signed(token)).map(|(id, _)| id.clone());
        blocking(move || Result::Ok(find())).await
    }

    async fn learn_fate(&self, id: &str) -> Result<()> {
        let history = self.member.catalog.history::<Summary>(id).await?;
        let lost = history.filter(|(_, it)| it.end_reason == Some(EndReason::Lost));
        let lost = lost.map(|(owner, it)| {
            let (verdict, detail) = (it.verdict(), it.end_detail.unwrap_or_default());
            Lost { id: it.sandbox_id, owner, detail, verdict }
        });
        self.services.table.note_gone(id, lost);
        Ok(())
    }

    async fn claim(&self, held: &Held<Record>) -> Result<()> {
        let (member, id) = (&self.member, &*held.record.id);
        let _pass = self.services.capacity.pass()?;
        let claimed = member.catalog.claim(id, held.tenure, member.name()).await;
        let claimed =
            claimed.inspect_err(|_| member.recheck(id))?.ok_or_else(|| Error::moved(id))?;
        let (record, state) = Record::from_held(claimed);
        self.services.table.note_gone(id, None);
        if record.has_vm() {
            return self
                .sandboxes
                .recover_or_mark_lost(record, "its node has no VM for it".into())
                .await;
        }
        if held.node.is_none() {
            self.services.history.note(id, Event::Moved { node: member.name().to_owned() });
        }
        self.sandboxes.take_up(record, state);
        Ok(())
    }

    /// Brings the catalog and this node to agree on a sandbox.
    async fn settle(&self, id: &str, ended: Option<i64>) -> Result<()> {
        if let Some(tenure) = ended {
            return Ok(self.member.catalog.remove_held(id, tenure).await.map(drop)?);
        }
        let settling = self.sandboxes.settling(id).await;
        if let Some(status) = self.services.table.get(id) {
            drop(settling);
            return self.sandboxes.run(&status.record, Command::Confirm).await;
        }
        match self.member.catalog.held(id).await? {
            Some(held) if held.node.as_deref() == Some(self.member.name()) => {
                self.claim(&held).await
            }
            _ => Ok(()),
        }
    }

    /// The small things that are due at each beat, and that must not delay a renewal.
    pub(super) async fn keep_reconciling(self: Arc<Self>) {
        let mut reconciled = Instant::now();
        loop {
            sleep(self.member.beat()).await;
            if self.member.steady_for().is_zero() {
                continue;
            }
            let is_due = reconciled.elapsed() > RECONCILE_INTERVAL;
            match self.catch_up(is_due).await {
                Ok(()) if is_due => reconciled = Instant::now(),
                Ok(()) => {}
                Err(error) => {
                    tracing::debug!(error = error_chain(&error), "cannot reach the catalog")
                }
            }
        }
    }

    async fn catch_up(self: &Arc<Self>, reconcile: bool) -> Result<()> {
        let to_recheck = std::mem::take(&mut *self.member.to_recheck.lock());
        for (id, ended) in to_recheck {
            let this = self.clone();
            // A sandbox may be busy for long.
            self.services.tasks.spawn(Box::pin(async move {
                if let Err(Error::Unavailable(_)) = this.settle(&id, ended).await {
                    let mut to_recheck = this.member.to_recheck.lock();
                    let tenure = to_recheck.entry(id).or_default();
                    *tenure = tenure.or(ended);
                }
            }));
        }
        self.services.keys.reload(Instant::now()).await?;
        let spawns = std::mem::take(&mut *self.member.spawns.lock());
        for (template, count) in spawns {
            self.member.catalog.count_spawns(&template, count).await?;
        }
        if reconcile { self.reconcile().await } else { Ok(()) }
    }
}
