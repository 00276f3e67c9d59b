//! Makes a request that is sent again do its work once.
//!
//! The SDKs repeat a request that gets a 429, 502, 503 or 504, even a `POST`, and send an
//! `Idempotency-Key` only if their caller gives one.

use axum::body::{Body, to_bytes};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use coppice_model::ids::digest;
use coppice_model::{Error, Idempotency};
use coppice_protocol::api::IDEMPOTENCY_HEADER;
use serde_json::{Value, json};

use crate::Api;
use crate::auth::Caller;
use crate::builds::MAX_START;
use crate::error::{ApiError, Result};
use crate::extract::read_body;

/// What it means to send a request again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Repeat {
    Harmless,
    /// Its key is stored in the sandbox's own record, so no crash can part the two.
    KeyInSandbox,
    /// Its key is stored with its answer, by [`once`].
    KeyWithAnswer,
    /// It would make something twice, and takes no key.
    Harmful,
}

impl Repeat {
    pub(crate) fn of(method: &Method, path: &str) -> Self {
        let path = path.strip_prefix("/v2").or(path.strip_prefix("/v3")).unwrap_or(path);
        match path.split('/').skip(1).take(5).collect::<Vec<_>>()[..] {
            _ if method != Method::POST => Self::Harmless,
            ["sandboxes" | "sandboxes-cold"] => Self::KeyInSandbox,
            ["sandboxes", _, "fork" | "snapshots"]
            | ["templates"]
            | ["templates", "tags"]
            | ["templates", _, "builds", _] => Self::KeyWithAnswer,
            ["volumes" | "keys" | "networks" | "secrets"] | ["recordings", _, "import"] => {
                Self::Harmful
            }
            _ => Self::Harmless,
        }
    }

    pub(crate) fn takes_key(self) -> bool {
        matches!(self, Self::KeyInSandbox | Self::KeyWithAnswer)
    }
}

pub(crate) fn is_safe_to_repeat(request: &Request) -> bool {
    let repeat = Repeat::of(request.method(), request.uri().path());
    repeat == Repeat::Harmless
        || repeat.takes_key() && request.headers().contains_key(IDEMPOTENCY_HEADER)
}

pub(crate) fn key(headers: &HeaderMap) -> Result<Option<&str>> {
    let Some(key) = headers.get(IDEMPOTENCY_HEADER) else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..256).contains(&key.len()));
    key.map(Some).ok_or_else(|| ApiError::invalid("Idempotency-Key has 1 to 255 ASCII characters"))
}

/// Gives a repeated request the answer of the first.
pub(crate) async fn once(
    State(api): State<Api>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response> {
    let is_covered = Repeat::of(request.method(), route.as_str()) == Repeat::KeyWithAnswer;
    let Some(key) = (if is_covered { key(request.headers())? } else { None }) else {
        return Ok(next.run(request).await);
    };
    // Each route has its own keys, since the SDKs send a caller's headers with both the requests
    // that make up a build.
    let key = format!("{} {key}", route.as_str());
    let (head, body) = request.into_parts();
    let Caller { node, owner, .. } = Caller::of(&head.headers, &api).await?;
    let body = read_body(body, MAX_START).await?;
    let asked = Idempotency { key, request: fingerprint(head.uri.path(), &body) };
    let work = async move {
        let response = next.run(Request::from_parts(head, body.into())).await;
        if !response.status().is_success() {
            return Err(response);
        }
        let status = response.status().as_u16();
        // These handlers' answers are whole in memory, so reading one cannot fail.
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
        Ok(json!([status, String::from_utf8_lossy(&body)]).to_string())
    };
    match node.history.once(owner, asked, work).await? {
        Ok(answer) => Ok(replay(&answer).ok_or(Error::OutcomeUnknown)?),
        Err(refusal) => Ok(refusal),
    }
}

/// The same for two bodies that differ only in their spaces, or in the order of their fields.
fn fingerprint(path: &str, body: &[u8]) -> String {
    let mut body = serde_json::from_slice(body).unwrap_or_else(|_| Value::from(digest(body)));
    body.sort_all_objects();
    digest(json!([path, body]).to_string())
}

fn replay(answer: &str) -> Option<Response> {
    let (status, body): (u16, String) = serde_json::from_str(answer).ok()?;
    let kind = (!body.is_empty()).then_some([(header::CONTENT_TYPE, "application/json")]);
    Some((StatusCode::from_u16(status).ok()?, kind, Body::from(body)).into_response())
}
