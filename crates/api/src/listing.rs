//! The routes that list sandboxes, snapshots and templates, a page at a time.

use axum::Json;
use axum::response::Response;
use coppice_library::{Filter, Template};
use coppice_model::{Error, Page, Reference, Selection};
use coppice_protocol::api::SandboxInfo;
use coppice_store::Safety;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::auth::Caller;
use crate::error::{ApiError, Result, ensure};
use crate::extract::Query;
use crate::paging::{bounds, page};
use crate::views;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct SandboxQuery {
    state: Option<String>,
    order: Option<Order>,
    #[schemars(with = "Option<String>")]
    started_after: Option<Timestamp>,
    template: Option<String>,
    metadata: Option<String>,
    /// Coppice's own: only containers.
    containers: Option<bool>,
    limit: Option<u16>,
    next_token: Option<String>,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct TemplateQuery {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
    /// The E2B CLI sends its project. Here a key is one project, so the key says which is meant.
    #[serde(rename = "teamID")]
    _team_id: Option<String>,
    limit: Option<u16>,
    next_token: Option<String>,
}

pub(crate) async fn sandboxes(
    caller: Caller,
    Query(query): Query<SandboxQuery>,
) -> Result<Response> {
    let (limit, after) = bounds(query.limit, query.next_token.as_deref())?;
    let (wanted, ascending) = (selection(&caller, &query).await?, query.order == Some(Order::Asc));
    let range = Page { ascending, after, limit: usize::from(limit) + 1 };
    let records = caller.node.sandboxes.select(&wanted, range).await?;
    let paused = records.iter().filter(|record| record.is_paused());
    let safety = caller.node.store.safety(paused.map(|record| &record.manifest).collect()).await?;
    Ok(page(
        records,
        limit,
        |record| record.position(),
        |record| views::listed(record, &caller.options, Some(&safety)),
    ))
}

/// The unversioned listing has no pages, and only running sandboxes.
pub(crate) async fn running_sandboxes(
    caller: Caller,
    Query(query): Query<SandboxQuery>,
) -> Result<Json<Vec<SandboxInfo>>> {
    let needs_v2 = query.limit.is_some() || query.next_token.is_some() || query.state.is_some();
    ensure(!needs_v2, "limit, nextToken and state need GET /v2/sandboxes")?;
    let wanted = Selection { is_paused: Some(false), ..selection(&caller, &query).await? };
    let range = Page { ascending: query.order == Some(Order::Asc), ..Page::ALL };
    let records = caller.node.sandboxes.select(&wanted, range).await?;
    Ok(Json(records.iter().map(|record| views::listed(record, &caller.options, None)).collect()))
}

pub(crate) async fn snapshots(
    caller: Caller,
    Query(query): Query<TemplateQuery>,
) -> Result<Response> {
    template_page(&caller, query, true, None, views::snapshot).await
}

pub(crate) async fn templates(
    caller: Caller,
    Query(query): Query<TemplateQuery>,
) -> Result<Response> {
    template_page(&caller, query, false, None, views::template).await
}

/// E2B's unversioned listing has no pages, so its CLI asks for no second one.
pub(crate) async fn all_templates(
    caller: Caller,
    Query(query): Query<TemplateQuery>,
) -> Result<Response> {
    let size = query.limit.is_none().then_some(u32::MAX);
    template_page(&caller, query, false, size, views::template).await
}

async fn template_page<V: Serialize>(
    caller: &Caller,
    query: TemplateQuery,
    snapshots: bool,
    size: Option<u32>,
    view: fn(&Template, &Safety) -> V,
) -> Result<Response> {
    let (limit, after) = bounds(query.limit, query.next_token.as_deref())?;
    let limit = size.unwrap_or(limit.into());
    // A name that nothing can have is looked for as it is, and matches nothing.
    let parse = |name: String| {
        Reference::parse(&caller.owner, &name).map_or((name, None), |r| (r.name, r.tag))
    };
    let (name, tag) = query.name.map(parse).unzip();
    let (source, tag) = (query.sandbox_id, tag.flatten());
    let filter = Filter { snapshots, source, name, tag, after, limit: limit.saturating_add(1) };
    let rows = caller.node.library.templates.list(&caller.owner, &filter).await?;
    let safety =
        caller.node.store.safety(rows.iter().map(|row| &row.record.manifest).collect()).await?;
    Ok(page(rows, limit, Template::cursor, |row| view(row, &safety)))
}

async fn selection(caller: &Caller, query: &SandboxQuery) -> Result<Selection> {
    let is_paused = |name| match name {
        "running" | "paused" => Ok(name == "paused"),
        _ => Err(ApiError::invalid(format!("state must be running or paused, not `{name}`"))),
    };
    let states = query.state.iter().flat_map(|list| list.split_terminator(','));
    let states = states.map(is_paused).collect::<Result<Vec<_>>>()?;
    let template_id = match &query.template {
        None => None,
        Some(reference) => {
            match caller.node.library.templates.look_up(&caller.owner, reference).await {
                Ok(template) => Some(template.key.id),
                // Sandboxes outlive their template, and keep its ID.
                Err(Error::NotFound(_)) => Some(reference.clone()),
                Err(error) => return Err(error.into()),
            }
        }
    };
    Ok(Selection {
        metadata: metadata(query.metadata.as_deref().unwrap_or("")),
        is_paused: states.first().copied().filter(|first| !states.contains(&!first)),
        template_id,
        since: query.started_after,
        only_containers: query.containers == Some(true),
        ..Selection::all_of(&caller.owner)
    })
}

/// The SDKs percent-encode each key and value, then encode them as a form.
pub(crate) fn metadata(form: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into();
    form_urlencoded::parse(form.as_bytes())
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn metadata_is_decoded_twice_after_the_query() {
        assert_eq!(super::metadata("a%2520b=c%2526d"), [("a b".to_owned(), "c&d".to_owned())]);
    }
}
