//! The routes that act on sandboxes.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use coppice_model::Wanted;
use coppice_orchestrator::{Command, Resume};
use coppice_protocol::api::{
    AGENTENV_ID_HEADER, Connect, Fork, Forked, JsonMap, Network, NewSandbox, NewSnapshot, Pause,
    Refresh, Rollback, Sandbox, SandboxInfo, SetRetention, SetTimeout, SnapshotInfo,
};
use hyper_util::rt::TokioIo;

use crate::auth::Caller;
use crate::error::{ApiError, Result, ensure};
use crate::extract::{Body, Id};
use crate::{new_sandbox, views};

/// The lifetime of a connected or forked sandbox whose request names none.
const DEFAULT_TIMEOUT: u32 = 300;

type Answer<T> = Result<(StatusCode, Json<T>)>;

/// The two versions of this route differ in their default lifetime.
pub(crate) async fn create<const TIMEOUT: u32>(
    Caller { node, owner, options }: Caller,
    headers: HeaderMap,
    Body(request): Body<NewSandbox>,
) -> Result<impl IntoResponse> {
    let create = new_sandbox::check(request, &headers, &options, TIMEOUT)?;
    let record = node.sandboxes.create(&owner, create).await?;
    Ok((
        StatusCode::CREATED,
        [(AGENTENV_ID_HEADER, record.id.clone())],
        Json(views::sandbox(&record, &options)),
    ))
}

pub(crate) async fn info(
    Caller { node, owner, options }: Caller,
    Id(id): Id,
) -> Result<Json<SandboxInfo>> {
    let record = node.sandboxes.info(&owner, &id)?;
    let paused = record.is_paused().then_some(&record.manifest);
    let safety = node.store.safety(paused.into_iter().collect()).await?;
    Ok(Json(views::with_token(&record, &options, Some(&safety))))
}

pub(crate) async fn kill(Caller { node, owner, .. }: Caller, Id(id): Id) -> Result<StatusCode> {
    node.sandboxes.kill(&owner, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn connect(
    Caller { node, owner, options }: Caller,
    Id(id): Id,
    Body(request): Body<Connect>,
) -> Answer<Sandbox> {
    let (record, resumed) = node.sandboxes.connect(&owner, &id, resumption(&request)).await?;
    let status = if resumed { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(views::sandbox(&record, &options))))
}

pub(crate) fn resumption(request: &Connect) -> Resume {
    Resume {
        size: Wanted { cpus: request.cpu_count, memory_mib: request.memory_mb, disk_mib: None },
        timeout: request.timeout.unwrap_or(DEFAULT_TIMEOUT),
        reboot: request.memory == Some(false),
        auto_pause: request.auto_pause,
        keeps_timeout: request.keep_timeout.unwrap_or(false),
        is_visit: false,
    }
}

/// Like `connect`, but only for a paused sandbox.
pub(crate) async fn resume(caller: Caller, id: Id, request: Body<Connect>) -> Answer<Sandbox> {
    if !caller.node.sandboxes.info(&caller.owner, &id.0)?.is_paused() {
        return Err(ApiError::new(StatusCode::CONFLICT, format!("sandbox {} is running", id.0)));
    }
    Ok((StatusCode::CREATED, connect(caller, id, request).await?.1))
}

pub(crate) async fn refresh(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(request): Body<Refresh>,
) -> Result<StatusCode> {
    node.sandboxes.command(&owner, &id, Command::Refresh(request.duration.unwrap_or(15))).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn set_network(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(network): Body<Network>,
) -> Result<StatusCode> {
    let egress = node.library.gateways.accept(&owner, new_sandbox::check_egress(network)?).await?;
    node.sandboxes.command(&owner, &id, Command::SetEgress(egress)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn params(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
) -> Result<Json<JsonMap>> {
    Ok(Json(node.sandboxes.info(&owner, &id)?.extension_params.clone().unwrap_or_default()))
}

pub(crate) async fn patch_params(
    caller: Caller,
    id: Id,
    Body(patch): Body<JsonMap>,
) -> Result<Json<JsonMap>> {
    caller.node.sandboxes.command(&caller.owner, &id.0, Command::PatchParams(patch)).await?;
    params(caller, id).await
}

pub(crate) async fn tunnel(
    Caller { node, owner, .. }: Caller,
    Id((id, port)): Id<(String, u16)>,
    request: Request,
) -> Result<impl IntoResponse> {
    let is_tcp = request.headers().get(header::UPGRADE).is_some_and(|protocol| protocol == "tcp");
    ensure(is_tcp, "this route needs HTTP/1.1 and `Upgrade: tcp`")?;
    let conflict = |why: &str| ApiError::new(StatusCode::CONFLICT, format!("sandbox {id}: {why}"));
    let status = node.sandboxes.services.table.owned(&owner, &id)?;
    let link = node.sandboxes.reach(&status).await?.ok_or_else(|| conflict("it is paused"))?;
    let mut guest =
        link.open(port).await.map_err(|_| conflict(&format!("nothing listens on port {port}")))?;
    tokio::spawn(async move {
        let _visit = link;
        let mut client = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
        tokio::io::copy_bidirectional(&mut client, &mut guest).await.ok()
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")],
    ))
}

pub(crate) async fn set_timeout(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(request): Body<SetTimeout>,
) -> Result<StatusCode> {
    node.sandboxes.command(&owner, &id, Command::SetTimeout(request.timeout)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn pause(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(request): Body<Pause>,
) -> Result<StatusCode> {
    let only_healthy = request.require_healthy_guest.unwrap_or(false);
    node.sandboxes.pause(&owner, &id, request.memory.unwrap_or(true), only_healthy).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn set_retention(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(request): Body<SetRetention>,
) -> Result<StatusCode> {
    let seconds = new_sandbox::check_retention(request.paused_retention_seconds)?;
    node.sandboxes.command(&owner, &id, Command::SetRetention(seconds)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn fork(
    Caller { node, owner, options }: Caller,
    Id(id): Id,
    Body(request): Body<Fork>,
) -> Answer<Vec<Forked>> {
    let (count, timeout) = (request.count.unwrap_or(1), request.timeout.unwrap_or(DEFAULT_TIMEOUT));
    let (turn, metadata) = (request.turn, request.metadata.unwrap_or_default());
    let fork = coppice_orchestrator::Fork { count, timeout, turn, metadata };
    let children = node.sandboxes.fork(&owner, &id, fork).await?.into_iter();
    let children = children.map(|child| match child {
        Ok(record) => Forked::Sandbox(views::sandbox(&record, &options)),
        Err(error) => Forked::Error(ApiError::from(error).into_body()),
    });
    Ok((StatusCode::CREATED, Json(children.collect())))
}

pub(crate) async fn snapshot(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(request): Body<NewSnapshot>,
) -> Answer<SnapshotInfo> {
    let (name, memory) = (request.name.as_deref(), request.memory.unwrap_or(true));
    let made = async {
        let template = node.sandboxes.snapshot(&owner, &id, name, memory).await?;
        views::alone(&node, &template, views::snapshot).await
    };
    // A cluster's catalog may have taken the snapshot's row before it went away.
    let info = made.await.map_err(|error| ApiError::from(error).without_retry())?;
    Ok((StatusCode::CREATED, Json(info)))
}

pub(crate) async fn rollback(
    Caller { node, owner, options }: Caller,
    Id(id): Id,
    Body(request): Body<Rollback>,
) -> Result<Json<Sandbox>> {
    let reboot = request.memory == Some(false);
    let to = request.snapshot_id.xor(request.turn.map(|turn| format!("{id}@{turn}")));
    let to = to.ok_or_else(|| ApiError::invalid("give either snapshotID or turn"))?;
    let record = node.sandboxes.rollback(&owner, &id, &to, reboot).await?;
    Ok(Json(views::sandbox(&record, &options)))
}
