//! The API in a cluster: a request is first routed, and then answered by the node that it reaches.

mod arrival;
mod routing;

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use coppice_cluster::{Front, Route};
use coppice_protocol::api::{API_KEY_HEADER, ErrorBody};
use coppice_protocol::watching::{OWNER_HEADER, REQUEST_ID_HEADER};
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use crate::error::{ApiError, Result};
use crate::extract::boxed;
use crate::node::readiness;
use crate::server::{Answers, Listeners, Part, listen};
use crate::traffic::Traffic;
use crate::{Api, auth, metrics, same_secret, target};

/// Serves as a node does, with no VMs of its own, until `stop` is cancelled.
#[inline(never)]
pub fn serve_gateway(
    listeners: Listeners,
    front: Arc<Front>,
    stop: CancellationToken,
) -> BoxFuture<'static, ()> {
    Box::pin(async move { listen(listeners, Gateway(front), &stop).await })
}

struct Gateway(Arc<Front>);

impl Gateway {
    async fn metrics(&self, request: Request) -> Result<Response> {
        let (head, _) = request.into_parts();
        let (given, known) = (auth::key(&head.headers)?, self.0.operator_key().await?);
        let may_read = known.is_some_and(|known| {
            same_secret(given, &known) || same_secret(given, &auth::metrics_key(&known))
        });
        let traffic = head.extensions.get::<Arc<Traffic>>().filter(|_| may_read);
        Ok(metrics::page(traffic.ok_or_else(auth::wrong_key)?, None))
    }
}

impl Answers for Gateway {
    fn part_in(&self, _: &Request) -> Part {
        Part::Gateway
    }

    async fn answer(&self, request: Request) -> Response {
        match routing::own_path(&request) {
            Some("/health") => readiness(true, "").into_response(),
            Some("/ready") => {
                readiness(self.0.knows_a_ready_node(), "no node is ready").into_response()
            }
            Some("/metrics") => self.metrics(request).await.into_response(),
            Some("/node/drain") => {
                ApiError::invalid("this is a gateway: name the node to drain").into_response()
            }
            _ => routing::pass_on(&self.0, request, |_| {}).await.into_response(),
        }
    }
}

/// For a request that acts on sandboxes of many nodes, with its caller's key.
pub(crate) struct Others(Option<(Arc<Front>, HeaderMap)>);

impl FromRequestParts<Api> for Others {
    type Rejection = Infallible;

    async fn from_request_parts(
        parts: &mut Parts,
        api: &Api,
    ) -> std::result::Result<Self, Infallible> {
        let names = [API_KEY_HEADER, "authorization", OWNER_HEADER, REQUEST_ID_HEADER];
        let kept = parts.headers.iter().filter(|(name, _)| names.iter().any(|it| name == it));
        let kept = kept.map(|(name, value)| (name.clone(), value.clone()));
        Ok(Self(api.cluster.clone().map(|cluster| (cluster.front, kept.collect()))))
    }
}

impl Others {
    /// The answer to a route of one sandbox. Nothing outside a cluster.
    pub(crate) async fn call(
        &self,
        method: Method,
        id: &str,
        rest: &str,
        body: String,
    ) -> Option<Result<Bytes>> {
        let (front, headers) = self.0.as_ref().filter(|_| target::is_id(id))?;
        let request = Request::builder().method(method).uri(format!("/sandboxes/{id}{rest}"));
        let mut request = request.body(Body::from(body)).ok()?;
        request.headers_mut().clone_from(headers);
        let call = async {
            let response = front.forward(Route::Sandbox(id.to_owned()), boxed(request)).await?;
            let (status, body) =
                (response.status(), to_bytes(Body::new(response.into_body()), usize::MAX).await);
            let body = body.map_err(|error| {
                ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
            })?;
            let why = || {
                serde_json::from_slice::<ErrorBody>(&body).map(|it| it.message).unwrap_or_default()
            };
            if status.is_success() { Ok(body) } else { Err(ApiError::new(status, why())) }
        };
        Some(call.await)
    }
}
