//! The routes of the Engine API that are served.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, Method, Uri};
use axum::response::Response;
use axum::routing::{any, delete, get, post};

use crate::error::Error;
use crate::{
    Engine, archive, attach, build, buildkit, create, events, exec, images, inspect, lifecycle,
    logs, networks, system, volumes,
};

pub(crate) fn router(engine: Arc<Engine>) -> Router {
    Router::new()
        .route("/_ping", get(async || "OK"))
        .route("/version", get(system::version))
        .route("/info", get(system::info))
        .route("/events", get(events::stream))
        .route("/containers/create", post(create::create))
        .route("/containers/json", get(inspect::list))
        .route("/containers/prune", post(lifecycle::prune))
        .route("/containers/{id}", delete(lifecycle::remove))
        .route("/containers/{id}/json", get(inspect::inspect))
        .route("/containers/{id}/stats", get(system::stats))
        .route("/containers/{id}/start", post(lifecycle::start))
        .route("/containers/{id}/stop", post(lifecycle::stop))
        .route("/containers/{id}/restart", post(lifecycle::restart))
        .route("/containers/{id}/kill", post(lifecycle::kill))
        .route("/containers/{id}/pause", post(lifecycle::pause))
        .route("/containers/{id}/unpause", post(lifecycle::unpause))
        .route("/containers/{id}/rename", post(lifecycle::rename))
        .route("/containers/{id}/wait", post(lifecycle::wait))
        .route("/containers/{id}/attach", post(attach::attach))
        .route("/containers/{id}/resize", post(attach::resize))
        .route("/containers/{id}/logs", get(logs::logs))
        .route("/containers/{id}/archive", get(archive::get).put(archive::put))
        .route("/containers/{id}/exec", post(exec::create))
        .route("/exec/{id}/start", post(exec::start))
        .route("/exec/{id}/resize", post(exec::resize))
        .route("/exec/{id}/json", get(exec::inspect))
        .route("/images/json", get(images::list))
        .route("/images/create", post(images::pull))
        .route("/images/prune", post(images::prune))
        .route("/images/{*rest}", any(images::by_name))
        .route("/commit", post(images::commit))
        .route("/build", post(build::classic))
        .route("/grpc", post(buildkit::control))
        .route("/session", post(buildkit::session))
        .route("/networks", get(networks::list))
        .route("/networks/create", post(networks::create))
        .route("/networks/prune", post(networks::prune))
        .route("/networks/{id}", get(networks::inspect).delete(networks::remove))
        .route("/networks/{id}/connect", post(networks::connect))
        .route("/networks/{id}/disconnect", post(networks::disconnect))
        .route("/volumes", get(volumes::list))
        .route("/volumes/create", post(volumes::create))
        .route("/volumes/prune", post(volumes::prune))
        .route("/volumes/{id}", get(volumes::inspect).delete(volumes::remove))
        .fallback(async |method, uri| no_route(&method, &uri))
        .method_not_allowed_fallback(async |method, uri| no_route(&method, &uri))
        .layer(axum::middleware::map_response(introduce))
        .with_state(engine)
}

/// Not a 404, which clients take for a missing container or image.
pub(crate) fn no_route(method: &Method, uri: &Uri) -> Error {
    Error { status: 501, ..Error::refused(format_args!("{method} {:.200}", uri.path()), "") }
}

async fn introduce(mut response: Response) -> Response {
    let headers =
        [("api-version", system::API_VERSION), ("ostype", "linux"), ("builder-version", "2")];
    for (name, value) in headers {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Every version of the API gets the same answers.
pub(crate) fn without_version(mut request: Request) -> Request {
    let whole = request.uri().path_and_query().map_or("", |it| it.as_str());
    if let Some(rest) = whole.strip_prefix("/v1.")
        && let Ok(uri) = rest.trim_start_matches(|c: char| c.is_ascii_digit()).parse()
    {
        *request.uri_mut() = uri;
    }
    request
}
