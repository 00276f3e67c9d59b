//! A gateway's sockets to servers. The firewall's limits count only a guest's own connections, so
//! these have theirs here.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

const MAX_OPEN: u32 = 1024;
/// Between two new ones, after a burst of [`MAX_OPEN`].
const PACE: Duration = Duration::from_millis(5);

/// For one sandbox.
pub(crate) struct Allowance {
    open: Arc<Semaphore>,
    /// When those that were opened would be over, at [`PACE`].
    due: Mutex<Instant>,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { open: Semaphore::new(MAX_OPEN as usize).into(), due: Instant::now().into() }
    }
}

impl Allowance {
    /// Waits until one more may be opened, which counts as `weight` of those that are open.
    pub(crate) async fn take(&self, weight: u32) -> io::Result<Arc<OwnedSemaphorePermit>> {
        let permit =
            self.open.clone().acquire_many_owned(weight).await.map_err(io::Error::other)?;
        let start = {
            let mut due = self.due.lock();
            *due = Instant::now().max(*due) + PACE;
            due.checked_sub(PACE * MAX_OPEN)
        };
        if let Some(start) = start.filter(|&start| start > Instant::now()) {
            sleep_until(start).await;
        }
        Ok(permit.into())
    }
}

pub(crate) struct Socket {
    pub(crate) stream: TcpStream,
    pub(crate) _permit: Arc<OwnedSemaphorePermit>,
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Any other end is a reset, which discards what is still unsent.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_shutdown(cx))?;
        Poll::Ready(Ok(rustix::net::sockopt::set_socket_linger(&self.stream, None)?))
    }
}
