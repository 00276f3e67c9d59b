//! The routes for the node itself, its cluster and its API keys.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use coppice_cluster::Report;
use coppice_model::{Elsewhere, Error};
use coppice_protocol::api::{Drained, NodeInfo};
use coppice_protocol::cluster::{Drain, Member, NodeState};
use coppice_protocol::keys::{Key, MetricsKey, NewKey};
use coppice_protocol::memory::NodeMemory;
use coppice_protocol::storage::{Collect, Collected, NodeStorage};
use serde_json::{Value, json};

use crate::auth::{Caller, Operator, metrics_key};
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id};
use crate::{Api, Cluster};

/// The name of a node that is in no cluster.
const ALONE: &str = "local";

pub(crate) async fn info(Caller { node, options, .. }: Caller) -> Json<NodeInfo> {
    Json(NodeInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        engine: node.config.engine.to_string(),
        block: node.config.block.to_string(),
        domain: options.domain.clone(),
        architecture: coppice_protocol::templates::architecture().into(),
        cpu_count: node.store.tasks.cores,
        memory_mb: coppice_model::host_mib(),
    })
}

pub(crate) async fn memory(Operator(api): Operator) -> Json<NodeMemory> {
    Json(api.node.sandboxes.memory())
}

pub(crate) async fn storage(Operator(api): Operator) -> Result<Json<NodeStorage>> {
    Ok(Json(api.node.store.space(api.node.data_dir.path()).await?))
}

pub(crate) async fn collect(
    Operator(api): Operator,
    Body(collect): Body<Collect>,
) -> Result<Json<Collected>> {
    Ok(Json(api.node.library.collect(collect.unused_seconds).await?))
}

pub(crate) async fn ready(State(api): State<Api>) -> Result<Json<Value>> {
    if let Err(why) = api.node.capacity.ensure_disk_room() {
        return readiness(false, &why.to_string());
    }
    readiness(api.node.store.ownership.takes_work(), "this node takes no new sandboxes")
}

pub(crate) fn readiness(is_ready: bool, otherwise: &str) -> Result<Json<Value>> {
    let unready = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, otherwise);
    is_ready.then(|| Json(json!({"status": "ok"}))).ok_or_else(unready)
}

fn cluster(api: &Api) -> Result<&Cluster> {
    api.cluster
        .as_ref()
        .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "this node is in no cluster"))
}

/// All, or the one with this name. A node by itself is its own only member.
async fn find_members(api: &Api, id: Option<&str>) -> Result<Vec<Member>> {
    if let Some(cluster) = &api.cluster {
        return Ok(cluster.front.members(id).await?);
    }
    let own = Report::of(&api.node.sandboxes).into_member(ALONE.into(), NodeState::Ready);
    Ok(id.is_none_or(|id| id == ALONE).then_some(own).into_iter().collect())
}

pub(crate) async fn members(Operator(api): Operator) -> Result<Json<Vec<Member>>> {
    Ok(Json(find_members(&api, None).await?))
}

pub(crate) async fn member(Operator(api): Operator, Id(id): Id) -> Result<Json<Member>> {
    let found = find_members(&api, Some(&id)).await?.pop();
    Ok(Json(found.ok_or(coppice_cluster::RoutingError::NoSuchNode(id))?))
}

pub(crate) async fn vacate(
    Operator(api): Operator,
    Id(id): Id,
    Body(drain): Body<Drain>,
) -> Result<Json<Drained>> {
    let node = cluster(&api)?.node.clone();
    if node.member.name() != id {
        return Err(Error::Elsewhere(Elsewhere::Node(id)).into());
    }
    stop_after(api, async move { node.vacate(drain).await }).await
}

pub(crate) async fn drain(Operator(api): Operator) -> Result<Json<Drained>> {
    let node = api.node.clone();
    stop_after(api, async move { node.sandboxes.drain().await }).await
}

async fn stop_after(
    api: Api,
    drain: impl Future<Output = coppice_model::Result<Drained>> + Send + 'static,
) -> Result<Json<Drained>> {
    // In a task, so that the node stops even if the client has gone.
    let task = tokio::spawn(async move {
        let drained = drain.await?;
        if drained.failed.is_empty() {
            api.stop.cancel();
        }
        Ok(Json(drained))
    });
    task.await.map_err(Error::from)?
}

pub(crate) async fn create_key(
    Operator(api): Operator,
    Body(new): Body<NewKey>,
) -> Result<(StatusCode, Json<Key>)> {
    Ok((StatusCode::CREATED, Json(api.node.keys.create(new).await?)))
}

pub(crate) async fn list_keys(Operator(api): Operator) -> Result<Json<Vec<Key>>> {
    Ok(Json(api.node.keys.list().await?))
}

pub(crate) async fn revoke_key(Operator(api): Operator, Id(name): Id) -> Result<StatusCode> {
    api.node.keys.revoke(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn key_for_metrics(Operator(api): Operator) -> Json<MetricsKey> {
    Json(MetricsKey { key: metrics_key(&api.key) })
}
