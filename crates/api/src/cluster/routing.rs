//! Tells from a client's request which node it is for.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, Method};
use axum::response::Response;
use coppice_cluster::{Front, Route, RoutingError, origin};
use coppice_model::labels::Carry;
use coppice_protocol::cluster::NODE_HEADER;
use serde::Deserialize;

use crate::error::{ApiError, Result};
use crate::extract::{MAX_BODY, boxed, read_body};
use crate::server::Secure;
use crate::{idempotency, target};

/// As much of a create as says what it starts from.
#[derive(Default, Deserialize)]
struct Source {
    #[serde(rename = "templateID")]
    template: Option<String>,
    image: Option<String>,
    metadata: Option<Labels>,
}

#[derive(Deserialize)]
struct Labels {
    image: Option<String>,
    #[serde(rename = "coppice.carry")]
    carry: Option<String>,
}

/// The path of a request that is for no sandbox's port, and names no node.
pub(super) fn own_path(request: &Request) -> Option<&str> {
    let headers = request.headers();
    (target::named(headers).is_none() && !headers.contains_key(NODE_HEADER))
        .then(|| request.uri().path())
}

/// The segments of a route of the control plane, without its version.
pub(super) fn segments(request: &Request) -> Vec<&str> {
    let path = request.uri().path();
    let path = path.strip_prefix("/v2").or(path.strip_prefix("/v3")).unwrap_or(path);
    let is_proxied = target::named(request.headers()).is_some();
    path.split('/').skip(1).take(if is_proxied { 0 } else { 4 }).collect()
}

/// Nothing for a create, whose body decides.
fn route(request: &Request) -> Option<Route> {
    if let Some((_, Ok((id, _)))) = target::named(request.headers()) {
        return Some(Route::Sandbox(id));
    }
    let uploads_to = || request.uri().query()?.strip_prefix("node=");
    Some(match (request.method(), &segments(request)[..]) {
        (&Method::POST, ["sandboxes" | "sandboxes-cold"]) => return None,
        (_, ["sandboxes", id, ..]) if target::is_id_segment(id) => Route::Sandbox((*id).into()),
        (&Method::POST, ["templates"] | ["templates", "pull" | "import"] | ["images", _]) => {
            Route::Place(0)
        }
        (_, ["uploads", _]) => uploads_to().map_or(Route::Any, |node| Route::Node(node.into())),
        (&Method::POST, ["nodes", node, "drain"]) => Route::Node((*node).into()),
        _ => Route::Any,
    })
}

/// `hint` is told of a sandbox before that is looked for.
pub(super) async fn pass_on(
    front: &Front,
    mut request: Request,
    hint: impl Fn(&str),
) -> Result<Response> {
    if request.extensions().get::<Secure>().is_some() {
        request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
    }
    let route = match route(&request) {
        Some(route) => route,
        None => {
            let body = read_body(std::mem::take(request.body_mut()), MAX_BODY).await?;
            let source: Source = serde_json::from_slice(&body).unwrap_or_default();
            *request.body_mut() = body.into();
            let (label, carry) = source.metadata.map(|it| (it.image, it.carry)).unwrap_or_default();
            // Only the node of a sandbox can give its files.
            let carried = carry.and_then(|text| Carry::parse(&text).ok()).map(|it| it.source);
            match carried
                .as_deref()
                .and_then(|it| it.split('@').next())
                .filter(|it| target::is_id(it))
            {
                Some(id) => Route::Sandbox(id.to_owned()),
                None => Route::Place(origin((source.template, source.image, label))),
            }
        }
    };
    if let Route::Sandbox(id) = &route {
        hint(id);
    }
    let may_repeat =
        target::named(request.headers()).is_some() || idempotency::is_safe_to_repeat(&request);
    match front.forward(route, boxed(request)).await {
        Err(error @ RoutingError::BrokeOff { .. }) if !may_repeat => {
            Err(ApiError::outcome_unknown(&error.to_string()))
        }
        answer => Ok(answer?.map(Body::new)),
    }
}
