//! Keeps webhook notices in the catalog, where they outlive the process that made them.

use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::NoticeRow;
use coppice_model::Result;
use coppice_protocol::error_chain;
use coppice_protocol::records::Notice;
use coppice_store::Store;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::webhooks::{Receiver, Webhooks};

/// How many wait in memory for a catalog that fails.
const MOST_UNSAVED: usize = 10_000;
const ROWS_IN_A_WRITE: usize = 256;
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Outbox {
    store: Arc<Store>,
    receivers: Vec<Arc<Receiver>>,
    queue: Mutex<Queue>,
    added: Notify,
    /// The [`Queue::count`] of when the latest write that has ended began.
    tried: watch::Sender<u64>,
}

#[derive(Default)]
struct Queue {
    unsaved: Vec<NoticeRow>,
    /// Of all that were ever added.
    count: u64,
}

impl Outbox {
    /// Nothing if there are no webhooks.
    pub(super) fn start(store: &Arc<Store>, webhooks: &Webhooks) -> Result<Option<Arc<Self>>> {
        let receivers = webhooks.receivers(store)?;
        if receivers.is_empty() {
            return Ok(None);
        }
        for receiver in &receivers {
            store.tasks.start_loop("webhook delivery", receiver, Receiver::keep_delivering);
        }
        let (queue, added, tried) = Default::default();
        let outbox = Arc::new(Self { store: store.clone(), receivers, queue, added, tried });
        store.tasks.start_loop("the webhooks' outbox", &outbox, Self::keep_saving);
        Ok(Some(outbox))
    }

    pub(super) fn add(&self, notice: &Notice) {
        let (body, sandbox) = (serde_json::json!(notice).to_string(), &notice.sandbox.sandbox_id);
        let node = self.store.ownership.node_name().unwrap_or_default();
        let mut queue = self.queue.lock();
        if queue.unsaved.len() >= MOST_UNSAVED {
            tracing::warn!(sandbox, "the catalog takes no webhook notices; dropped one");
            return;
        }
        queue.unsaved.extend(self.receivers.iter().map(|receiver| NoticeRow {
            hook: receiver.id.clone(),
            id: notice.id.clone(),
            node: node.to_owned(),
            sandbox: sandbox.clone(),
            body: body.clone(),
        }));
        queue.count += 1;
        self.added.notify_one();
    }

    /// Returns when the catalog has all that was added, or has failed to take it. The steps have
    /// happened either way, and a kill must work while a cluster's catalog is away.
    pub(super) async fn saved(&self) {
        let count = self.queue.lock().count;
        let _ = self.tried.subscribe().wait_for(|&tried| tried >= count).await;
    }

    /// What is added during one write goes into the next, so a burst shares its commits.
    async fn keep_saving(self: Arc<Self>) {
        let mut was_failing = false;
        loop {
            let (count, length) = {
                let queue = self.queue.lock();
                (queue.count, queue.unsaved.len())
            };
            let saved = self.save(length).await;
            self.tried.send_replace(count);
            if let (Err(error), false) = (&saved, was_failing) {
                tracing::warn!(error = error_chain(error), "cannot store webhook notices for now");
            }
            was_failing = saved.is_err();
            let pause = if was_failing { RETRY } else { Duration::MAX };
            let _ = tokio::time::timeout(pause, self.added.notified()).await;
        }
    }

    /// Moves the first `length` of the queue to the catalog.
    async fn save(&self, mut length: usize) -> Result<()> {
        while length > 0 {
            let rows = self.queue.lock().unsaved[..length.min(ROWS_IN_A_WRITE)].to_vec();
            self.store.catalog.add_notices(&rows).await?;
            self.queue.lock().unsaved.drain(..rows.len());
            self.receivers.iter().for_each(|receiver| receiver.wake());
            length -= rows.len();
        }
        Ok(())
    }
}
