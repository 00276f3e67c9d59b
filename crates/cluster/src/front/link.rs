//! HTTP to one node. With TLS, the node must show the certificate that it has named in the catalog.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use coppice_http::tls_provider;
use coppice_machine::Body;
use coppice_model::ids;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use crate::report::Report;
use crate::socket::Socket;

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// A node whose host answers nothing for this long has failed. One that only reads nothing has not.
const SILENCE: Duration = Duration::from_secs(30);
const IDLE: Duration = Duration::from_secs(60);
/// How long a node that could not be reached gets no new work.
const SHUNNED: Duration = Duration::from_secs(5);

pub(crate) struct Link {
    base: Uri,
    client: Client<Connector, Body>,
    failed_at: Mutex<Option<Instant>>,
    /// Each start that this front is waiting for there holds a clone.
    pub(crate) starts: Arc<()>,
}

impl Link {
    /// Nothing for a node that cannot be reached by what it says of itself.
    pub(crate) fn to(report: &Report) -> Option<Self> {
        let base: Uri = report.url.as_ref()?.parse().ok()?;
        let tls = match base.scheme_str()? {
            "https" => Some(pinned(report.certificate.clone()?)?),
            _ => None,
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_connect_timeout(Some(CONNECT_LIMIT));
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE).http1_max_buf_size(128 << 10);
        let (failed_at, starts) = Default::default();
        Some(Self { base, client: builder.build(Connector { tcp, tls }), failed_at, starts })
    }

    /// Only the path and query of the request's URI are used.
    pub(crate) async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, legacy::Error> {
        let mut parts = self.base.clone().into_parts();
        parts.path_and_query = request.uri().path_and_query().cloned().or(parts.path_and_query);
        *request.uri_mut() = Uri::from_parts(parts).unwrap_or_else(|_| self.base.clone());
        let sent = self.client.request(request).await;
        if sent.as_ref().is_err_and(legacy::Error::is_connect) {
            *self.failed_at.lock() = Some(Instant::now());
        }
        sent
    }

    pub(crate) fn has_just_failed(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < SHUNNED)
    }
}

#[derive(Clone)]
struct Connector {
    tcp: HttpConnector,
    tls: Option<TlsConnector>,
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Box<dyn Duplex>>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (connecting, tls) = (self.tcp.call(uri), self.tls.clone());
        Box::pin(async move {
            let tcp =
                Socket::new(connecting.await.map_err(io::Error::other)?.into_inner(), SILENCE);
            let Some(tls) = tls else { return Ok(TokioIo::new(Box::new(tcp) as Box<dyn Duplex>)) };
            let name = ServerName::try_from("node").map_err(io::Error::other)?;
            let secured = tokio::time::timeout(HANDSHAKE_LIMIT, tls.connect(name, tcp)).await??;
            Ok(TokioIo::new(Box::new(secured) as Box<dyn Duplex>))
        })
    }
}

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

impl Connection for Box<dyn Duplex> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

fn pinned(certificate: String) -> Option<TlsConnector> {
    let verifier = Pinned(certificate, tls_provider().signature_verification_algorithms);
    let config = ClientConfig::builder_with_provider(tls_provider());
    let config = config.with_safe_default_protocol_versions().ok()?.dangerous();
    Some(
        Arc::new(config.with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
            .into(),
    )
}

#[derive(Debug)]
struct Pinned(String, WebPkiSupportedAlgorithms);

type Signed = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let other = || rustls::Error::General("it is not the certificate in the catalog".into());
        (ids::digest(shown) == self.0).then(ServerCertVerified::assertion).ok_or_else(other)
    }

    fn verify_tls12_signature(
        &self,
        text: &[u8],
        by: &CertificateDer,
        it: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls12_signature(text, by, it, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        text: &[u8],
        by: &CertificateDer,
        it: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls13_signature(text, by, it, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}
