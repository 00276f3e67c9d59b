//! Byte streams to the ports of one VM, which end when it does.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use coppice_model::Ingress;
use coppice_protocol::control;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::Link;
use super::ports::Duplex;

impl Link {
    pub(super) async fn stream(&self, port: u16, ingress: &Ingress) -> io::Result<Stream> {
        if port == control::PORT {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let inner: Box<dyn Duplex> = match self.ports.connect(port).await {
            Ok(stream) => stream,
            // The service may be bound to the guest's loopback.
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused && !ingress.hides_loopback =>
            {
                Box::new(super::ports::dial(&*self.ports, port).await?)
            }
            Err(error) => return Err(error),
        };
        if ingress.https_ports.contains(&port) {
            return Ok(self.watch(Box::new(super::tls::connect(inner).await?)));
        }
        Ok(self.watch(inner))
    }

    pub(super) fn watch(&self, inner: Box<dyn Duplex>) -> Stream {
        let ended = Box::pin(self.ended.clone().cancelled_owned());
        Stream { inner, ended, is_behind: Arc::default() }
    }
}

/// A connection that fails once its VM has ended. The guest is not there to reset it.
pub(super) struct Stream {
    inner: Box<dyn Duplex>,
    ended: Pin<Box<WaitForCancellationFutureOwned>>,
    /// From a write until the flush after it. A guest may answer before it has read all.
    pub(super) is_behind: Arc<AtomicBool>,
}

impl Stream {
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut dyn Duplex>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match poll(Pin::new(&mut *self.inner), cx) {
            Poll::Pending => {
                self.ended.as_mut().poll(cx).map(|()| Err(io::ErrorKind::ConnectionAborted.into()))
            }
            ready => ready,
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().poll(cx, |inner, cx| inner.poll_read(cx, buf))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.is_behind.store(true, Relaxed);
        self.get_mut().poll(cx, |inner, cx| inner.poll_write(cx, buf))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let stream = self.get_mut();
        let flushed = stream.poll(cx, |inner, cx| inner.poll_flush(cx));
        stream.is_behind.store(flushed.is_pending(), Relaxed);
        flushed
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(cx, |inner, cx| inner.poll_shutdown(cx))
    }
}
