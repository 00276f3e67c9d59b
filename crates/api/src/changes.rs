//! The routes for a sandbox's changes and turns.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use coppice_model::labels;
use coppice_protocol::diff::{Detail, Scope};
use coppice_protocol::records::{ChangesQuery, Turn};

use crate::auth::Caller;
use crate::error::Result;
use crate::extract::{Id, Query};

pub(crate) async fn list(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Query(ChangesQuery { from, turn, paths, tar }): Query<ChangesQuery>,
) -> Result<impl IntoResponse> {
    let scope = paths.as_deref().map(labels::scope).transpose()?.unwrap_or_else(Scope::everything);
    let reference = turn.map_or(id.clone(), |turn| format!("{id}@{turn}"));
    let detail = if tar { Detail::File } else { Detail::Path };
    let found =
        node.sandboxes.changes(&owner, (&reference, from.as_deref()), scope, detail).await?;
    let (kind, body) = match tar {
        true => ("application/x-tar", found.into_tar()),
        false => ("application/json", found.into_list()),
    };
    Ok(([(CONTENT_TYPE, kind)], Body::new(body)))
}

pub(crate) async fn turns(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
) -> Result<Json<Vec<Turn>>> {
    Ok(Json(node.sandboxes.turns(&owner, &id).await?))
}

pub(crate) async fn remove_turns(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
) -> Result<StatusCode> {
    node.sandboxes.remove_turns(&owner, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
