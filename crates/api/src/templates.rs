//! The routes that act on one template or snapshot.

use axum::Json;
use axum::http::StatusCode;
use coppice_protocol::builds::{AssignTags, RemoveTags, Tag, Tagged};
use coppice_protocol::templates::Template;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::auth::Caller;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id};
use crate::views;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Update {
    public: Option<bool>,
}

pub(crate) async fn info(
    Caller { node, owner, .. }: Caller,
    Id(name): Id,
) -> Result<Json<Template>> {
    let template = node.library.templates.look_up(&owner, &name).await?;
    Ok(Json(views::alone(&node, &template, views::template).await?))
}

pub(crate) async fn alias(Caller { node, owner, .. }: Caller, Id(name): Id) -> Result<Json<Value>> {
    let template = node.library.templates.look_up(&owner, &name).await?;
    Ok(Json(json!({"templateID": template.key.id, "public": false})))
}

/// E2B's `template publish` and `template unpublish`.
pub(crate) async fn update(
    caller: Caller,
    name: Id,
    Body(update): Body<Update>,
) -> Result<Json<Value>> {
    let Json(template) = info(caller, name).await?;
    if update.public == Some(true) {
        return Err(ApiError::invalid(
            "`public: true` is not supported: a template belongs to one key. To share its disk, \
             put it in a registry with `coppice image push`",
        ));
    }
    Ok(Json(json!({"names": template.names})))
}

pub(crate) async fn remove(Caller { node, owner, .. }: Caller, Id(name): Id) -> Result<StatusCode> {
    node.library.templates.remove(&owner, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn tags(
    Caller { node, owner, .. }: Caller,
    Id(name): Id,
) -> Result<Json<Vec<Tag>>> {
    let rows = node.library.templates.tags(&owner, &name).await?.into_iter();
    Ok(Json(
        rows.map(|row| Tag {
            tag: row.key.tag,
            build_id: row.record.id,
            created_at: row.record.built_at,
        })
        .collect(),
    ))
}

pub(crate) async fn assign_tags(
    Caller { node, owner, .. }: Caller,
    Body(request): Body<AssignTags>,
) -> Result<(StatusCode, Json<Tagged>)> {
    let (build_id, tags) =
        node.library.templates.assign_tags(&owner, &request.target, &request.tags).await?;
    Ok((StatusCode::CREATED, Json(Tagged { build_id, tags })))
}

pub(crate) async fn remove_tags(
    Caller { node, owner, .. }: Caller,
    Body(request): Body<RemoveTags>,
) -> Result<StatusCode> {
    node.library.templates.remove_tags(&owner, &request.name, &request.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn snapshot(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
) -> Result<Json<coppice_protocol::api::SnapshotInfo>> {
    let found = node.library.templates.look_up(&owner, &id).await?;
    if found.source.is_none() {
        return Err(coppice_model::Error::NotFound(format!(
            "`{id}` is a template, and no snapshot"
        ))
        .into());
    }
    Ok(Json(views::alone(&node, &found, views::snapshot).await?))
}
