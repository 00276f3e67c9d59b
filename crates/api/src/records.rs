//! The routes for what has happened in sandboxes: records, logs and metrics.

use std::collections::BTreeMap;

use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{BoxError, Json};
use coppice_model::Position;
use coppice_orchestrator::HistoryFilter;
use coppice_protocol::records::{
    Event, Level, LogEntry, Logs, Metric, RecordQuery, Report, Run, SetReward, Summary,
};
use futures_util::StreamExt;
use futures_util::future::join_all;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::auth::Caller;
use crate::cluster::Others;
use crate::error::{Result, ensure};
use crate::extract::{Body, Id, Query};
use crate::{listing, paging};

const MAX_IDS: usize = 100;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RunQuery {
    /// The label that tells runs apart: `run` if absent.
    key: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct LogQuery {
    /// Where to begin, in Unix milliseconds.
    cursor: Option<i64>,
    /// The older name of `cursor`.
    start: Option<i64>,
    /// 1000 if absent.
    limit: Option<usize>,
    direction: Option<Direction>,
    /// The least.
    level: Option<Level>,
    search: Option<String>,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

/// In Unix seconds.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ids {
    sandbox_ids: String,
}

fn filter(query: &RecordQuery) -> Result<HistoryFilter> {
    let words = |field: &str, list: &Option<String>, known: &[&str]| {
        let words: Vec<_> =
            list.iter().flat_map(|it| it.split(',')).map(|it| it.trim().to_owned()).collect();
        let are_known = words.iter().all(|word| known.contains(&&**word));
        ensure(are_known, format!("{field} must be one or more of {}", known.join(", ")))
            .map(|()| words)
    };
    Ok(HistoryFilter {
        metadata: listing::metadata(query.metadata.as_deref().unwrap_or_default())
            .into_iter()
            .collect(),
        since: query.since.map(Timestamp::as_microsecond),
        before: query.until.map(|until| (until.as_microsecond(), String::new())),
        faults: words("fault", &query.fault, &["guest", "machine", "none"])?,
        end_reasons: words(
            "endReason",
            &query.end_reason,
            &["killed", "expired", "exited", "lost", "none"],
        )?,
        family: query.family.clone(),
    })
}

pub(crate) async fn list(
    Caller { node, owner, .. }: Caller,
    Query(query): Query<RecordQuery>,
) -> Result<Response> {
    let (limit, after) = paging::bounds::<Position>(query.limit, query.next_token.as_deref())?;
    let mut filter = filter(&query)?;
    filter.before = after.map(|(at, id)| (at.as_microsecond(), id)).or(filter.before);
    let found = node.history.summaries(&owner, &filter, u32::from(limit) + 1).await?;
    let position = |it: &Summary| (it.started_at, it.sandbox_id.clone());
    Ok(paging::page(found, limit, position, Clone::clone))
}

/// A failure breaks the stream, so that what came before it does not look whole.
pub(crate) async fn export(
    Caller { node, owner, .. }: Caller,
    Query(query): Query<RecordQuery>,
) -> Result<Response> {
    ensure(query.limit.is_none() && query.next_token.is_none(), "an export has no pages")?;
    let reports = node.history.clone().export(owner, filter(&query)?);
    let lines = reports.map(|report| Ok::<_, BoxError>(serde_json::to_string(&report?)? + "\n"));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], axum::body::Body::from_stream(lines))
        .into_response())
}

pub(crate) async fn runs(
    Caller { node, owner, .. }: Caller,
    Query(query): Query<RunQuery>,
) -> Result<Json<Vec<Run>>> {
    Ok(Json(node.history.runs(&owner, query.key.as_deref().unwrap_or("run")).await?))
}

pub(crate) async fn set_reward(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Body(SetReward { reward }): Body<SetReward>,
) -> Result<StatusCode> {
    // Sums of them must not overflow.
    ensure(reward.is_none_or(|it| it.abs() <= 1e100), "reward must be from -1e100 to 1e100")?;
    node.history.set_reward(&owner, &id, reward).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn report(Caller { node, owner, .. }: Caller, Id(id): Id) -> Result<Json<Report>> {
    Ok(Json(node.sandboxes.report(&owner, &id).await?))
}

pub(crate) async fn logs(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Query(query): Query<LogQuery>,
) -> Result<Json<Logs>> {
    let (_, mut events) = node.sandboxes.events(&owner, &id).await?;
    let is_backward = query.direction == Some(Direction::Backward);
    if is_backward {
        events.reverse();
    }
    let wanted = |(at, event): (Timestamp, Event)| {
        let ((level, message), now) = (event.describe(), at.as_millisecond());
        let is_in_range = query
            .cursor
            .or(query.start)
            .is_none_or(|from| if is_backward { now <= from } else { now >= from });
        let matches = query.search.as_ref().is_none_or(|text| message.contains(text));
        (is_in_range && matches && query.level.is_none_or(|least| level >= least)).then(|| {
            let fields: BTreeMap<String, Value> =
                serde_json::from_value(json!(event)).unwrap_or_default();
            let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
            let fields = fields.into_iter().map(|(name, value)| (name, text(value))).collect();
            LogEntry { timestamp: at, message, level: format!("{level:?}").to_lowercase(), fields }
        })
    };
    Ok(Json(Logs {
        logs: events.into_iter().filter_map(wanted).take(query.limit.unwrap_or(1000)).collect(),
    }))
}

pub(crate) async fn old_logs(
    caller: Caller,
    id: Id,
    query: Query<LogQuery>,
) -> Result<Json<Value>> {
    let entries = logs(caller, id, query).await?.0.logs;
    // The E2B CLI parses each line as JSON, and filters by its `level` and `logger`.
    let lines = entries.iter().map(|entry| {
        let mut line = json!(entry.fields);
        (line["level"], line["message"]) = (json!(entry.level), json!(entry.message));
        line["logger"] = json!("sandbox");
        json!({"timestamp": entry.timestamp, "line": line.to_string()})
    });
    Ok(Json(json!({"logs": lines.collect::<Value>(), "logEntries": entries})))
}

pub(crate) async fn metrics(
    Caller { node, owner, .. }: Caller,
    Id(id): Id,
    Query(span): Query<Span>,
) -> Result<Json<Vec<Metric>>> {
    let mut samples = node.sandboxes.metrics(&owner, &id).await?;
    let span = span.start.unwrap_or(i64::MIN)..=span.end.unwrap_or(i64::MAX);
    samples.retain(|sample| span.contains(&sample.timestamp_unix));
    Ok(Json(samples))
}

pub(crate) async fn latest_metrics(
    Caller { node, owner, .. }: Caller,
    others: Others,
    Query(ids): Query<Ids>,
) -> Result<Json<Value>> {
    let ids: Vec<_> = ids.sandbox_ids.split(',').collect();
    ensure(ids.len() <= MAX_IDS, format!("sandbox_ids may have {MAX_IDS} entries"))?;
    let samples =
        async |id: &str| match others.call(Method::GET, id, "/metrics", String::new()).await {
            Some(answer) => serde_json::from_slice(&answer.ok()?).ok(),
            None => node.sandboxes.metrics(&owner, id).await.ok(),
        };
    let all: Vec<_> = ids.iter().map(|id| samples(id)).collect();
    let latest =
        ids.iter().zip(join_all(all).await).filter_map(|(id, samples)| Some((id, samples?.pop()?)));
    Ok(Json(json!({"sandboxes": latest.collect::<BTreeMap<_, _>>()})))
}
