//! The routes for recordings of the network.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use coppice_model::traffic::{RECORD, REPLAY};
use coppice_model::{Error, Page, Selection};
use coppice_protocol::egress::Recording;

use crate::auth::Caller;
use crate::error::Result;
use crate::extract::{Id, Query, blocking_reader};
use crate::paging::{self, PageQuery};

pub(crate) async fn list(
    Caller { node, owner, .. }: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Response> {
    let (limit, after) = query.bounds()?;
    let found =
        node.library.gateways.recordings.list(&owner, &after, usize::from(limit) + 1).await?;
    Ok(paging::page(found, limit, |recording| recording.name.clone(), Recording::clone))
}

pub(crate) async fn info(
    Caller { node, owner, .. }: Caller,
    Id(name): Id,
) -> Result<Json<Recording>> {
    Ok(Json(node.library.gateways.recordings.info(&owner, &name).await?))
}

/// `limit` counts requests, each of which may have several answers.
pub(crate) async fn requests(
    Caller { node, owner, .. }: Caller,
    Id(name): Id,
    Query(query): Query<PageQuery>,
) -> Result<Response> {
    let (limit, after) = query.bounds()?;
    let found = node
        .library
        .gateways
        .recordings
        .requests(&owner, &name, &after, u32::from(limit) + 1)
        .await?;
    Ok(paging::flat_page(found, limit, |(key, _)| key.clone(), |(_, answers)| answers.clone()))
}

pub(crate) async fn remove(Caller { node, owner, .. }: Caller, Id(name): Id) -> Result<StatusCode> {
    for label in [RECORD, REPLAY] {
        let users =
            Selection { metadata: vec![(label.into(), name.clone())], ..Selection::all_of(&owner) };
        if let Some(user) = node.sandboxes.select(&users, Page::NEWEST).await?.pop() {
            return Err(Error::Conflict(format!(
                "sandbox {} uses the recording `{name}`: remove that first",
                user.id
            ))
            .into());
        }
    }
    node.library.gateways.recordings.remove(&owner, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn export(Caller { node, owner, .. }: Caller, Id(name): Id) -> Result<Response> {
    let archive = node.library.gateways.clone().export(owner, name).await?;
    Ok(([(CONTENT_TYPE, "application/x-tar")], Body::from_stream(archive)).into_response())
}

pub(crate) async fn import(
    Caller { node, owner, .. }: Caller,
    Id(name): Id,
    body: Body,
) -> Result<(StatusCode, Json<Recording>)> {
    Ok((
        StatusCode::CREATED,
        Json(node.library.gateways.import(owner, name, blocking_reader(body)).await?),
    ))
}
