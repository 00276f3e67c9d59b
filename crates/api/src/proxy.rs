//! Carries HTTP and WebSocket to a port of a sandbox, and answers for sandboxes that are gone.
//!
//! The SDKs choose their exceptions by the statuses and the wording here.

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, Request};
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{Method, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use coppice_orchestrator::{Error, LinkError, Node, Record};
use coppice_protocol::api::{API_KEY_HEADER, SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER};
use coppice_protocol::envd::files::{self, Operation};
use coppice_protocol::{envd, error_chain};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde_json::json;

use crate::error::{ApiError, Result};
use crate::same_secret;

const NOT_FOUND: &str = "The sandbox was not found";
const PORT_CLOSED: &str = "The sandbox is running but port is not open";

pub(crate) fn wants(request: &Request) -> bool {
    is_routed(request.headers()) || request.uri().path() == files::ROUTE
}

fn is_routed(headers: &HeaderMap) -> bool {
    headers.contains_key(SANDBOX_ID_HEADER) || headers.contains_key(SANDBOX_PORT_HEADER)
}

pub(crate) async fn forward(node: &Node, request: Request) -> Response {
    let routed = is_routed(request.headers());
    let target = if routed { by_headers(request.headers()) } else { by_signature(node, &request) };
    let (id, port) = match target {
        Ok(target) => target,
        Err(error) => return error.into_response(),
    };
    let mut response =
        relay(node, &id, port, request).await.unwrap_or_else(|ApiError(status, message)| {
            let mut body = json!({"code": status.as_u16(), "message": message, "sandboxId": id});
            if message == PORT_CLOSED {
                body["port"] = port.into();
            }
            (status, Json(body)).into_response()
        });
    if !routed {
        // A browser can open a signed URL, and a guest's file must not run on the API's origin.
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
        headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.remove(header::SET_COOKIE);
    }
    response
}

fn by_headers(headers: &HeaderMap) -> Result<(String, u16)> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let is_id = |id: &&str| {
        (1..64).contains(&id.len())
            && id.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
    };
    let id = text(SANDBOX_ID_HEADER).filter(is_id);
    let id =
        id.ok_or_else(|| ApiError::invalid("the header E2b-Sandbox-Id must be a sandbox ID"))?;
    let port =
        text(SANDBOX_PORT_HEADER).and_then(|port| port.parse().ok()).filter(|&port| port != 0);
    let port =
        port.ok_or_else(|| ApiError::invalid("the header E2b-Sandbox-Port must be a port"))?;
    Ok((id.to_owned(), port))
}

/// A signed URL names no sandbox, but only one sandbox's token can have made its signature.
fn by_signature(node: &Node, request: &Request) -> Result<(String, u16)> {
    // The hashing is done on a copy of the list, so as not to hold up changes to it.
    let (records, signed) = (node.list(false, None, usize::MAX, |_| true), signed_by(request));
    let signer = records.into_iter().find(|record| signed(record));
    let refusal = "the URL has no signature, or not that of any sandbox";
    let signer = signer.ok_or_else(|| ApiError(StatusCode::UNAUTHORIZED, refusal.to_owned()))?;
    Ok((signer.id.clone(), envd::PORT))
}

fn file_query(request: &Request) -> files::Query {
    Query::try_from_uri(request.uri()).unwrap_or_default().0
}

fn signed_by(request: &Request) -> impl Fn(&Record) -> bool + use<> {
    let query = file_query(request);
    // A browser's preflight asks on behalf of another method.
    let preflight = request.headers().get(header::ACCESS_CONTROL_REQUEST_METHOD);
    let writes =
        request.method() == Method::POST || preflight.is_some_and(|method| method == "POST");
    let operation = if writes { Operation::Write } else { Operation::Read };
    move |record| {
        let expected = || query.sign(operation, &record.access_token);
        query.signature.as_ref().is_some_and(|given| same_secret(given.as_bytes(), &expected()))
    }
}

async fn relay(node: &Node, id: &str, port: u16, mut request: Request) -> Result<Response> {
    let bad_gateway = |message: &str| ApiError(StatusCode::BAD_GATEWAY, message.to_owned());
    let status = node.status(id).ok_or_else(|| bad_gateway(NOT_FOUND))?;
    // envd checks its token itself, but it cannot before it is woken.
    if port == envd::PORT && status.link.is_none() && status.record.policy.auto_resume {
        let token = request.headers().get(envd::TOKEN_HEADER);
        let has_token =
            token.is_some_and(|t| same_secret(t.as_bytes(), &status.record.access_token));
        let expiry = file_query(&request).signature_expiration;
        let is_fresh = expiry.is_none_or(|at| at >= jiff::Timestamp::now().as_second());
        if !(has_token || is_fresh && signed_by(&request)(&status.record)) {
            let refusal = "the sandbox is paused, and only its access token resumes it";
            return Err(ApiError(StatusCode::FORBIDDEN, refusal.to_owned()));
        }
    }
    let link = match node.reach(&status).await {
        Ok(Some(link)) => link,
        Ok(None) | Err(Error::NotFound(_)) => return Err(bad_gateway(NOT_FOUND)),
        Err(error) => return Err(error.into()),
    };

    let upgrade =
        strip_hop_headers(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));
    request.headers_mut().remove(API_KEY_HEADER);
    *request.version_mut() = Version::HTTP_11;
    let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
    let mut response = link.send(port, request).await.map_err(|error| match error {
        LinkError::Ended => bad_gateway(NOT_FOUND),
        LinkError::PortClosed => bad_gateway(PORT_CLOSED),
        LinkError::Failed(_) => bad_gateway(&error_chain(&error)),
    })?;
    strip_hop_headers(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let client = upgrade.ok_or_else(|| bad_gateway("the guest switched protocols unasked"))?;
        tokio::spawn(tunnel(client, hyper::upgrade::on(&mut response)));
    }
    Ok(response.map(Body::new))
}

/// Removes the headers that are about one connection, except a protocol upgrade. Says if there is
/// one.
fn strip_hop_headers(headers: &mut HeaderMap) -> bool {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed =
        listed.flat_map(|list| list.split(',')).filter_map(|name| name.trim().parse().ok());
    let listed: Vec<HeaderName> = listed.collect();
    let protocol = headers.remove(header::UPGRADE).filter(|_| listed.contains(&header::UPGRADE));
    for name in listed {
        headers.remove(name);
    }
    for name in
        ["connection", "keep-alive", "expect", "te", "proxy-authorization", "proxy-connection"]
    {
        headers.remove(name);
    }
    let Some(protocol) = protocol else { return false };
    headers.insert(header::UPGRADE, protocol);
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    true
}

async fn tunnel(client: OnUpgrade, guest: OnUpgrade) {
    if let Ok((client, guest)) = tokio::try_join!(client, guest) {
        // Either side may end it abruptly, which closes the other.
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest))
            .await;
    }
}
