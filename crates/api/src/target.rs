//! Tells which port of which sandbox a request is for, if any.

use axum::extract::{Query, Request};
use axum::http::{HeaderMap, Method, StatusCode, header};
use coppice_orchestrator::Node;
use coppice_protocol::api::{
    AGENTENV_ID_HEADER, AGENTENV_PORT_HEADER, SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER,
};
use coppice_protocol::envd;
use coppice_protocol::envd::files::{self, Operation};

use crate::error::{ApiError, Result};
use crate::same_secret;

/// Shorter than any sandbox's ID, and longer than the `node` in a host name like `1-node`.
const MIN_ID_IN_HOST: usize = 16;

const ID_HEADERS: [&str; 2] = [SANDBOX_ID_HEADER, AGENTENV_ID_HEADER];
const PORT_HEADERS: [&str; 2] = [SANDBOX_PORT_HEADER, AGENTENV_PORT_HEADER];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum By {
    /// `<port>-<id>.<domain>`: the sandbox's own origin. The others are the API's.
    Host,
    Headers,
    Signature,
}

pub(crate) type Target = (By, Result<(String, u16)>);

pub(crate) fn of<'a>(
    node: &'a Node,
    request: &Request,
) -> impl Future<Output = Option<Target>> + use<'a> {
    let (named, inner) = (named(request.headers()), below_prefix(request.uri().path()));
    let is_signed = named.is_none() && inner.unwrap_or(request.uri().path()) == files::ROUTE;
    // It is no route of the control plane, so the answer says what is missing.
    let named = named.or_else(|| inner.map(|_| (By::Headers, by_headers(request.headers()))));
    let signature = is_signed.then(|| file_query(request).signature.map(|_| signed_by(request)));
    async move {
        match signature {
            Some(has_signed) => {
                Some((By::Signature, Box::pin(by_signature(node, has_signed)).await))
            }
            None => named,
        }
    }
}

/// What follows `/proxy` in a path that starts so, as AgentENV's clients' do.
pub(crate) fn below_prefix(path: &str) -> Option<&str> {
    path.strip_prefix("/proxy").filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']))
}

/// The host name comes first, so that a sandbox's page cannot load another's into its origin.
pub(crate) fn named(headers: &HeaderMap) -> Option<Target> {
    if let Some(target) = by_host(headers) {
        Some((By::Host, Ok(target)))
    } else if ID_HEADERS.iter().chain(&PORT_HEADERS).any(|name| headers.contains_key(*name)) {
        Some((By::Headers, by_headers(headers)))
    } else {
        None
    }
}

pub(crate) fn is_id(id: &str) -> bool {
    (1..64).contains(&id.len()) && id.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
}

/// Whether what follows `/sandboxes/` in a path is an ID, and not the name of a route.
pub(crate) fn is_id_segment(segment: &str) -> bool {
    is_id(segment) && !["metrics", "pause", "resume"].contains(&segment)
}

fn by_host(headers: &HeaderMap) -> Option<(String, u16)> {
    let (label, _domain) = headers.get(header::HOST)?.to_str().ok()?.split_once('.')?;
    let (port, id) = label.split_once('-')?;
    let (id, port) = (id.to_ascii_lowercase(), port.parse().ok()?);
    (is_id(&id) && id.len() >= MIN_ID_IN_HOST).then_some((id, port))
}

fn by_headers(headers: &HeaderMap) -> Result<(String, u16)> {
    let text = |names: [&str; 2]| names.iter().find_map(|name| headers.get(*name))?.to_str().ok();
    let id = text(ID_HEADERS).filter(|id| is_id(id));
    let id =
        id.ok_or_else(|| ApiError::invalid("the header E2b-Sandbox-Id must be a sandbox ID"))?;
    let port = text(PORT_HEADERS).and_then(|port| port.parse().ok()).filter(|&port| port != 0);
    let port =
        port.ok_or_else(|| ApiError::invalid("the header E2b-Sandbox-Port must be a port"))?;
    Ok((id.to_owned(), port))
}

/// A signed URL names no sandbox, but only one sandbox's token can have made its signature.
async fn by_signature(
    node: &Node,
    has_signed: Option<impl Fn(&str) -> bool + Send + 'static>,
) -> Result<(String, u16)> {
    let refusal = "the URL has no signature, or not that of any running sandbox";
    let refusal = || ApiError::new(StatusCode::UNAUTHORIZED, refusal);
    let signer = node.sandboxes.find_signer(has_signed.ok_or_else(refusal)?).await?;
    Ok((signer.ok_or_else(refusal)?, envd::PORT))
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
