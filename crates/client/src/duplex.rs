//! Sends a long request body to a server that may answer, and hang up, before the end of it.
//!
//! hyper gives a connection up at the first failed write, together with whatever answer is still
//! unread. That answer says why the server hung up, so here a failed write only ends the writing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use reqwest::header::HOST;
use reqwest::{Body, RequestBuilder, Response};
use tokio::io::AsyncWrite;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio_util::task::AbortOnDropHandle;

use crate::Result;
use crate::transport::{CONNECT_TIMEOUT, Transport, is_direct};

impl Transport {
    pub async fn send_duplex(&self, request: RequestBuilder) -> Result<Response> {
        let (http, request) = request.build_split();
        let request = request.map_err(|error| self.failed(error))?;
        let url = request.url().clone();
        if !is_direct(&url) {
            // Something else stands between us and the node, and decides what we get to see.
            return self.send(RequestBuilder::from_parts(http, request)).await;
        }
        let host = url.host_str().unwrap_or_default();
        let address = format!("{host}:{}", url.port().unwrap_or(80));
        let target = format!("{}?{}", url.path(), url.query().unwrap_or_default());
        let mut request = hyper::Request::<Body>::try_from(request).map_err(|e| self.failed(e))?;
        *request.uri_mut() = target.parse().map_err(|error| self.unreachable(error))?;
        request.headers_mut().insert(HOST, address.parse().map_err(|e| self.unreachable(e))?);

        let socket = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
        let socket = socket.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let (reader, writer) = socket.map_err(|error| self.unreachable(error))?.into_split();
        let socket = TokioIo::new(tokio::io::join(reader, StallOnError(writer)));
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(socket).await.map_err(|e| self.broken(e))?;
        let connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let response = sender.send_request(request).await.map_err(|error| self.broken(error))?;
        let response = response.map(|body| {
            // The connection lives as long as the answer does.
            Body::wrap(body.map_frame(move |frame| {
                let _ = &connection;
                frame
            }))
        });
        self.accept(response.into()).await
    }
}

/// Nothing wakes a stalled write. The reading side sees the same hang-up, and ends the exchange.
struct StallOnError(OwnedWriteHalf);

impl AsyncWrite for StallOnError {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match Pin::new(&mut self.0).poll_write(context, bytes) {
            Poll::Ready(Err(_)) => Poll::Pending,
            other => other,
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
