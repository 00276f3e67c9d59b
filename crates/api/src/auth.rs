//! Who is asking. A handler can name an owner only by taking one of these.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use coppice_orchestrator::{Node, OPERATOR};
use coppice_protocol::api::API_KEY_HEADER;

use crate::error::{ApiError, Result};
use crate::{Api, Options, same_secret};

/// The holder of any key.
pub(crate) struct Caller {
    pub(crate) node: Arc<Node>,
    pub(crate) owner: String,
    pub(crate) options: Arc<Options>,
}

impl FromRequestParts<Api> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self> {
        Self::of(&parts.headers, api).await
    }
}

impl Caller {
    pub(crate) async fn of(headers: &HeaderMap, api: &Api) -> Result<Self> {
        let refuse = |why: &str| ApiError::new(StatusCode::UNAUTHORIZED, why);
        let key = headers.get(API_KEY_HEADER).map(|key| key.as_bytes());
        let key =
            key.ok_or_else(|| refuse("the API key is missing: send it in the X-API-Key header"))?;
        let owner = match same_secret(key, &api.key) {
            true => OPERATOR.to_owned(),
            false => api.node.owner_of(key).await.ok_or_else(|| refuse("the API key is wrong"))?,
        };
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
            false => {
                Err(ApiError::new(StatusCode::FORBIDDEN, "only the node's own key may do this"))
            }
        }
    }
}
