//! Notices, counts and restarts background work that panics, and runs work that blocks.
//!
//! A task that nobody joins takes its panic with it, and the server then runs on without its
//! governor, its lease or its uploads.

use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

/// So that a loop which panics at once does not take a core.
const RESTART_DELAY: Duration = Duration::from_secs(1);

/// Panics belong to the process, as its log does.
static PANICS: AtomicU64 = AtomicU64::new(0);

/// Set by the simulation alone. The async thread then waits for each piece of blocking work, so
/// that the order of events does not depend on the kernel's scheduler.
pub static IN_LOCKSTEP: AtomicBool = AtomicBool::new(false);

/// How many panics this process has caught.
pub fn panics() -> u64 {
    PANICS.load(Relaxed)
}

/// Runs `work`. If that panics, this logs and counts the panic, and returns `None`.
pub async fn catch<T>(name: &str, work: impl Future<Output = T>) -> Option<T> {
    let caught = AssertUnwindSafe(work).catch_unwind().await;
    let report = |panic: Box<dyn std::any::Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let message = text.or(panic.downcast_ref::<&str>().copied());
        PANICS.fetch_add(1, Relaxed);
        tracing::error!(panic = message, "{name} panicked; this is a bug in Coppice");
    };
    caught.map_err(report).ok()
}

/// Runs what `start` returns to its end, and starts it again after each panic.
pub async fn supervise<F: Future<Output = ()>>(name: &str, mut start: impl FnMut() -> F) {
    while catch(name, start()).await.is_none() {
        tokio::time::sleep(RESTART_DELAY).await;
    }
}

/// Runs blocking work off the async threads. It fails if `work` panics.
pub async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (reply, answer) = tokio::sync::oneshot::channel();
    spawn_blocking(Box::new(move || drop(reply.send(work())))).await?;
    answer.await.map_err(io::Error::other)
}

/// It is not generic, so that Tokio's code for a task is compiled once and not for every caller.
fn spawn_blocking(work: Box<dyn FnOnce() + Send>) -> BoxFuture<'static, io::Result<()>> {
    if IN_LOCKSTEP.load(Relaxed) {
        let ended = std::thread::spawn(work).join().map_err(|_| io::Error::other("it panicked"));
        return Box::pin(async { ended });
    }
    Box::pin(async { Ok(tokio::task::spawn_blocking(work).await?) })
}
