//! The control plane's routes, and its key.

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use coppice_protocol::api::{API_KEY_HEADER, Drained, NodeInfo};
use serde_json::json;

use crate::error::{ApiError, Result};
use crate::{Api, listing, pull, same_secret, sandboxes, templates};

pub(crate) fn router(api: Api) -> Router {
    Router::new()
        .route("/sandboxes", post(sandboxes::create::<15>).get(listing::running_sandboxes))
        .route("/v2/sandboxes", post(sandboxes::create::<300>).get(listing::sandboxes))
        .route("/sandboxes/{id}", get(sandboxes::info).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/resume", post(sandboxes::resume))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/snapshots", post(sandboxes::snapshot))
        .route("/sandboxes/{id}/rollback", post(sandboxes::rollback))
        .route("/snapshots", get(listing::snapshots))
        .route("/v2/templates", get(listing::templates))
        .route("/v2/templates/{id}", get(templates::info))
        .route("/templates/aliases/{id}", get(templates::alias))
        .route("/templates/{id}", axum::routing::delete(templates::remove))
        .route("/templates/pull", post(pull::from_registry))
        .route("/templates/import", post(pull::from_body))
        .route("/node", get(node))
        .route("/node/drain", post(drain))
        .route_layer(middleware::from_fn_with_state(api.clone(), require_key))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
        .method_not_allowed_fallback(async |method, uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .with_state(api)
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> ApiError {
    ApiError(status, format!("{method} {} is not a route of this node", uri.path()))
}

async fn require_key(State(api): State<Api>, request: Request, next: Next) -> Result<Response> {
    let refusal = match request.headers().get(API_KEY_HEADER) {
        Some(key) if same_secret(key.as_bytes(), &api.key) => return Ok(next.run(request).await),
        Some(_) => "the API key is wrong",
        None => "the API key is missing: send it in the X-API-Key header",
    };
    Err(ApiError(StatusCode::UNAUTHORIZED, refusal.to_owned()))
}

async fn node(State(Api { node, .. }): State<Api>) -> Json<NodeInfo> {
    Json(NodeInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        engine: node.config.engine.to_string(),
        block: node.config.block.to_string(),
    })
}

async fn drain(State(api): State<Api>) -> Result<Json<Drained>> {
    // In a task, so that the node stops even if the client has gone.
    let task = tokio::spawn(async move {
        let drained = api.node.drain().await?;
        if drained.failed.is_empty() {
            api.stop.cancel();
        }
        Ok(Json(drained))
    });
    task.await.map_err(coppice_orchestrator::Error::from)?
}
