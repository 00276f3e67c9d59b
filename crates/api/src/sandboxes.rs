//! The routes that act on one sandbox.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::ErrorResponse;
use coppice_orchestrator::{Error, Resume};
use coppice_protocol::api::{
    Connect, Fork, Forked, NewSandbox, NewSnapshot, Pause, Rollback, Sandbox, SandboxInfo,
    SetRetention, SetTimeout, SnapshotInfo,
};

use crate::error::{ApiError, Result};
use crate::extract::{Body, Id};
use crate::{Api, OWNER, new_sandbox, views};

/// The lifetime of a connected or forked sandbox whose request names none.
const DEFAULT_TIMEOUT: u32 = 300;

type Answer<T> = Result<(StatusCode, Json<T>)>;
type Resumed = axum::response::Result<(StatusCode, Json<Sandbox>)>;

/// The two versions of this route differ in their default lifetime.
pub(crate) async fn create<const TIMEOUT: u32>(
    State(api): State<Api>,
    Body(request): Body<NewSandbox>,
) -> Answer<Sandbox> {
    let record = api.node.create(OWNER, new_sandbox::check(request, TIMEOUT)?).await?;
    Ok((StatusCode::CREATED, Json(views::sandbox(&record))))
}

pub(crate) async fn info(State(api): State<Api>, Id(id): Id) -> Result<Json<SandboxInfo>> {
    let record = api.node.info(OWNER, &id)?;
    let envd_access_token = Some(record.access_token.clone());
    Ok(Json(SandboxInfo { envd_access_token, ..views::listed(&record) }))
}

pub(crate) async fn kill(State(api): State<Api>, Id(id): Id) -> Result<StatusCode> {
    api.node.kill(OWNER, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn connect(
    State(api): State<Api>,
    Id(id): Id,
    Body(request): Body<Connect>,
) -> Resumed {
    let known = api.node.info(OWNER, &id).map_err(refusal)?;
    known.manifest.check_size(request.cpu_count, request.memory_mb).map_err(refusal)?;
    let resume = Resume {
        timeout: request.timeout.unwrap_or(DEFAULT_TIMEOUT),
        reboot: request.memory == Some(false),
        auto_pause: request.auto_pause,
    };
    let (record, resumed) = api.node.connect(OWNER, &id, resume).await.map_err(refusal)?;
    Ok((if resumed { StatusCode::CREATED } else { StatusCode::OK }, Json(views::sandbox(&record))))
}

/// The Python SDK knows one `error_code`, and then advises a resume without memory.
fn refusal(error: Error) -> ErrorResponse {
    if !matches!(error, Error::Unresponsive) {
        return ApiError::from(error).into();
    }
    let mut body = serde_json::json!(ApiError::from(error).into_body());
    body["error_code"] = "sandbox_snapshot_guest_agent_unresponsive".into();
    (StatusCode::CONFLICT, Json(body)).into()
}

/// Like `connect`, but only for a paused sandbox.
pub(crate) async fn resume(api: State<Api>, id: Id, request: Body<Connect>) -> Resumed {
    if !api.node.info(OWNER, &id.0).map_err(refusal)?.is_paused() {
        return Err(ApiError(StatusCode::CONFLICT, format!("sandbox {} is running", id.0)).into());
    }
    Ok((StatusCode::CREATED, connect(api, id, request).await?.1))
}

pub(crate) async fn set_timeout(
    State(api): State<Api>,
    Id(id): Id,
    Body(request): Body<SetTimeout>,
) -> Result<StatusCode> {
    api.node.set_timeout(OWNER, &id, request.timeout).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn pause(
    State(api): State<Api>,
    Id(id): Id,
    Body(request): Body<Pause>,
) -> Result<StatusCode> {
    let only_healthy = request.require_healthy_guest.unwrap_or(false);
    api.node.pause(OWNER, &id, request.memory.unwrap_or(true), only_healthy).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn set_retention(
    State(api): State<Api>,
    Id(id): Id,
    Body(request): Body<SetRetention>,
) -> Result<StatusCode> {
    let seconds = new_sandbox::check_retention(request.paused_retention_seconds)?;
    api.node.set_retention(OWNER, &id, seconds).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn fork(
    State(api): State<Api>,
    Id(id): Id,
    Body(request): Body<Fork>,
) -> Answer<Vec<Forked>> {
    let (count, timeout) = (request.count.unwrap_or(1), request.timeout.unwrap_or(DEFAULT_TIMEOUT));
    let children = api.node.fork(OWNER, &id, count, timeout).await?.into_iter();
    let children = children.map(|child| match child {
        Ok(record) => Forked::Sandbox(views::sandbox(&record)),
        Err(error) => Forked::Error(ApiError::from(error).into_body()),
    });
    Ok((StatusCode::CREATED, Json(children.collect())))
}

pub(crate) async fn snapshot(
    State(api): State<Api>,
    Id(id): Id,
    Body(request): Body<NewSnapshot>,
) -> Answer<SnapshotInfo> {
    let (name, memory) = (request.name.as_deref(), request.memory.unwrap_or(true));
    let template = api.node.snapshot(OWNER, &id, name, memory).await?;
    Ok((StatusCode::CREATED, Json(views::snapshot(&template))))
}

pub(crate) async fn rollback(
    State(api): State<Api>,
    Id(id): Id,
    Body(request): Body<Rollback>,
) -> Result<Json<Sandbox>> {
    let reboot = request.memory == Some(false);
    let record = api.node.rollback(OWNER, &id, &request.snapshot_id, reboot).await?;
    Ok(Json(views::sandbox(&record)))
}
