//! The routes that only containers have. Their main processes are reached through envd.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use coppice_protocol::api::{Rename, SandboxInfo};
use coppice_protocol::images::{Commit, Image};
use futures_util::stream;

use crate::auth::Caller;
use crate::error::Result;
use crate::extract::{Body, Id};
use crate::views;

pub(crate) async fn find(
    Caller { node, owner, options }: Caller,
    Id(name): Id,
) -> Result<Json<SandboxInfo>> {
    Ok(Json(views::with_token(&*node.sandboxes.container(&owner, &name).await?, &options, None)))
}

/// Unlike a stream from the guest, this lets the sandbox hibernate.
pub(crate) async fn follow(
    Caller { node, owner, options }: Caller,
    Id(id): Id,
) -> Result<Response> {
    let mut records = node.sandboxes.follow(&owner, &id)?;
    records.mark_changed();
    Ok(views::lines(stream::unfold((records, options), async |(mut records, options)| {
        records.changed().await.ok()?;
        let view = views::with_token(&records.borrow_and_update(), &options, None);
        Some((view, (records, options)))
    })))
}

pub(crate) async fn rename(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(Rename { name }): Body<Rename>,
) -> Result<StatusCode> {
    node.sandboxes.rename(&owner, &id, name).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn commit(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(commit): Body<Commit>,
) -> Result<(StatusCode, Json<Image>)> {
    Ok((StatusCode::CREATED, Json(node.sandboxes.commit(&owner, &id, commit).await?)))
}
