//! A TCP connection that waits for a slow peer for ever, and for a dead one briefly.
//!
//! The kernel's own means do not tell the two apart. `TCP_USER_TIMEOUT` also ends a connection
//! whose peer answers but does not read, and so does closing a socket that still has output.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep};

/// The probes or retransmissions in a row that a dead peer must have left unanswered.
const UNANSWERED: u8 = 3;
/// `TCP_CLOSE` in `tcpi_state`.
const CLOSED: u8 = 7;

/// If it is dropped without a shutdown, it ends with a reset, so that a stream that broke off does
/// not look whole. The 2.45 Python SDK also asks whether its sandbox is gone only after a reset.
pub struct Socket {
    stream: TcpStream,
    silence: Duration,
    checks: Interval,
    is_shut_down: bool,
}

impl Socket {
    /// Reads and writes fail once the peer's host has not answered for `silence`.
    pub fn new(stream: TcpStream, silence: Duration) -> Self {
        let period = (silence / 6).max(Duration::from_secs(1));
        // These fail only on a connection that has ended, which the first read reports.
        let _ = stream.set_nodelay(true);
        let _ = sockopt::set_tcp_keepidle(&stream, 2 * period);
        let _ = sockopt::set_tcp_keepintvl(&stream, period);
        let _ = sockopt::set_socket_keepalive(&stream, true);
        let mut checks = interval_at(Instant::now() + period, period);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { stream, silence, checks, is_shut_down: false }
    }

    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let polled = poll(Pin::new(&mut self.stream), cx);
        while polled.is_pending() && self.checks.poll_tick(cx).is_ready() {
            if info(self.stream.as_fd()).is_some_and(|info| is_dead(&info, self.silence)) {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        }
        polled
    }
}

fn info(socket: BorrowedFd<'_>) -> Option<libc::tcp_info> {
    let mut length = libc::socklen_t::try_from(size_of::<libc::tcp_info>()).ok()?;
    // SAFETY: the struct holds only integers, and the call writes at most `length` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (fd, to) = (socket.as_raw_fd(), (&raw mut info).cast());
        (libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, to, &raw mut length) == 0)
            .then_some(info)
    }
}

/// Silence alone proves nothing: a peer that has long had no room is probed every two minutes.
fn is_dead(info: &libc::tcp_info, silence: Duration) -> bool {
    info.tcpi_probes.max(info.tcpi_retransmits) >= UNANSWERED
        && Duration::from_millis(info.tcpi_last_ack_recv.into()) >= silence
}

/// Whether output is on its way to a peer that may still take it. A peer whose own output we leave
/// unread may be waiting for that, and gets the reset that a close gives it.
fn is_delivering(socket: BorrowedFd<'_>, silence: Duration) -> bool {
    let mut queued: libc::c_int = 0;
    // SAFETY: the request writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    queued > 0
        && rustix::io::ioctl_fionread(socket) == Ok(0)
        && info(socket).is_some_and(|info| info.tcpi_state != CLOSED && !is_dead(&info, silence))
}

async fn close_when_delivered(socket: OwnedFd, silence: Duration) {
    let mut pause = Duration::from_millis(5);
    while is_delivering(socket.as_fd(), silence) {
        sleep(pause).await;
        pause = (2 * pause).min(Duration::from_secs(1));
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !self.is_shut_down {
            let _ = self.stream.set_zero_linger();
        }
        if is_delivering(self.stream.as_fd(), self.silence)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Ok(socket) = self.stream.as_fd().try_clone_to_owned()
        {
            runtime.spawn(close_when_delivered(socket, self.silence));
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().poll(cx, |stream, cx| stream.poll_read(cx, buf))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll(cx, |stream, cx| stream.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll(cx, |stream, cx| stream.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut_down = true;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio::time::timeout;

    use super::*;

    const SILENCE: Duration = Duration::from_secs(1);

    async fn pair() -> (Socket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (Socket::new(listener.accept().await.unwrap().0, SILENCE), peer)
    }

    #[tokio::test]
    async fn a_stalled_peer_gets_every_byte_and_then_the_reset() {
        let (mut socket, mut peer) = pair().await;
        let mut sent = 0;
        while let Ok(written) = timeout(3 * SILENCE, socket.write(&[0; 1 << 16])).await {
            sent += written.unwrap();
        }
        drop(socket);
        let mut received = Vec::new();
        let end = peer.read_to_end(&mut received).await.unwrap_err();
        assert_eq!((received.len(), end.kind()), (sent, io::ErrorKind::ConnectionReset));
    }

    #[tokio::test]
    async fn a_shutdown_ends_it_cleanly() {
        let (mut socket, mut peer) = pair().await;
        socket.write_all(b"whole").await.unwrap();
        socket.shutdown().await.unwrap();
        drop(socket);
        assert_eq!(peer.read_to_end(&mut Vec::new()).await.unwrap(), 5);
    }

    #[tokio::test]
    async fn a_peer_that_answers_nothing_is_given_up() {
        let (mut socket, peer) = pair().await;
        // A filter of one instruction, "accept 0 bytes", makes the peer drop every packet.
        let mut drop_all = libc::sock_filter { code: 6, jt: 0, jf: 0, k: 0 };
        let program = libc::sock_fprog { len: 1, filter: &raw mut drop_all };
        let length = size_of_val(&program).try_into().unwrap();
        let (fd, from) = (peer.as_raw_fd(), (&raw const program).cast());
        // SAFETY: the call only reads `program` and the instruction that it points to.
        let status =
            unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, from, length) };
        assert_eq!(status, 0);
        // With data in flight the kernel sends no keepalives, and would try for 15 minutes.
        socket.write_all(b"unheard").await.unwrap();
        let read = timeout(Duration::from_secs(120), socket.read_u8()).await.unwrap();
        assert_eq!(read.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
