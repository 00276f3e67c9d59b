//! Takes hold of sandboxes, writes their records under that right, and clears up doubts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_catalog::{Catalog, Held, Labelled};
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event, Summary};
use tokio::sync::OwnedSemaphorePermit;

use super::Member;
use crate::error::{Elsewhere, Error, Result};
use crate::node::Node;
use crate::record::Record;

/// A write that timed out may still take effect, later than it was looked into.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(60);

impl Record {
    /// When it needs a node even though nobody asks for it, in Unix seconds.
    pub(crate) fn due(&self) -> Option<i64> {
        self.deadline().map(jiff::Timestamp::as_second)
    }

    /// Adds it to a cluster's catalog, or replaces it there. False if its tenure is over.
    pub async fn put(&self, catalog: &Catalog, state: &[u8]) -> coppice_catalog::Result<bool> {
        let (layers, started_at) = (self.layers(), self.started_at.as_microsecond());
        let row = Labelled { row: self.row(&layers, state), started_at, labels: self.labels() };
        match (self.tenure, self.node.as_deref()) {
            (0, node) => catalog.add_held(&row, node, self.due().filter(|_| node.is_none())).await,
            (tenure, _) => catalog.put_held(&row, tenure).await,
        }
    }

    fn of(Held { record, state, node, tenure, .. }: Held<Self>) -> (Self, Vec<u8>) {
        (Self { node, tenure, ..record }, state)
    }
}

impl Member {
    pub(crate) async fn save(&self, record: &Record, state: &[u8]) -> Result<()> {
        self.fenced(&record.id, record.put(&self.catalog, state)).await
    }

    /// Runs a write that names a tenure.
    pub(crate) async fn fenced(
        &self,
        id: &str,
        write: impl Future<Output = coppice_catalog::Result<bool>>,
    ) -> Result<()> {
        let written = async { write.await?.then_some(()).ok_or_else(|| Error::moved(id)) };
        written.await.inspect_err(|_| self.doubt(id))
    }

    pub(crate) fn doubt(&self, id: &str) {
        self.doubts.lock().entry(id.to_owned()).or_default();
    }

    pub(crate) fn remove_later(&self, record: &Record) {
        self.doubts.lock().insert(record.id.clone(), Some(record.tenure));
    }

    /// What the last process of this node left.
    pub(crate) async fn reclaim(&self) -> Result<Vec<(Record, Vec<u8>)>> {
        Ok(self.catalog.reclaim(self.name()).await?.into_iter().map(Record::of).collect())
    }
}

impl Node {
    /// Held while the catalog may give this node a sandbox that has no task here yet.
    pub(crate) async fn settling(&self, id: &str) -> Option<OwnedSemaphorePermit> {
        self.store.member.as_ref()?;
        Some(self.locks.lock(format!("settle {id}")).await)
    }

    /// Returns once a request for a sandbox can be answered here, if only with "not found". It
    /// takes one that nobody holds. One that `is_choosy` leaves what would wait or not fit.
    pub async fn hold(self: &Arc<Self>, id: &str, is_choosy: bool) -> Result<()> {
        let member = self.member()?.clone();
        if let Some(status) = self.table.get(id) {
            let is_sure = member.has_lease() || !status.record.may_fail_over();
            return is_sure.then_some(()).ok_or_else(|| Error::moved(id));
        }
        if !member.has_lease() {
            return Err(Error::moved(id));
        }
        let id = id.to_owned();
        self.detached(|node| async move {
            let _settling = node.settling(&id).await;
            if node.table.get(&id).is_some() {
                return Ok(());
            }
            let Some(held) = member.catalog.held::<Record>(&id).await? else {
                return node.learn_fate(&id).await;
            };
            match held.node.as_deref() {
                Some(holder) if holder == member.name() => {}
                Some(holder) => return Err(node.held_elsewhere(&member, holder, &held).await?),
                None => node.check_welcome(&held.record, is_choosy)?,
            }
            node.claim_sandbox(&member, &held).await
        })
        .await
    }

    /// Fails if another node would do better for a sandbox that has no VM.
    pub fn check_welcome(&self, record: &Record, is_choosy: bool) -> Result<()> {
        let needs = record.manifest.memory.as_ref().map(|memory| &memory.runtime);
        let fits = needs.is_none_or(|needs| self.host.misfit(needs).is_none());
        let is_welcome = self.takes_work()
            && (!is_choosy || fits && self.has_room())
            // Only a pause can be booted instead.
            && (fits || record.is_paused() || record.end_at < crate::record::now());
        is_welcome
            .then_some(())
            .ok_or_else(|| Error::Elsewhere(Elsewhere::Any(needs.cloned().map(Box::new))))
    }

    /// Lets go of a paused sandbox, for another node to resume.
    pub async fn let_go(&self, owner: &str, id: &str) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, |s| Box::pin(s.hand_over(true))).await.map(drop)
    }

    /// Returns when a sandbox has done what was due, such as waking after a move.
    pub async fn catch_up(&self, id: &str) -> Result<()> {
        let status = self.table.get(id).ok_or_else(|| self.absence(id))?;
        status.ask(self, |_| Box::pin(async { Ok(()) })).await
    }

    /// The sandbox anywhere in the cluster whose access token passes a test.
    pub async fn find_by_token(
        &self,
        is_it: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<Option<String>> {
        let (member, asked) = (self.member()?, Instant::now());
        // Anyone can ask for this, and it reads every record, so those who wait share a reading.
        let mut last = member.tokens.lock().await;
        let tokens =
            match last.as_ref().filter(|(at, _)| *at > asked).and_then(|(_, it)| it.upgrade()) {
                Some(tokens) => tokens,
                None => {
                    let (now, tokens) = (Instant::now(), Arc::new(member.catalog.tokens().await?));
                    *last = Some((now, Arc::downgrade(&tokens)));
                    tokens
                }
            };
        drop(last);
        let find = move || tokens.iter().find(|(_, token)| is_it(token)).map(|(id, _)| id.clone());
        Ok(tokio::task::spawn_blocking(find).await?)
    }

    async fn learn_fate(&self, id: &str) -> Result<()> {
        let history = self.store.catalog.history::<Summary>(id).await?;
        let lost = history.as_ref().filter(|(_, it)| it.end_reason == Some(EndReason::Lost));
        let lost = lost.map(|(owner, it)| [owner, it.end_detail.as_deref().unwrap_or_default()]);
        self.table.note_gone(id, lost);
        Ok(())
    }

    async fn claim_sandbox(self: &Arc<Self>, member: &Member, held: &Held<Record>) -> Result<()> {
        let (id, is_new) = (&*held.record.id, held.node.is_none());
        let _open = self.admit().await?;
        let claimed = member
            .catalog
            .claim(id, held.tenure, member.name())
            .await
            .inspect_err(|_| member.doubt(id));
        let (record, state) = Record::of(claimed?.ok_or_else(|| Error::moved(id))?);
        self.table.note_gone(id, None);
        if record.has_vm() {
            return self.bereave(record, "its node has no VM for it".into()).await;
        }
        if is_new {
            self.history.note(id, Event::Moved { node: member.name().to_owned() });
        }
        let state = self.saved(&record, state);
        self.take_up(record, state);
        Ok(())
    }

    /// Brings the catalog and this node to agree on a sandbox.
    async fn settle(self: &Arc<Self>, member: &Member, id: &str, ended: Option<i64>) -> Result<()> {
        if let Some(tenure) = ended {
            return Ok(member.catalog.remove_held(id, tenure).await.map(drop)?);
        }
        let settling = self.settling(id).await;
        if let Some(status) = self.table.get(id) {
            drop(settling);
            return status.ask(self, |s| Box::pin(s.confirm())).await;
        }
        match member.catalog.held(id).await? {
            Some(held) if held.node.as_deref() == Some(member.name()) => {
                self.claim_sandbox(member, &held).await
            }
            _ => Ok(()),
        }
    }

    /// The small things that are due at each beat, and that must not delay a renewal.
    pub(crate) async fn keep_tending(self: Arc<Self>, member: Arc<Member>) {
        let tend = async {
            let mut reconciled = Instant::now();
            loop {
                tokio::time::sleep(member.beat()).await;
                if member.steady_for().is_zero() {
                    continue;
                }
                let is_due = reconciled.elapsed() > RECONCILE_INTERVAL;
                match self.tend(&member, is_due).await {
                    Ok(()) if is_due => reconciled = Instant::now(),
                    Ok(()) => {}
                    Err(error) => {
                        tracing::debug!(error = error_chain(&error), "cannot reach the catalog")
                    }
                }
            }
        };
        tokio::join!(tend, self.keep_stewarding(&member));
    }

    async fn tend(self: &Arc<Self>, member: &Arc<Member>, reconcile: bool) -> Result<()> {
        let doubts = std::mem::take(&mut *member.doubts.lock());
        for (id, ended) in doubts {
            let (node, member) = (self.clone(), member.clone());
            // A sandbox may be busy for long.
            self.tasks.spawn(async move {
                if let Err(Error::Unavailable(_)) = node.settle(&member, &id, ended).await {
                    let mut doubts = member.doubts.lock();
                    let doubt = doubts.entry(id).or_default();
                    *doubt = doubt.or(ended);
                }
            });
        }
        self.reload_keys(Instant::now()).await?;
        let spawns = std::mem::take(&mut *member.spawns.lock());
        for (template, count) in spawns {
            member.catalog.count_spawns(&template, count).await?;
        }
        if reconcile { self.reconcile(member).await } else { Ok(()) }
    }
}
