//! The routes for the node itself, and for its keys.

use axum::Json;
use axum::http::StatusCode;
use coppice_protocol::api::{Drained, NodeInfo};
use coppice_protocol::keys::{Key, NewKey};
use coppice_protocol::memory::NodeMemory;
use coppice_protocol::storage::{Collect, Collected, NodeStorage};

use crate::auth::{Caller, Operator};
use crate::error::Result;
use crate::extract::{Body, Id};

pub(crate) async fn info(Caller { node, options, .. }: Caller) -> Json<NodeInfo> {
    Json(NodeInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        engine: node.config.engine.to_string(),
        block: node.config.block.to_string(),
        domain: options.domain.clone(),
    })
}

pub(crate) async fn memory(Operator(api): Operator) -> Json<NodeMemory> {
    Json(api.node.memory())
}

pub(crate) async fn storage(Operator(api): Operator) -> Result<Json<NodeStorage>> {
    Ok(Json(api.node.storage().await?))
}

pub(crate) async fn collect(
    Operator(api): Operator,
    Body(collect): Body<Collect>,
) -> Result<Json<Collected>> {
    Ok(Json(api.node.collect(collect.unused_seconds).await?))
}

pub(crate) async fn drain(Operator(api): Operator) -> Result<Json<Drained>> {
    // In a task, so that the node stops even if the client has gone.
    let task = tokio::spawn(async move {
        let drained = api.node.drain().await?;
        if drained.failed.is_empty() {
            api.stop.cancel();
        }
        Ok(Json(drained))
    });
    task.await.map_err(coppice_orchestrator::Error::from)?
}

pub(crate) async fn create_key(
    Operator(api): Operator,
    Body(new): Body<NewKey>,
) -> Result<(StatusCode, Json<Key>)> {
    Ok((StatusCode::CREATED, Json(api.node.create_key(new).await?)))
}

pub(crate) async fn keys(Operator(api): Operator) -> Json<Vec<Key>> {
    Json(api.node.keys())
}

pub(crate) async fn revoke_key(Operator(api): Operator, Id(name): Id) -> Result<StatusCode> {
    api.node.revoke_key(name).await?;
    Ok(StatusCode::NO_CONTENT)
}
