//! Accepts connections, and gives each request to the proxy or to the control plane.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use coppice_cluster::Socket;
use futures_util::future::BoxFuture;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_service::Service;

use crate::traffic::Traffic;
use crate::{Api, Tls, proxy, routes, target};

/// Longer than the SDKs keep an idle connection, so that they are the ones to close it.
const IDLE_LIMIT: Duration = Duration::from_secs(620);
/// A client whose host answers nothing for this long has gone. One that only reads nothing has not.
const SILENCE: Duration = Duration::from_secs(120);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// How long answers in progress get when the server stops. Streams of commands never end.
const GRACE: Duration = Duration::from_secs(2);
/// A trainer may have all its sandboxes' streams on one HTTP/2 connection. Each that stalls holds
/// up to its own window of the connection's.
const MAX_STREAMS: u32 = 10_000;
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;

/// Marks a request that came over TLS.
#[derive(Clone)]
pub(crate) struct Secure;

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Plain,
    Tls,
    Http2,
}

/// Serves until [`Api::stop`] is cancelled.
///
/// The future is boxed because the caller's crate would otherwise compile all of it again.
#[inline(never)]
pub fn serve(listeners: Listeners, api: Api) -> BoxFuture<'static, ()> {
    Box::pin(async {
        let stop = api.stop.clone();
        listen(listeners, Local { router: routes::router(api.clone()), api }, &stop).await;
    })
}

pub(crate) type Listeners = Vec<(TcpListener, Option<Tls>)>;

/// What a server has to do with a request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    /// It answers its client.
    Whole,
    /// It answers another member of the cluster.
    Routed,
    /// It is a node, and passes it on, perhaps to itself.
    Passing,
    Gateway,
}

pub(crate) trait Answers: Send + Sync + 'static {
    fn answer(&self, request: Request) -> impl Future<Output = Response> + Send;
    fn part_in(&self, request: &Request) -> Part;
}

/// A node's own proxy and control plane.
pub(crate) struct Local {
    pub(crate) api: Api,
    router: Router,
}

impl Local {
    pub(crate) async fn dispatch(&self, request: Request) -> Response {
        match target::of(&self.api.node, &request).await {
            Some(target) => proxy::forward(&self.api.node, target, request).await,
            None => {
                let may_change = !request.method().is_safe();
                let response = self.router.clone().call(request).await.into_response();
                if may_change {
                    self.api.node.history.notices_saved().await;
                }
                response
            }
        }
    }
}

impl Answers for Local {
    async fn answer(&self, request: Request) -> Response {
        match &self.api.cluster {
            Some(cluster) => Box::pin(self.answer_as_member(cluster, request)).await,
            None => self.dispatch(request).await,
        }
    }

    fn part_in(&self, request: &Request) -> Part {
        self.api.cluster.as_ref().map_or(Part::Whole, |_| Self::part_as_member(request))
    }
}

pub(crate) async fn listen(listeners: Listeners, answers: impl Answers, stop: &CancellationToken) {
    let (answers, connections) = (Arc::new((answers, Traffic::new())), TaskTracker::new());
    let accepting = listeners
        .into_iter()
        .map(|(listener, tls)| accept(listener, tls, &answers, stop, &connections));
    stop.run_until_cancelled(futures_util::future::join_all(accepting.collect::<Vec<_>>())).await;
    connections.close();
    let _ = tokio::time::timeout(GRACE, connections.wait()).await;
}

async fn accept(
    listener: TcpListener,
    tls: Option<Tls>,
    answers: &Arc<(impl Answers, Arc<Traffic>)>,
    stop: &CancellationToken,
    connections: &TaskTracker,
) {
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let stream = Socket::new(stream, SILENCE);
        let (answers, stop, tls) = (answers.clone(), stop.clone(), tls.clone());
        connections.spawn(async move {
            let Some(Tls { acceptor, .. }) = tls else {
                return connection(stream, Protocol::Plain, answers, stop).await;
            };
            if let Ok(Ok(stream)) =
                tokio::time::timeout(HANDSHAKE_LIMIT, Box::pin(acceptor.accept(stream))).await
            {
                let protocol = if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
                    Protocol::Http2
                } else {
                    Protocol::Tls
                };
                Box::pin(connection(stream, protocol, answers, stop)).await;
            }
        });
    }
}

async fn connection(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    protocol: Protocol,
    answers: Arc<(impl Answers, Arc<Traffic>)>,
    stop: CancellationToken,
) {
    let stream = TokioIo::new(stream);
    let service = service_fn(move |request: hyper::Request<_>| {
        let (answers, mut request) = (answers.clone(), request.map(Body::new));
        if protocol != Protocol::Plain {
            request.extensions_mut().insert(Secure);
        }
        if protocol == Protocol::Http2 {
            as_http1(&mut request);
        }
        async move {
            let (server, traffic) = &*answers;
            let response = traffic.watch(server, request).await;
            Ok::<_, Infallible>(response)
        }
    });
    // Errors here are clients that went away.
    macro_rules! serve_until_stopped {
        ($connection:expr) => {{
            let mut connection = pin!($connection);
            if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }};
    }
    if protocol == Protocol::Http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.max_concurrent_streams(MAX_STREAMS);
        builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        serve_until_stopped!(builder.serve_connection(stream, service));
    } else {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
        serve_until_stopped!(builder.serve_connection(stream, service).with_upgrades());
    }
}

/// HTTP/2 has the host in its URI, and may cut the cookies into several headers.
fn as_http1(request: &mut Request) {
    let host = request.uri().authority().and_then(|host| host.as_str().parse().ok());
    let headers = request.headers_mut();
    let cookies: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    let cookie =
        HeaderValue::from_bytes(&cookies.join(&b"; "[..])).ok().filter(|all| !all.is_empty());
    for (name, value) in [(header::HOST, host), (header::COOKIE, cookie)] {
        value.map(|value| headers.insert(name, value));
    }
}
