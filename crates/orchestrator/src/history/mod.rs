//! What has happened to each sandbox, so that a bad policy can be told from a bad machine.
//!
//! Events are written in batches, and not synced: a crash may lose the last moment's.
//! Webhook notices are written at once.

mod outbox;
mod report;
mod requests;
mod transcript;
mod watch;
mod webhooks;

pub use transcript::Transcript;
pub(crate) use watch::Watch;
pub use webhooks::Webhooks;

use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::{EventRow, HistoryRow};
use coppice_model::{Record, Result, clock, ids};
use coppice_protocol::error_chain;
use coppice_protocol::records::{Event, Notice, Summary};
use coppice_store::Store;
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::outbox::Outbox;

/// Longer than a node's start-up work for a sandbox, so that writing stays off that path.
const BATCH: Duration = Duration::from_millis(500);

/// How many events wait for a catalog that is away.
const MOST_KEPT: usize = 100_000;

type Batch = (Vec<HistoryRow<Summary>>, Vec<EventRow<Event>>);

pub struct History {
    store: Arc<Store>,
    pending: Mutex<Batch>,
    added: Notify,
    /// Keeps batches in their order.
    writing: tokio::sync::Mutex<()>,
    outbox: Option<Arc<Outbox>>,
}

impl History {
    pub(crate) fn start(store: Arc<Store>, webhooks: &Webhooks) -> Result<Arc<Self>> {
        let (pending, added, writing) = Default::default();
        let outbox = Outbox::start(&store, webhooks)?;
        let history = Arc::new(Self { store, pending, added, writing, outbox });
        history.store.tasks.start_loop("the writer of records", &history, Self::keep_writing);
        Ok(history)
    }

    /// Forgets the sandboxes that ended more than `seconds` ago, and the turns whose time is up.
    pub(crate) async fn expire(&self, seconds: u32) -> Result<()> {
        if self.store.ownership.is_leader().await {
            self.store.catalog.expire_histories(seconds).await?;
            while let layers @ [_, ..] = &self.store.catalog.expire_turns().await?[..] {
                self.store.review(layers);
            }
        }
        Ok(())
    }

    async fn keep_writing(self: Arc<Self>) {
        loop {
            self.added.notified().await;
            tokio::time::sleep(BATCH).await;
            self.write().await;
        }
    }

    pub fn note(&self, sandbox: &str, event: Event) {
        let at = clock::now().as_microsecond();
        self.pending.lock().1.push(EventRow { sandbox: sandbox.to_owned(), at, event });
        self.added.notify_one();
    }

    /// Notes a step in a sandbox's life, and tells the webhooks.
    pub(crate) fn mark(&self, record: &Record, event: Event) {
        let (mut summary, now) = (Summary::from(record), clock::now());
        if let Event::Ended { reason, detail } = &event {
            (summary.ended_at, summary.end_reason) = (Some(now), Some(*reason));
            summary.end_detail.clone_from(detail);
        }
        let (id, owner) = (record.id.clone(), record.owner.clone());
        if let Some(outbox) = &self.outbox {
            let (event, owner, sandbox) = (event.clone(), owner.clone(), summary.clone());
            outbox.add(&Notice { id: ids::uuid(), timestamp: now, event, owner, sandbox });
        }
        let (started_at, ended_at) =
            (record.started_at.as_microsecond(), summary.ended_at.map(|at| at.as_microsecond()));
        self.pending.lock().0.push(HistoryRow { id, owner, started_at, ended_at, summary });
        self.note(&record.id, event);
    }

    /// A batch holds every sandbox's events, so it is written even if the caller gives up.
    pub async fn flush(self: &Arc<Self>) {
        let this = self.clone();
        let _ = tokio::spawn(async move { this.write().await }).await;
        self.notices_saved().await;
    }

    /// Returns once a crash can no longer lose the webhook notices of the steps so far. A request
    /// that took a step waits for this before it is answered.
    pub async fn notices_saved(&self) {
        if let Some(outbox) = &self.outbox {
            outbox.saved().await;
        }
    }

    async fn write(&self) {
        let _in_order = self.writing.lock().await;
        let (histories, events) = std::mem::take(&mut *self.pending.lock());
        if let Err(error) = self.store.catalog.add_history(&histories, &events).await {
            let is_passing = matches!(error, coppice_catalog::Error::Away(_));
            if !is_passing || events.len() > MOST_KEPT {
                tracing::warn!(error = error_chain(&error), "cannot record what sandboxes did");
                return;
            }
            let mut pending = self.pending.lock();
            pending.0.splice(..0, histories);
            pending.1.splice(..0, events);
            self.added.notify_one();
        }
    }
}
