//! HTTP connections to a guest, and those that are kept for the next request.
//!
//! A connection has no task of its own. The task that sends a request drives it until the answer
//! begins, which spares a short exchange four changes of task.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::TrySendError;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::Body;
use super::stream::Stream;

/// How many idle connections stay. Those of a burst beyond that go after [`BURST`].
const KEPT: usize = 8;
const BURST: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    port: u16,
    sender: SendRequest<Body>,
    /// Absent once it has closed, or switched protocols.
    driver: Option<Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>>,
    is_behind: Arc<AtomicBool>,
}

impl Connection {
    pub(super) async fn new(port: u16, stream: Stream) -> hyper::Result<Box<Self>> {
        let mut builder = Builder::new();
        // Simple servers match header names as browsers write them.
        builder.max_buf_size(128 << 10).title_case_headers(true);
        let is_behind = stream.is_behind.clone();
        let (sender, driver) = builder.handshake(TokioIo::new(stream)).await?;
        let driver = Some(Box::pin(driver.with_upgrades()) as _);
        let mut connection = Box::new(Self { port, sender, driver, is_behind });
        // Given a request before it has asked for one, it would seem ready during the answer.
        poll_fn(|cx| connection.poll_idle(cx)).await;
        Ok(connection)
    }

    /// The connection joins `idle` when the request and the answer have both ended.
    pub(super) async fn exchange(
        mut self: Box<Self>,
        request: Request<Body>,
        idle: &Arc<Idle>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Body>>> {
        let mut answer = pin!(self.sender.try_send_request(request));
        let response = poll_fn(|cx| {
            self.drive(cx);
            answer.as_mut().poll(cx)
        });
        let response = response.await?;
        if self.is_idle() {
            idle.put(self);
        } else if self.driver.is_some() {
            let idle = idle.clone();
            tokio::spawn(async move {
                if poll_fn(|cx| self.poll_idle(cx)).await {
                    idle.put(self);
                }
            });
        }
        Ok(response)
    }

    fn is_idle(&self) -> bool {
        self.sender.is_ready() && !self.is_behind.load(Relaxed)
    }

    /// Drives it until it is idle, which gives true, or closed.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        self.drive(cx);
        match self.driver {
            Some(_) if !self.is_idle() => Poll::Pending,
            _ => Poll::Ready(self.driver.is_some()),
        }
    }

    /// Its errors reach the answer or its body.
    fn drive(&mut self, cx: &mut Context<'_>) {
        self.driver.take_if(|driver| driver.as_mut().poll(cx).is_ready());
    }
}

#[derive(Default)]
pub(super) struct Idle(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// Oldest first.
    #[allow(clippy::vec_box, reason = "they move on every request")]
    connections: Vec<Box<Connection>>,
    is_trimming: bool,
    is_closed: bool,
}

impl Idle {
    pub(super) fn take(&self, port: u16) -> Option<Box<Connection>> {
        let connections = &mut self.0.lock().connections;
        connections.iter().rposition(|it| it.port == port).map(|index| connections.remove(index))
    }

    fn put(self: &Arc<Self>, connection: Box<Connection>) {
        let mut kept = self.0.lock();
        if kept.is_closed {
            return;
        }
        kept.connections.push(connection);
        if kept.connections.len() > KEPT && !std::mem::replace(&mut kept.is_trimming, true) {
            let idle = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(BURST).await;
                let mut kept = idle.0.lock();
                let surplus = kept.connections.len().saturating_sub(KEPT);
                kept.connections.drain(..surplus);
                kept.is_trimming = false;
            });
        }
    }

    pub(super) fn close(&self) {
        *self.0.lock() = Kept { is_closed: true, ..Kept::default() };
    }
}
