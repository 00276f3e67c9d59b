//! Accepts connections, and gives each request to the proxy or to the control plane.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::TaskTracker;
use tower_service::Service;

use crate::{Api, proxy, routes};

/// Longer than the SDKs keep an idle connection, so that they are the ones to close it.
const IDLE_LIMIT: Duration = Duration::from_secs(620);
/// How long answers in progress get when the server stops. Streams of commands never end.
const GRACE: Duration = Duration::from_secs(2);

/// Serves until [`Api::stop`] is cancelled.
pub async fn serve(listener: TcpListener, api: Api) {
    let (router, connections) = (routes::router(api.clone()), TaskTracker::new());
    while let Some(accepted) = api.stop.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, _)) => {
                drop(connections.spawn(connection(stream, api.clone(), router.clone())))
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    connections.close();
    let _ = tokio::time::timeout(GRACE, connections.wait()).await;
}

async fn connection(stream: TcpStream, api: Api, router: Router) {
    let _ = stream.set_nodelay(true);
    let Api { node, stop, .. } = api;
    let service = service_fn(move |request: hyper::Request<_>| {
        let (node, mut router, request) = (node.clone(), router.clone(), request.map(Body::new));
        async move {
            match proxy::wants(&request) {
                true => Ok::<_, Infallible>(proxy::forward(&node, request).await),
                false => router.call(request).await,
            }
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
    let mut connection =
        std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        // Errors here are clients that went away.
        let _ = connection.await;
    }
}
