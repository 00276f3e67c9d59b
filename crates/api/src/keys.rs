//! The routes for API keys.

use axum::Json;
use axum::http::StatusCode;
use coppice_protocol::keys::{Key, MetricsKey, NewKey};

use crate::auth::{Operator, metrics_key};
use crate::error::Result;
use crate::extract::{Body, Id};

pub(crate) async fn create(
    Operator(api): Operator,
    Body(new): Body<NewKey>,
) -> Result<(StatusCode, Json<Key>)> {
    Ok((StatusCode::CREATED, Json(api.node.keys.create(new).await?)))
}

pub(crate) async fn list(Operator(api): Operator) -> Result<Json<Vec<Key>>> {
    Ok(Json(api.node.keys.list().await?))
}

pub(crate) async fn revoke(Operator(api): Operator, Id(name): Id) -> Result<StatusCode> {
    api.node.keys.revoke(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn for_metrics(Operator(api): Operator) -> Json<MetricsKey> {
    Json(MetricsKey { key: metrics_key(&api.key) })
}
