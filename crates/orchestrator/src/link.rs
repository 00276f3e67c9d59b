//! HTTP to the ports of one VM.
//!
//! Connections are pooled for each VM, never by address, so a request cannot reach another
//! sandbox, or an earlier life of its own.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use bytes::Bytes;
use coppice_net::Namespace;
use coppice_protocol::control;
use futures_util::future::BoxFuture;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::record::Ingress;
use crate::usage::Usage;

pub type Body = UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the VM has ended")]
    Ended,
    #[error("nothing listens on that port")]
    PortClosed,
    #[error("the request to the guest failed")]
    Failed(#[source] Box<dyn std::error::Error + Send + Sync>),
}

pub struct Link {
    client: Client<Connector, Body>,
    connector: Connector,
    pub(crate) usage: parking_lot::Mutex<Usage>,
    /// Ends the governor's waits in its sandbox's task early.
    pub(crate) urged: tokio::sync::Notify,
}

impl Link {
    pub fn new(namespace: Arc<Namespace>) -> Self {
        let connector =
            Connector { namespace, ingress: Arc::default(), ended: CancellationToken::new() };
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_max_idle_per_host(8).pool_idle_timeout(None).http1_max_buf_size(128 << 10);
        // Simple servers match header names as browsers write them.
        builder.http1_title_case_headers(true);
        let (usage, urged) = Default::default();
        Self { client: builder.build(connector.clone()), connector, usage, urged }
    }

    pub fn namespace(&self) -> &Arc<Namespace> {
        &self.connector.namespace
    }

    pub(crate) fn configure(&self, ingress: &Ingress) {
        self.connector.ingress.get_or_init(|| ingress.clone());
    }

    /// A byte stream to a port, on any of the guest's addresses.
    pub async fn open(
        &self,
        port: u16,
    ) -> Result<impl AsyncRead + AsyncWrite + Unpin + use<>, LinkError> {
        self.connector.connect(port, &Ingress::default()).await.map_err(|_| LinkError::PortClosed)
    }

    /// Sends a request to envd's control port, on a connection of its own.
    pub(crate) async fn control(&self, request: Request<Body>) -> io::Result<Response<Incoming>> {
        let Connector { namespace, ended, .. } = &self.connector;
        let stream = ended.run_until_cancelled(namespace.connect(control::PORT)).await;
        let stream =
            self.connector.watch(Box::new(stream.ok_or(io::ErrorKind::ConnectionAborted)??));
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        sender.send_request(request).await.map_err(io::Error::other)
    }

    /// Sends a request to a port. Only the path and query of its URI are used.
    pub async fn send(
        &self,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, LinkError> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = format!("http://localhost:{port}{path}").parse::<Uri>();
        *request.uri_mut() = uri.map_err(|error| LinkError::Failed(error.into()))?;
        let ended = &self.connector.ended;
        match ended.run_until_cancelled(self.client.request(request)).await {
            Some(Ok(response)) => Ok(response),
            Some(Err(error)) if !ended.is_cancelled() => Err(match error.is_connect() {
                true => LinkError::PortClosed,
                false => LinkError::Failed(error.into()),
            }),
            _ => Err(LinkError::Ended),
        }
    }

    /// Breaks every connection, so that streams end with an error rather than hang or look whole.
    pub(crate) fn end(&self) {
        self.connector.ended.cancel();
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.connector.ended.is_cancelled()
    }
}

#[derive(Clone)]
struct Connector {
    namespace: Arc<Namespace>,
    ingress: Arc<OnceLock<Ingress>>,
    ended: CancellationToken,
}

impl Connector {
    async fn connect(&self, port: u16, ingress: &Ingress) -> io::Result<Stream> {
        if port == control::PORT {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let inner: Box<dyn Duplex> = match self.namespace.connect(port).await {
            Ok(stream) => Box::new(stream),
            // The service may be bound to the guest's loopback.
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused && !ingress.hides_loopback =>
            {
                Box::new(crate::guest::dial(&self.namespace, port).await?)
            }
            Err(error) => return Err(error),
        };
        if ingress.https_ports.contains(&port) {
            return Ok(self.watch(Box::new(crate::tls::connect(inner).await?)));
        }
        Ok(self.watch(inner))
    }

    fn watch(&self, inner: Box<dyn Duplex>) -> Stream {
        Stream { inner, ended: Box::pin(self.ended.clone().cancelled_owned()) }
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (connector, ended) = (self.clone(), self.ended.clone());
        Box::pin(async move {
            let usual = Ingress::default();
            let connect = connector
                .connect(uri.port_u16().unwrap_or(80), connector.ingress.get().unwrap_or(&usual));
            let stream = ended.run_until_cancelled(connect).await;
            stream.ok_or(io::ErrorKind::ConnectionAborted)?.map(TokioIo::new)
        })
    }
}

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// A connection that fails once its VM has ended. The guest is not there to reset it.
struct Stream {
    inner: Box<dyn Duplex>,
    ended: Pin<Box<WaitForCancellationFutureOwned>>,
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

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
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
        self.get_mut().poll(cx, |inner, cx| inner.poll_write(cx, buf))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(cx, |inner, cx| inner.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(cx, |inner, cx| inner.poll_shutdown(cx))
    }
}
