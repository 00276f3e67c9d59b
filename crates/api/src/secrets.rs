//! The routes for secrets.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use coppice_protocol::egress::{NewSecret, Secret, SecretUpdate};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::auth::Caller;
use crate::error::Result;
use crate::extract::{Body, Id, Query};
use crate::paging::{self, PageQuery};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct SecretQuery {
    include_placeholder: Option<bool>,
}

pub(crate) async fn create(
    Caller { node, owner, .. }: Caller,
    Body(new): Body<NewSecret>,
) -> Result<(StatusCode, Json<Secret>)> {
    Ok((StatusCode::CREATED, Json(node.library.gateways.secrets.create(&owner, new).await?)))
}

pub(crate) async fn update(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(new): Body<SecretUpdate>,
) -> Result<Json<Secret>> {
    Ok(Json(node.library.gateways.secrets.update(&owner, &id, new).await?))
}

pub(crate) async fn list(
    Caller { node, owner, .. }: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Response> {
    let ((limit, after), mut all) =
        (query.bounds()?, node.library.gateways.secrets.list(&owner).await?);
    all.retain(|secret| secret.name > after);
    Ok(paging::page(all, limit, |secret| secret.name.clone(), Secret::clone))
}

pub(crate) async fn info(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Query(query): Query<SecretQuery>,
) -> Result<Json<Secret>> {
    let mut secret = node.library.gateways.secrets.info(&owner, &id).await?;
    secret.placeholder.take_if(|_| query.include_placeholder == Some(false));
    Ok(Json(secret))
}

pub(crate) async fn remove(Caller { node, owner, .. }: Caller, Id(id): Id) -> Result<StatusCode> {
    node.library.gateways.secrets.remove(&owner, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
