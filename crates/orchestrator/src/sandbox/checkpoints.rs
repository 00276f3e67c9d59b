//! Captures a sandbox now and then, so that it can go on elsewhere if its node fails.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Flush, Keep};
use coppice_model::{Checkpoint, Record, Result, clock};
use coppice_store::{Snapshot, Store};
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::Sandbox;

pub(super) struct Checkpoints {
    /// When the last was tried.
    since: Instant,
    /// At most one.
    uploading: JoinSet<Result<Captured>>,
    /// The latest of those that were captured meanwhile.
    waiting: Option<Captured>,
}

/// With its time, and its turn if it is one.
type Captured = (Timestamp, Option<u32>, Arc<Snapshot>);

pub(super) enum Step {
    Due,
    Uploaded(Result<Captured>),
}

impl Checkpoints {
    pub(super) fn new() -> Self {
        Self { since: Instant::now(), uploading: JoinSet::new(), waiting: None }
    }

    pub(super) fn upload(&mut self, store: &Arc<Store>, captured: Captured) {
        if !self.uploading.is_empty() {
            self.waiting = Some(captured);
            return;
        }
        let (store, layers) = (store.clone(), captured.2.manifest.layers());
        self.uploading.spawn(async move { store.publish(layers).await.map(|()| captured) });
    }

    pub(super) async fn next(&mut self, record: &Record) -> Step {
        if let Some(done) = self.uploading.join_next().await {
            return Step::Uploaded(done.unwrap_or_else(|error| Err(error.into())));
        }
        match record.policy.checkpoint_seconds.filter(|_| record.has_vm()) {
            Some(seconds) => {
                tokio::time::sleep_until(self.since + Duration::from_secs(seconds.into()))
            }
            None => std::future::pending().await,
        }
        .await;
        Step::Due
    }
}

impl Sandbox {
    pub(super) async fn advance_checkpoint(&mut self, step: Step) -> Result<()> {
        let store = self.services.store.clone();
        match step {
            Step::Due => {
                let at = clock::now();
                let captured = match store.ownership.has_lease() {
                    true => Some(self.capture(Keep::Everything, Flush::No, false).await),
                    false => None,
                };
                self.checkpoints.since = Instant::now();
                if let Some(snapshot) = captured.transpose()? {
                    self.checkpoints.upload(&store, (at, None, snapshot));
                }
                Ok(())
            }
            Step::Uploaded(uploaded) => {
                if let Some(next) = self.checkpoints.waiting.take() {
                    self.checkpoints.upload(&store, next);
                }
                let (at, turn, snapshot) = uploaded?;
                let checkpoint = Arc::new(Checkpoint { at, turn, saved: snapshot.portable() });
                self.update(|record| record.checkpoint = Some(checkpoint)).await
            }
        }
    }
}
