//! The routes for volumes and their content.

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use coppice_protocol::volumes::{NewVolume, Volume};
use schemars::JsonSchema;
use serde::Serialize;

use crate::auth::{Caller, bearer};
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id, boxed};
use crate::{Api, same_secret};

/// For the document. envd reads these.
#[derive(JsonSchema)]
#[allow(dead_code, reason = "only its schema is used")]
pub(crate) struct ContentQuery {
    path: String,
    depth: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    /// Make missing parents.
    force: Option<bool>,
}

/// Here the SDKs expect the code as text.
#[derive(Serialize, JsonSchema)]
pub(crate) struct ContentError {
    code: String,
    message: String,
}

fn view(volume: coppice_library::Volume) -> Volume {
    Volume {
        volume_id: volume.id,
        name: volume.name,
        token: Some(volume.token),
        metadata: volume.metadata,
    }
}

pub(crate) async fn create(
    Caller { node, owner, .. }: Caller,
    Body(new): Body<NewVolume>,
) -> Result<(StatusCode, Json<Volume>)> {
    coppice_model::labels::check(&new.metadata)?;
    let volume = node.library.volumes.create(&owner, new).await?;
    Ok((StatusCode::CREATED, Json(view(volume))))
}

pub(crate) async fn list(Caller { node, owner, .. }: Caller) -> Result<Json<Vec<Volume>>> {
    let volumes = node.library.volumes.list(&owner).await?.into_iter();
    Ok(Json(volumes.map(|volume| Volume { token: None, ..view(volume) }).collect()))
}

pub(crate) async fn info(Caller { node, owner, .. }: Caller, Id(id): Id) -> Result<Json<Volume>> {
    Ok(Json(view(node.library.volumes.get(Some(&owner), &id).await?)))
}

pub(crate) async fn remove(Caller { node, owner, .. }: Caller, Id(id): Id) -> Result<StatusCode> {
    node.library.volumes.remove(&owner, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn content(State(api): State<Api>, id: Result<Id>, request: Request) -> Response {
    forward(&api, id, request).await.unwrap_or_else(|error| {
        let body = ContentError { code: error.status.as_str().to_owned(), message: error.message };
        (error.status, error.elsewhere.map(Extension), Json(body)).into_response()
    })
}

async fn forward(api: &Api, id: Result<Id>, request: Request) -> Result<Response> {
    let volume = api.node.library.volumes.get(None, &id?.0).await?;
    let has_token = bearer(request.headers()).is_some_and(|it| same_secret(it, &volume.token));
    if !has_token || !api.node.keys.exists(&volume.owner) {
        let refusal = "the volume's token is missing or wrong";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, refusal));
    }
    let (head, body) = request.into_parts();
    let kind = head.uri.path().rsplit('/').next().unwrap_or_default();
    let is_download = kind == "file" && head.method == axum::http::Method::GET;
    // A guest sees the request and makes the answer, so no header passes either way.
    let mut request = Request::new(body);
    *request.method_mut() = head.method;
    let route = format!("{kind}?{}", head.uri.query().unwrap_or_default());
    let answer = api.node.sandboxes.volume_content(volume, route, boxed(request)).await?;
    let status = answer.status();
    let kind = if is_download && status.is_success() {
        "application/octet-stream"
    } else {
        "application/json"
    };
    Ok((status, [(header::CONTENT_TYPE, kind)], axum::body::Body::new(answer.into_body()))
        .into_response())
}
