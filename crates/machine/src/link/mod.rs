//! HTTP to the ports of one VM.
//!
//! Connections are pooled for each VM, never by address, so a request cannot reach another
//! sandbox, or an earlier life of its own.

mod connections;
mod ports;
mod stream;
mod tls;
mod usage;

pub(crate) use ports::call;
pub use ports::{Duplex, Ports};
pub use usage::Visit;

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use coppice_model::Ingress;
use coppice_protocol::control;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, Uri};
use tokio_util::sync::CancellationToken;

use self::connections::{Connection, Idle};
use self::usage::Usage;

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
    ports: Arc<dyn Ports>,
    ended: CancellationToken,
    ingress: OnceLock<Ingress>,
    idle: Arc<Idle>,
    usage: parking_lot::Mutex<Usage>,
    /// Ends the governor's waits in its sandbox's task early.
    pub urged: tokio::sync::Notify,
}

impl Link {
    pub fn new(ports: Arc<dyn Ports>) -> Self {
        let (ended, ingress, idle, usage, urged) = Default::default();
        Self { ports, ended, ingress, idle, usage, urged }
    }

    pub fn configure(&self, ingress: &Ingress) {
        self.ingress.get_or_init(|| ingress.clone());
    }

    /// A byte stream to a port, on any of the guest's addresses.
    pub async fn open(&self, port: u16) -> Result<impl Duplex + use<>, LinkError> {
        self.stream(port, &Ingress::default()).await.map_err(|_| LinkError::PortClosed)
    }

    /// Sends a request to envd's control port, on a connection of its own.
    pub async fn control(&self, request: Request<Body>) -> io::Result<Response<Incoming>> {
        let stream = self.ended.run_until_cancelled(self.ports.connect(control::PORT)).await;
        let stream = self.watch(stream.ok_or(io::ErrorKind::ConnectionAborted)??);
        call(Box::new(stream), request).await
    }

    /// Sends a request to a port. Only the path and query of its URI are used.
    pub async fn send(
        &self,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, LinkError> {
        if request.uri().authority().is_some() {
            *request.uri_mut() =
                request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        }
        if let header::Entry::Vacant(host) = request.headers_mut().entry(header::HOST) {
            let name = HeaderValue::try_from(format!("localhost:{port}"));
            host.insert(name.map_err(|error| self.failed(error))?);
        }
        loop {
            let (connection, is_reused) = match self.idle.take(port) {
                Some(connection) => (connection, true),
                None => (Box::pin(self.connect(port)).await?, false),
            };
            let mut error = match connection.exchange(request, &self.idle).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            // The guest had closed it, and nothing of the request was sent.
            let unsent = error.take_message().filter(|_| is_reused);
            request = unsent.ok_or_else(|| self.failed(error.into_error()))?;
        }
    }

    async fn connect(&self, port: u16) -> Result<Box<Connection>, LinkError> {
        let usual = Ingress::default();
        let connect = self.stream(port, self.ingress.get().unwrap_or(&usual));
        match self.ended.run_until_cancelled(connect).await {
            Some(Ok(stream)) => Connection::new(port, stream).await.map_err(|it| self.failed(it)),
            Some(Err(_)) if !self.has_ended() => Err(LinkError::PortClosed),
            _ => Err(LinkError::Ended),
        }
    }

    fn failed(&self, error: impl std::error::Error + Send + Sync + 'static) -> LinkError {
        if self.has_ended() { LinkError::Ended } else { LinkError::Failed(error.into()) }
    }

    /// Breaks every connection, so that streams end with an error rather than hang or look whole.
    pub fn end(&self) {
        self.ended.cancel();
        self.idle.close();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }
}
