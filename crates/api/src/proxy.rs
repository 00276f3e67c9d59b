//! Carries HTTP and WebSocket to a port of a sandbox, and answers for sandboxes that are gone.
//!
//! The SDKs choose their exceptions by the statuses and the wording here.

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{StatusCode, Version};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use coppice_cluster::{splice, strip_hop_headers};
use coppice_machine::LinkError;
use coppice_model::{Error, Ingress};
use coppice_orchestrator::{Node, Services};
use coppice_protocol::api::{API_KEY_HEADER, TRAFFIC_TOKEN_HEADER};
use coppice_protocol::{envd, error_chain};
use serde_json::json;

use crate::error::{ApiError, Result};
use crate::extract::boxed;
use crate::rpc_stream::RpcStream;
use crate::same_secret;
use crate::target::{By, Target, below_prefix, file_query, signed_by};

const NOT_FOUND: &str = "The sandbox was not found";
const PORT_CLOSED: &str = "The sandbox is running but port is not open";

pub(crate) async fn forward(node: &Node, (by, target): Target, mut request: Request) -> Response {
    let whole = request.uri().path_and_query().map_or("", |it| it.as_str());
    if let Some(rest) = below_prefix(whole).filter(|_| by != By::Host)
        && let Ok(uri) = format!("/{}", rest.strip_prefix('/').unwrap_or(rest)).parse()
    {
        *request.uri_mut() = uri;
    }
    let (id, port) = match target {
        Ok(target) => target,
        Err(error) => return error.into_response(),
    };
    let mut response = relay(node, &id, port, request).await.unwrap_or_else(
        |ApiError { status, message, elsewhere, .. }| {
            let mut body = json!({"code": status.as_u16(), "message": message, "sandboxId": id});
            if message == PORT_CLOSED {
                body["port"] = port.into();
            }
            (status, elsewhere.map(Extension), Json(body)).into_response()
        },
    );
    // What a guest serves must not run as a page on the API's origin, even out of a cache.
    let headers = response.headers_mut();
    if by != By::Host {
        headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    }
    if by == By::Signature {
        headers.insert(header::CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.remove(header::SET_COOKIE);
    }
    response
}

async fn relay(node: &Node, id: &str, port: u16, mut request: Request) -> Result<Response> {
    let bad_gateway = |message: &str| ApiError::new(StatusCode::BAD_GATEWAY, message.to_owned());
    let services = &node.sandboxes.services;
    let gone = || bad_gateway(&loss(services, id).unwrap_or_else(|| NOT_FOUND.into()));
    let status = node.sandboxes.status(id).map_err(|error| match error {
        Error::NotFound(_) => gone(),
        moved => moved.into(),
    })?;
    if port != envd::PORT {
        admit(&status.record.ingress, port, request.headers_mut())?;
    }
    let has_token = |request: &Request| {
        let token = request.headers().get(envd::TOKEN_HEADER);
        token.is_some_and(|token| same_secret(token.as_bytes(), &status.record.access_token))
    };
    // envd checks its token itself, but it cannot before it is resumed.
    let resumes = status.record.policy.auto_resume || status.record.container.is_some();
    let may_resume = resumes && !status.record.is_hibernated();
    if port == envd::PORT && status.link.is_none() && may_resume {
        let expiry = file_query(&request).signature_expiration;
        let is_fresh = expiry.is_none_or(|at| at >= jiff::Timestamp::now().as_second());
        if !(has_token(&request) || is_fresh && signed_by(&request)(&status.record.access_token)) {
            let refusal = "the sandbox is paused, and only its access token resumes it";
            return Err(ApiError::new(StatusCode::FORBIDDEN, refusal.to_owned()));
        }
    }
    if port == envd::PORT
        && let Some(why) = status.envd_failure().await
    {
        return Err(bad_gateway(&why));
    }
    let link = match node.sandboxes.reach(&status).await {
        Ok(Some(link)) => link,
        Ok(None) | Err(Error::NotFound(_)) => return Err(gone()),
        Err(error) => return Err(error.into()),
    };
    let (policy, mut transcript) = (status.record.policy, None);
    if policy.turn_seconds.is_some() || policy.keeps_output {
        let is_start = request.uri().path().strip_prefix(envd::process::SERVICE) == Some("Start");
        let is_command = port == envd::PORT && is_start && has_token(&request);
        transcript = match Box::pin(node.sandboxes.before_request(&status, is_command)).await {
            Err(Error::NotFound(_)) => return Err(gone()),
            transcript => transcript?,
        };
    }

    let upgrade =
        strip_hop_headers(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));
    request.headers_mut().remove(API_KEY_HEADER);
    *request.version_mut() = Version::HTTP_11;
    let has_moved = || match node.sandboxes.status(id) {
        Ok(status) => status.record.is_hibernated() && !node.store.ownership.takes_work(),
        Err(error) => matches!(error, Error::Elsewhere(_)),
    };
    let mut response = link.send(port, boxed(request)).await.map_err(|error| match error {
        LinkError::Ended if has_moved() => ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the sandbox moved to another node meanwhile",
        ),
        LinkError::Ended => gone(),
        LinkError::PortClosed => bad_gateway(PORT_CLOSED),
        LinkError::Failed(_) => bad_gateway(&error_chain(&error)),
    })?;
    strip_hop_headers(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let client = upgrade.ok_or_else(|| bad_gateway("the guest switched protocols unasked"))?;
        let tunnel = splice(client, hyper::upgrade::on(&mut response));
        tokio::spawn(async move { drop((tunnel.await, link)) });
        return Ok(response.map(Body::new));
    }
    let kind = response.headers().get(header::CONTENT_TYPE);
    if port == envd::PORT && kind.is_some_and(|kind| kind == envd::connect::STREAM_TYPE) {
        let (services, id) = (services.clone(), id.to_owned());
        let loss = move || loss(&services, &id);
        return Ok(
            response.map(|body| Body::new(RpcStream::new(link.during(body), transcript, loss)))
        );
    }
    Ok(response.map(|body| Body::new(link.during(body))))
}

fn loss(services: &Services, id: &str) -> Option<String> {
    services.table.verdict_on_lost(id).map(|verdict| format!("{NOT_FOUND}: it was lost; {verdict}"))
}

/// Checks the traffic token, if the sandbox has one, and masks the host.
fn admit(ingress: &Ingress, port: u16, headers: &mut HeaderMap) -> Result<()> {
    let given = headers.remove(TRAFFIC_TOKEN_HEADER);
    if let Some(token) = &ingress.traffic_token
        && !given.is_some_and(|given| same_secret(given.as_bytes(), token))
    {
        let refusal = "this sandbox is not public: send its token in E2B-Traffic-Access-Token";
        return Err(ApiError::new(StatusCode::FORBIDDEN, refusal));
    }
    if let Some(Ok(host)) =
        ingress.mask_host.as_ref().map(|mask| mask.replace("${PORT}", &port.to_string()).parse())
        && let Some(original) = headers.insert(header::HOST, host)
    {
        headers.insert("x-forwarded-host", original);
    }
    Ok(())
}
