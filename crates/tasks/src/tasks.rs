//! Starts a node's tasks and loops, and ends them when it closes.

use std::sync::Arc;

use coppice_model::{Error, Result};
use coppice_supervise::{catch, supervise, unblock};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::locks::Locks;
use crate::stages::Stages;
use crate::steps::{Faults, Steps};

/// Runs blocking work off the async threads.
pub async fn blocking<T, E>(
    work: impl FnOnce() -> std::result::Result<T, E> + Send + 'static,
) -> Result<T>
where
    T: Send + 'static,
    E: Into<Error> + Send + 'static,
{
    unblock(work).await.map_err(|_| Error::panicked())?.map_err(Into::into)
}

pub struct Tasks {
    /// Limits on how much runs at once are multiples of this.
    pub cores: usize,
    pub locks: Locks,
    pub stages: Arc<Stages>,
    /// Cancelled when the node begins to close.
    pub closing: CancellationToken,
    tracker: TaskTracker,
    loops: Mutex<JoinSet<()>>,
    faults: Option<Faults>,
}

impl Tasks {
    pub fn new(cores: usize, faults: Option<Faults>) -> Arc<Self> {
        let (locks, stages, closing, tracker, loops) = Default::default();
        Arc::new(Self { cores, locks, stages, closing, tracker, loops, faults })
    }

    /// Starts work that the node's close waits for. The futures here are boxed, so that Tokio's
    /// code for a task is compiled once and not for every caller.
    pub fn spawn(&self, work: BoxFuture<'static, ()>) {
        self.tracker.spawn(catch("a task", work));
    }

    /// Runs `work` on `part` to its end, even if the caller goes away.
    pub fn detached<P, T, F, W>(&self, part: &Arc<P>, work: W) -> BoxFuture<'static, Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
        W: FnOnce(Arc<P>) -> F,
    {
        let ((reply, answer), work) = (oneshot::channel(), work(part.clone()).boxed());
        self.spawn(async { drop(reply.send(work.await)) }.in_current_span().boxed());
        async { answer.await.map_err(|_| Error::panicked())? }.boxed()
    }

    /// For long work that no sandbox depends on: it is dropped when the node closes. A panic in it
    /// becomes an error, so that the caller still ends its build or forgets its cache entry.
    pub async fn until_closing<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let stopping = || Error::Unavailable("the node is stopping".to_owned());
        let ended = self.closing.run_until_cancelled(catch("a task", work)).await;
        ended.ok_or_else(stopping)?.ok_or_else(Error::panicked)?
    }

    /// Runs a background loop of `part` until the node has closed, and again after each panic.
    pub fn start_loop<P: Send + Sync + 'static, F: Future<Output = ()> + Send + 'static>(
        &self,
        name: &'static str,
        part: &Arc<P>,
        run: impl Fn(Arc<P>) -> F + Send + 'static,
    ) {
        let part = part.clone();
        self.until_closed(supervise(name, move || run(part.clone()).boxed()).boxed());
    }

    /// The same for a loop that supervises itself.
    pub fn until_closed(&self, work: BoxFuture<'static, ()>) {
        self.loops.lock().spawn(work);
    }

    /// Waits for all that was spawned.
    pub async fn finish(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }

    pub async fn stop_loops(&self) {
        let mut loops = std::mem::take(&mut *self.loops.lock());
        loops.shutdown().await;
    }

    /// Begins to time an operation.
    pub fn steps(&self, operation: &'static str) -> Steps {
        Steps::new(operation, self.stages.clone(), self.faults.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_in_long_work_is_its_error() {
        let ended: Result<()> = Tasks::new(1, None).until_closing(async { panic!("a bug") }).await;
        assert_eq!(ended.unwrap_err().to_string(), Error::panicked().to_string());
    }
}
