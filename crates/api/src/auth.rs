//! Who is asking. A handler can name an owner only by taking one of these.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use coppice_model::OPERATOR;
use coppice_model::ids::digest;
use coppice_orchestrator::Node;
use coppice_protocol::api::API_KEY_HEADER;
use coppice_protocol::watching::OWNER_HEADER;

use crate::error::{ApiError, Result};
use crate::{Api, Options, same_secret};

pub(crate) fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ")
}

/// Prometheus can send it only as a bearer's token.
pub(crate) fn key(headers: &HeaderMap) -> Result<&[u8]> {
    let missing = "the API key is missing: send it in the X-API-Key header";
    let key = headers.get(API_KEY_HEADER).map(|key| key.as_bytes()).or_else(|| bearer(headers));
    key.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, missing))
}

/// The key that can only read `/metrics`. It is a hash of the operator's, so every node and gateway
/// knows it, and the operator's cannot be told from it.
pub(crate) fn metrics_key(operator_key: &str) -> String {
    digest(format!("metrics:{operator_key}"))
}

pub(crate) fn wrong_key() -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "the API key is wrong")
}

fn not_the_operator() -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, "only the node's own key may do this")
}

/// The holder of any key.
pub(crate) struct Caller {
    pub(crate) node: Arc<Node>,
    pub(crate) owner: String,
    pub(crate) options: Arc<Options>,
}

impl FromRequestParts<Api> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        // The operator can still look at a revoked key's sandboxes, and kill them.
        let only_tidies = [Method::GET, Method::DELETE].contains(&parts.method)
            && parts.uri.path().starts_with("/sandboxes/");
        Self::identify(&parts.headers, api, only_tidies).await
    }
}

impl Caller {
    pub(crate) async fn of(headers: &HeaderMap, api: &Api) -> Result<Self> {
        Self::identify(headers, api, false).await
    }

    async fn identify(headers: &HeaderMap, api: &Api, may_be_revoked: bool) -> Result<Self> {
        let key = key(headers)?;
        let mut owner = match same_secret(key, &api.key) {
            true => OPERATOR.to_owned(),
            false => api.node.keys.owner_of(key).await.ok_or_else(|| {
                match same_secret(key, &metrics_key(&api.key)) {
                    true => ApiError::new(StatusCode::FORBIDDEN, "this key can only read /metrics"),
                    false => wrong_key(),
                }
            })?,
        };
        if let Some(other) = headers.get(OWNER_HEADER).filter(|&other| other != &owner) {
            if owner != OPERATOR {
                return Err(not_the_operator());
            }
            let other =
                other.to_str().ok().filter(|other| may_be_revoked || api.node.keys.exists(other));
            owner = other.ok_or_else(|| ApiError::invalid("X-Coppice-Owner names no key"))?.into();
        }
        Ok(Self { node: api.node.clone(), owner, options: api.options.clone() })
    }
}

/// The holder of the node's own key.
pub(crate) struct Operator(pub(crate) Api);

impl FromRequestParts<Api> for Operator {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        match Caller::from_request_parts(parts, api).await?.owner == OPERATOR {
            true => Ok(Self(api.clone())),
            false => Err(not_the_operator()),
        }
    }
}

/// The holder of the metrics key, or of the node's own.
pub(crate) struct Scraper(pub(crate) Api);

impl FromRequestParts<Api> for Scraper {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        if !same_secret(key(&parts.headers)?, &metrics_key(&api.key)) {
            Operator::from_request_parts(parts, api).await?;
        }
        Ok(Self(api.clone()))
    }
}
