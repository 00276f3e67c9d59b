//! Tells which port of which sandbox a request is for, if any.

use axum::extract::{Query, Request};
use axum::http::{HeaderMap, Method, StatusCode, header};
use coppice_orchestrator::Node;
use coppice_protocol::api::{SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER};
use coppice_protocol::envd;
use coppice_protocol::envd::files::{self, Operation};

use crate::error::{ApiError, Result};
use crate::same_secret;

/// Shorter than any sandbox's ID, and longer than the `node` in a host name like `1-node`.
const MIN_ID_IN_HOST: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum By {
    /// `<port>-<id>.<domain>`: the sandbox's own origin. The others are the API's.
    Host,
    Headers,
    Signature,
}

pub(crate) type Target = (By, Result<(String, u16)>);

pub(crate) fn of(node: &Node, request: &Request) -> Option<Target> {
    let is_file = request.uri().path() == files::ROUTE;
    named(request.headers())
        .or_else(|| is_file.then(|| (By::Signature, by_signature(node, request))))
}

/// The host name comes first, so that a sandbox's page cannot load another's into its origin.
pub(crate) fn named(headers: &HeaderMap) -> Option<Target> {
    if let Some(target) = by_host(headers) {
        Some((By::Host, Ok(target)))
    } else if headers.contains_key(SANDBOX_ID_HEADER) || headers.contains_key(SANDBOX_PORT_HEADER) {
        Some((By::Headers, by_headers(headers)))
    } else {
        None
    }
}

pub(crate) fn is_id(id: &str) -> bool {
    (1..64).contains(&id.len()) && id.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
}

fn by_host(headers: &HeaderMap) -> Option<(String, u16)> {
    let (label, _domain) = headers.get(header::HOST)?.to_str().ok()?.split_once('.')?;
    let (port, id) = label.split_once('-')?;
    let (id, port) = (id.to_ascii_lowercase(), port.parse().ok()?);
    (is_id(&id) && id.len() >= MIN_ID_IN_HOST).then_some((id, port))
}

fn by_headers(headers: &HeaderMap) -> Result<(String, u16)> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let id = text(SANDBOX_ID_HEADER).filter(|id| is_id(id));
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
    let (records, signed) = (node.records(), signed_by(request));
    let signer = records.into_iter().find(|record| signed(&record.access_token));
    let refusal = "the URL has no signature, or not that of any sandbox";
    let signer =
        signer.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, refusal.to_owned()))?;
    Ok((signer.id.clone(), envd::PORT))
}

pub(crate) fn file_query(request: &Request) -> files::Query {
    Query::try_from_uri(request.uri()).unwrap_or_default().0
}

pub(crate) fn signed_by(request: &Request) -> impl Fn(&str) -> bool + use<> {
    let query = file_query(request);
    // A browser's preflight asks on behalf of another method.
    let preflight = request.headers().get(header::ACCESS_CONTROL_REQUEST_METHOD);
    let writes =
        request.method() == Method::POST || preflight.is_some_and(|method| method == "POST");
    let operation = if writes { Operation::Write } else { Operation::Read };
    move |token| {
        let expected = || query.sign(operation, token);
        query.signature.as_ref().is_some_and(|given| same_secret(given.as_bytes(), &expected()))
    }
}
