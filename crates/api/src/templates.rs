//! The routes that act on one template or snapshot.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use coppice_protocol::templates::Template;
use serde_json::{Value, json};

use crate::error::Result;
use crate::extract::Id;
use crate::{Api, OWNER, views};

pub(crate) async fn info(State(api): State<Api>, Id(name): Id) -> Result<Json<Template>> {
    Ok(Json(views::template(&api.node.template(OWNER, &name).await?.0)))
}

pub(crate) async fn alias(State(api): State<Api>, Id(name): Id) -> Result<Json<Value>> {
    let (template, _) = api.node.template(OWNER, &name).await?;
    Ok(Json(json!({"templateID": template.key.id, "public": false})))
}

pub(crate) async fn remove(State(api): State<Api>, Id(name): Id) -> Result<StatusCode> {
    api.node.remove_template(OWNER, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
