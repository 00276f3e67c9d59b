//! Cuts listings into pages.

use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use coppice_protocol::api::NEXT_TOKEN_HEADER;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{ApiError, Result, ensure};

const MAX_PAGE: u16 = 100;

/// Of a listing by name, which has no filter.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct PageQuery {
    limit: Option<u16>,
    next_token: Option<String>,
}

impl PageQuery {
    pub(crate) fn bounds(&self) -> Result<(u16, String)> {
        bounds(self.limit, self.next_token.as_deref())
            .map(|(size, after)| (size, after.unwrap_or_default()))
    }
}

/// The size of a page, and the position after which it begins.
pub(crate) fn bounds<P: DeserializeOwned>(
    limit: Option<u16>,
    token: Option<&str>,
) -> Result<(u16, Option<P>)> {
    let size = limit.unwrap_or(MAX_PAGE);
    ensure((1..=MAX_PAGE).contains(&size), format!("limit must be from 1 to {MAX_PAGE}"))?;
    let Some(token) = token.filter(|token| !token.is_empty()) else { return Ok((size, None)) };
    let position =
        URL_SAFE_NO_PAD.decode(token).ok().and_then(|it| serde_json::from_slice(&it).ok());
    let foreign = || ApiError::invalid("nextToken does not come from this listing");
    Ok((size, Some(position.ok_or_else(foreign)?)))
}

/// A page from up to `limit + 1` items. The extra one shows that another page follows.
pub(crate) fn page<T, P: Serialize, V: Serialize>(
    items: Vec<T>,
    limit: impl Into<u32>,
    position: impl Fn(&T) -> P,
    view: impl Fn(&T) -> V,
) -> Response {
    flat_page(items, limit, position, |item| vec![view(item)])
}

/// The same, where an item may have several entries.
pub(crate) fn flat_page<T, P: Serialize, V: Serialize>(
    mut items: Vec<T>,
    limit: impl Into<u32>,
    position: impl Fn(&T) -> P,
    view: impl Fn(&T) -> Vec<V>,
) -> Response {
    let limit = limit.into() as usize;
    let more = items.len() > limit;
    items.truncate(limit);
    let token = |last| URL_SAFE_NO_PAD.encode(serde_json::json!(position(last)).to_string());
    let next = items.last().filter(|_| more).map(|last| (NEXT_TOKEN_HEADER, token(last)));
    (AppendHeaders(next), Json(items.iter().flat_map(view).collect::<Vec<_>>())).into_response()
}
