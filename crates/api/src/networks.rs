//! The routes for private networks.

use axum::Json;
use axum::http::StatusCode;
use coppice_protocol::networks::{NewNetwork, PrivateNetwork, SetNetworks};

use crate::auth::Caller;
use crate::error::Result;
use crate::extract::{Body, Id};

pub(crate) async fn create(
    Caller { node, owner, .. }: Caller,
    Body(new): Body<NewNetwork>,
) -> Result<(StatusCode, Json<PrivateNetwork>)> {
    new.metadata.iter().try_for_each(coppice_model::labels::check)?;
    Ok((StatusCode::CREATED, Json(node.sandboxes.create_network(&owner, new).await?)))
}

pub(crate) async fn list(Caller { node, owner, .. }: Caller) -> Result<Json<Vec<PrivateNetwork>>> {
    Ok(Json(node.sandboxes.networks(&owner).await?))
}

pub(crate) async fn info(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
) -> Result<Json<PrivateNetwork>> {
    Ok(Json(node.sandboxes.network(&owner, &id).await?))
}

pub(crate) async fn remove(Caller { node, owner, .. }: Caller, Id(id): Id) -> Result<StatusCode> {
    node.sandboxes.remove_network(&owner, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn set(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(SetNetworks { networks }): Body<SetNetworks>,
) -> Result<StatusCode> {
    node.sandboxes.set_networks(&owner, &id, networks).await?;
    Ok(StatusCode::NO_CONTENT)
}
