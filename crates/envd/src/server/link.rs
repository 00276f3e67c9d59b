//! A connection that knows how much of what it wrote has reached the other side.
//!
//! When a stream of output is cut, some of it is still in buffers here. TCP's acknowledgements say
//! how much, so that the next stream can begin there.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// What is known of a [`Socket`]. It outlives the socket.
#[derive(Default)]
pub struct Link {
    open: Cell<Option<RawFd>>,
    written: Cell<u64>,
    acknowledged: Cell<u64>,
    reset: Cell<bool>,
    receipt: RefCell<Weak<Receipt>>,
}

impl Link {
    /// Has the socket vanish when it closes, instead of retransmitting to a peer that is gone.
    pub fn reset_on_close(&self) {
        self.reset.set(true);
    }

    /// Begins to track the response that is sent next, which starts at `position`.
    pub fn receipt(self: &Rc<Self>, position: u64) -> Rc<Receipt> {
        let receipt = Rc::new(Receipt {
            link: self.clone(),
            sent: position.into(),
            confirmed: position.into(),
            marks: RefCell::default(),
        });
        self.receipt.replace(Rc::downgrade(&receipt));
        receipt
    }

    fn acknowledged(&self) -> u64 {
        let mut queued: libc::c_int = 0;
        if let Some(fd) = self.open.get()
            // SAFETY: `open` is cleared before the socket closes, and the request writes one int.
            && unsafe { libc::ioctl(fd, libc::TIOCOUTQ, &raw mut queued) } == 0
        {
            self.acknowledged.set(self.written.get().saturating_sub(queued.unsigned_abs().into()));
        }
        self.acknowledged.get()
    }
}

/// How far a response has got, in positions that its producer chooses.
pub struct Receipt {
    link: Rc<Link>,
    sent: Cell<u64>,
    confirmed: Cell<u64>,
    /// At each flush: the bytes written to the socket, and the position that they complete.
    marks: RefCell<VecDeque<(u64, u64)>>,
}

impl Receipt {
    /// Everything before `position` has been given to the HTTP server.
    pub fn sent(&self, position: u64) {
        self.sent.set(position);
    }

    /// The position up to which the peer has acknowledged everything.
    pub fn confirmed(&self) -> u64 {
        let (acknowledged, mut marks) = (self.link.acknowledged(), self.marks.borrow_mut());
        while let Some((_, position)) = marks.pop_front_if(|mark| mark.0 <= acknowledged) {
            self.confirmed.set(position);
        }
        self.confirmed.get()
    }

    fn flushed(&self) {
        let last = self.marks.borrow().back().map_or(self.confirmed.get(), |mark| mark.1);
        if last != self.sent.get() {
            self.marks.borrow_mut().push_back((self.link.written.get(), self.sent.get()));
            if self.marks.borrow().len().is_multiple_of(16) {
                self.confirmed();
            }
        }
    }
}

pub struct Socket {
    stream: TcpStream,
    link: Rc<Link>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        let link = Rc::new(Link { open: Some(stream.as_raw_fd()).into(), ..Link::default() });
        Self { stream, link }
    }

    pub fn link(&self) -> Rc<Link> {
        self.link.clone()
    }

    fn count(&self, written: usize) -> Poll<io::Result<usize>> {
        self.link.written.update(|total| total + written as u64);
        Poll::Ready(Ok(written))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.link.acknowledged();
        self.link.open.set(None);
        if self.link.reset.get() {
            let _ = rustix::net::sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, bytes))?;
        self.count(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, slices))?;
        self.count(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// The HTTP server flushes when it has written all that it was given.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(receipt) = self.link.receipt.borrow().upgrade() {
            receipt.flushed();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn only_what_the_peer_took_is_confirmed() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut socket = Socket::new(listener.accept().await.unwrap().0);
        let receipt = socket.link().receipt(10);
        assert_eq!(receipt.confirmed(), 10);

        receipt.sent(11);
        socket.write_u8(1).await.unwrap();
        socket.flush().await.unwrap();
        peer.read_u8().await.unwrap();
        // The end of the peer's stream carries its acknowledgement.
        drop(peer);
        assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);

        receipt.sent(12);
        socket.write_u8(2).await.unwrap();
        socket.flush().await.unwrap();
        drop(socket);
        assert_eq!(receipt.confirmed(), 11);
    }
}
