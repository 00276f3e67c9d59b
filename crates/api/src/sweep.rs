//! Kills all sandboxes that have some metadata.

use axum::Json;
use axum::http::{Method, StatusCode};
use coppice_model::{Error, Page, Selection};
use coppice_protocol::api::Killed;
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::auth::Caller;
use crate::cluster::Others;
use crate::error::{ApiError, Result};
use crate::extract::Query;
use crate::listing::metadata;

const PARALLEL_KILLS: usize = 64;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ByMetadata {
    metadata: String,
}

pub(crate) async fn kill_matching(
    Caller { node, owner, .. }: Caller,
    others: Others,
    Query(query): Query<ByMetadata>,
) -> Result<Json<Killed>> {
    let pairs = metadata(&query.metadata);
    if pairs.is_empty() {
        return Err(ApiError::invalid("metadata must have at least one pair"));
    }
    let wanted = Selection { metadata: pairs, ..Selection::all_of(&owner) };
    let records = node.sandboxes.select(&wanted, Page { ascending: true, ..Page::ALL }).await?;
    let ids: Vec<_> = records.iter().map(|record| record.id.clone()).collect();
    // In a task, so that a client that hangs up does not leave half of them.
    let task = tokio::spawn(async move {
        let kill = async |id: &str| match others.call(Method::DELETE, id, "").await {
            Some(answer) => answer.map(drop),
            None => Ok(node.sandboxes.kill(&owner, id).await?),
        };
        let kills: Vec<_> = ids.iter().map(|id| kill(id)).collect();
        let results: Vec<_> = stream::iter(kills).buffered(PARALLEL_KILLS).collect().await;
        let mut outcome = Killed::default();
        for (id, result) in ids.into_iter().zip(results) {
            match result {
                Ok(()) => outcome.killed.push(id),
                Err(error) if error.status == StatusCode::NOT_FOUND => {}
                Err(error) => drop(outcome.failed.insert(id, error.message)),
            }
        }
        Json(outcome)
    });
    Ok(task.await.map_err(Error::from)?)
}
