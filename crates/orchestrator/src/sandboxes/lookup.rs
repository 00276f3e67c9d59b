//! Finds sandboxes, and tells what is known of them.

use std::cmp::Reverse;
use std::sync::Arc;

use coppice_machine::guest;
use coppice_model::{Page, Record, Result, Selection};
use coppice_protocol::memory::NodeMemory;
use coppice_protocol::records::{Event, Metric, Report, Summary};
use coppice_tasks::blocking;
use jiff::Timestamp;

use super::Sandboxes;
use crate::history::History;
use crate::request::{Command, Request};
use crate::table::Status;

/// A sample that is this many seconds old will do in place of a new one.
const FRESH: i64 = 2;

impl Sandboxes {
    pub fn info(&self, owner: &str, id: &str) -> Result<Arc<Record>> {
        Ok(self.services.table.owned(owner, id)?.record)
    }

    /// Any owner's sandbox, for the proxy, which goes by tokens.
    pub fn status(&self, id: &str) -> Result<Status> {
        self.services.table.get(id).ok_or_else(|| self.services.table.missing("", id))
    }

    /// In a cluster it reads the catalog, and asks no other node.
    pub async fn select(&self, wanted: &Selection, page: Page) -> Result<Vec<Arc<Record>>> {
        self.services.select(wanted, page).await
    }

    /// The sandbox of this node whose access token has signed a URL.
    ///
    /// The SDKs' signed URLs name no sandbox, and a signature is a hash that only the token gives
    /// again. So tokens are tried: first those of the sandboxes that were used last, and of the
    /// paused ones only those that the request would resume.
    pub async fn find_signer(
        self: &Arc<Self>,
        has_signed: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<Option<String>> {
        // Anyone can ask for this, so it gets a bounded share of the cores.
        let tasks = &self.services.tasks;
        let turn = tasks.locks.turn("signatures".into(), tasks.cores.div_ceil(4)).await;
        let services = self.services.clone();
        blocking(move || {
            let (_turn, mut active) = (turn, services.table.active());
            active.sort_by_cached_key(|it| Reverse(it.link.as_ref().map(|link| link.last_asked())));
            let resumable = |record: &Record| record.is_paused() && record.resumes_by_itself();
            let paused = std::iter::once_with(|| services.table.list(Page::ALL, resumable));
            let mut records = active.into_iter().map(|it| it.record).chain(paused.flatten());
            Result::Ok(records.find(|it| has_signed(&it.access_token)).map(|it| it.id.clone()))
        })
        .await
    }

    pub async fn events(
        &self,
        owner: &str,
        id: &str,
    ) -> Result<(Summary, Vec<(Timestamp, Event)>)> {
        self.services.history.events(owner, id, self.info(owner, id).ok().as_deref()).await
    }

    pub async fn report(&self, owner: &str, id: &str) -> Result<Report> {
        // A transition that is under way adds its events first.
        let examine = async {
            let record = self.info(owner, id)?;
            let stalled = self.ask(&record, Request::Examine).await?;
            // So does a loss that came meanwhile.
            self.run(&record, Command::Wait).await.map(|()| stalled)
        };
        let stalled = examine.await.unwrap_or_default();
        let (summary, events) = self.events(owner, id).await?;
        Ok(History::report(summary, events, stalled))
    }

    /// A guest samples itself only while commands run, so asking takes a sample too.
    pub async fn metrics(&self, owner: &str, id: &str) -> Result<Vec<Metric>> {
        let status = self.services.table.owned(owner, id)?;
        let latest = status.watch.samples.lock().back().map_or(0, |sample| sample.timestamp_unix);
        if let Some(link) =
            status.link.as_ref().filter(|_| Timestamp::now().as_second() - latest >= FRESH)
            && let Ok(metrics) = guest::metrics(link, &status.record.access_token).await
        {
            status.watch.sample(&metrics);
        }
        Ok(status.watch.samples.lock().iter().cloned().collect())
    }

    pub fn memory(&self) -> NodeMemory {
        let mut memory = self.services.capacity.memory.borrow().clone();
        (memory.warm, memory.spares) = self.services.hypervisor.pooled();
        for Status { record, switch, .. } in self.services.table.active() {
            memory.hibernated += u32::from(record.is_hibernated());
            memory.awake += u32::from(switch.is_some());
            if !record.is_paused() {
                memory.allocated_mib += u64::from(record.manifest.machine.memory_mib);
            }
        }
        memory
    }
}
