//! The routes that build templates.

use axum::Json;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::Response;
use coppice_protocol::builds::{
    BuildInfo, BuildStatus, NewBuild, Reserved, StartBuild, UploadLink,
};
use hyper::body::Body as _;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::auth::Caller;
use crate::error::{ApiError, Result};
use crate::extract::{Body, Id, Query, boxed};
use crate::server::Secure;
use crate::{Api, paging};

/// Steps may hold whole scripts and files.
pub(crate) const MAX_START: usize = 16 << 20;
const MAX_LOG_PAGE: u16 = 1000;

type BuildId = Id<(String, String)>;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct StatusQuery {
    logs_offset: Option<usize>,
    limit: Option<u16>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ListQuery {
    statuses: Option<String>,
    tags: Option<String>,
    limit: Option<u16>,
    next_token: Option<String>,
}

pub(crate) async fn reserve(
    Caller { node, owner, .. }: Caller,
    Body(new): Body<NewBuild>,
) -> Result<(StatusCode, Json<Reserved>)> {
    Ok((StatusCode::ACCEPTED, Json(node.library.builds.reserve(&owner, new).await?)))
}

pub(crate) async fn upload_link(
    Caller { node, owner, .. }: Caller,
    Id((template, hash)): BuildId,
    head: Parts,
) -> Result<(StatusCode, Json<UploadLink>)> {
    node.library.builds.check_home(&owner, &template, None).await?;
    let (present, ticket) = node.library.builds.upload_ticket(&owner, &hash)?;
    let text = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    let host = text(header::HOST.as_str())
        .ok_or_else(|| ApiError::invalid("the header Host is missing"))?;
    let is_secure =
        head.extensions.get::<Secure>().is_some() || text("x-forwarded-proto") == Some("https");
    let mut url = format!("{}://{host}/uploads/{ticket}", if is_secure { "https" } else { "http" });
    url.extend(node.store.ownership.node_name().map(|name| format!("?node={name}")));
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

pub(crate) async fn upload(State(api): State<Api>, Id(ticket): Id, request: Request) -> Result<()> {
    let length = request.body().size_hint().exact();
    Ok(api.node.library.builds.upload(&ticket, length, boxed(request).into_body()).await?)
}

pub(crate) async fn start(
    Caller { node, owner, .. }: Caller,
    Id((template, build)): BuildId,
    Body(start): Body<StartBuild, MAX_START>,
) -> Result<StatusCode> {
    node.library.builds.check_home(&owner, &template, Some(&build)).await?;
    node.library.builds.start(&owner, &build, start)?;
    Ok(StatusCode::ACCEPTED)
}

pub(crate) async fn cancel(
    Caller { node, owner, .. }: Caller,
    Id((template, build)): BuildId,
) -> Result<StatusCode> {
    node.library.builds.check_home(&owner, &template, Some(&build)).await?;
    node.library.builds.job(&owner, &build)?.cancel.cancel();
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn status(
    Caller { node, owner, .. }: Caller,
    Id((template, build)): BuildId,
    Query(query): Query<StatusQuery>,
) -> Result<Json<BuildStatus>> {
    node.library.builds.check_home(&owner, &template, Some(&build)).await?;
    let (offset, limit) = (query.logs_offset.unwrap_or(0), query.limit.unwrap_or(MAX_LOG_PAGE));
    Ok(Json(node.library.builds.status(&owner, &template, &build, offset, limit.into()).await?))
}

pub(crate) async fn list(
    Caller { node, owner, .. }: Caller,
    Id(template): Id,
    Query(query): Query<ListQuery>,
) -> Result<Response> {
    let (limit, after) = paging::bounds(query.limit, query.next_token.as_deref())?;
    let position = |build: &BuildInfo| (build.created_at, build.build_id.clone());
    let lists = |list: &Option<String>, has: &dyn Fn(&str) -> bool| {
        list.as_ref().is_none_or(|list| list.split(',').any(has))
    };
    node.library.builds.check_home(&owner, &template, None).await?;
    let mut builds = node.library.builds.list(&owner, &template).await?;
    builds.retain(|build| {
        lists(&query.statuses, &|status| serde_json::json!(build.status) == status)
            && lists(&query.tags, &|tag| build.tags.iter().any(|own| own == tag))
            && after.as_ref().is_none_or(|after| position(build) < *after)
    });
    Ok(paging::page(builds, limit, position, Clone::clone))
}
