//! The routes that act on every sandbox with some metadata.

use axum::Json;
use axum::http::{Method, StatusCode};
use coppice_model::{Error, Page, Record, Selection};
use coppice_protocol::api::{Connect, Killed, Outcomes, Pause};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::auth::Caller;
use crate::cluster::Others;
use crate::error::{ApiError, Result, ensure};
use crate::extract::{Body, Query};
use crate::{listing, sandboxes};

const AT_ONCE: usize = 64;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ByMetadata {
    metadata: String,
}

enum Action {
    Kill,
    Pause(Pause),
    Resume(Connect),
}

pub(crate) async fn kill(
    caller: Caller,
    others: Others,
    Query(query): Query<ByMetadata>,
) -> Result<Json<Killed>> {
    let Outcomes { done, failed } = for_all(caller, others, query, Action::Kill).await?;
    Ok(Json(Killed { killed: done, failed }))
}

pub(crate) async fn pause(
    caller: Caller,
    others: Others,
    Query(query): Query<ByMetadata>,
    Body(pause): Body<Pause>,
) -> Result<Json<Outcomes>> {
    for_all(caller, others, query, Action::Pause(pause)).await.map(Json)
}

pub(crate) async fn resume(
    caller: Caller,
    others: Others,
    Query(query): Query<ByMetadata>,
    Body(mut connect): Body<Connect>,
) -> Result<Json<Outcomes>> {
    connect.keep_timeout.get_or_insert(true);
    for_all(caller, others, query, Action::Resume(connect)).await.map(Json)
}

async fn for_all(
    caller: Caller,
    others: Others,
    query: ByMetadata,
    action: Action,
) -> Result<Outcomes> {
    let metadata = listing::metadata(&query.metadata);
    ensure(!metadata.is_empty(), "metadata must have at least one pair")?;
    let wanted = Selection { metadata, ..Selection::all_of(&caller.owner) };
    let mut records =
        caller.node.sandboxes.select(&wanted, Page { ascending: true, ..Page::ALL }).await?;
    records.retain(|record| action.applies_to(record));
    // In a task, so that a client that hangs up does not leave half of them.
    let task = tokio::spawn(async move {
        let all: Vec<_> = records.iter().map(|it| action.take(&caller, &others, &it.id)).collect();
        let results: Vec<_> = stream::iter(all).buffered(AT_ONCE).collect().await;
        let mut outcomes = Outcomes::default();
        for (id, result) in records.iter().map(|it| it.id.clone()).zip(results) {
            match result {
                Ok(()) => outcomes.done.push(id),
                Err(error) if error.status == StatusCode::NOT_FOUND => {}
                Err(error) => drop(outcomes.failed.insert(id, error.message)),
            }
        }
        outcomes
    });
    Ok(task.await.map_err(Error::from)?)
}

impl Action {
    fn applies_to(&self, record: &Record) -> bool {
        match self {
            Self::Kill => true,
            Self::Pause(_) => !record.is_paused(),
            Self::Resume(_) => record.is_paused() && !record.is_stopped(),
        }
    }

    async fn take(
        &self,
        Caller { node, owner, .. }: &Caller,
        others: &Others,
        id: &str,
    ) -> Result<()> {
        let (method, route, body) = match self {
            Self::Kill => (Method::DELETE, "", String::new()),
            Self::Pause(pause) => (Method::POST, "/pause", json!(pause).to_string()),
            Self::Resume(connect) => (Method::POST, "/connect", json!(connect).to_string()),
        };
        if let Some(answer) = others.call(method, id, route, body).await {
            return answer.map(drop);
        }
        let all = &node.sandboxes;
        let taken = match self {
            Self::Kill => all.kill(owner, id).await,
            Self::Pause(Pause { memory, require_healthy_guest }) => {
                all.pause(owner, id, memory.unwrap_or(true), require_healthy_guest.unwrap_or(false))
                    .await
            }
            Self::Resume(connect) => {
                all.connect(owner, id, sandboxes::resumption(connect)).await.map(drop)
            }
        };
        taken.map_err(ApiError::from)
    }
}
