//! The tables of what has happened to sandboxes. Times are microseconds since the Unix epoch.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::query::Pace;
use crate::{Catalog, Result, label};

const DAY: u32 = 86_400;
/// The tables whose rows go at a fixed age, in seconds.
const LIFETIMES: [(&str, u32); 2] = [("requests", DAY), ("notices", 7 * DAY)];

#[derive(Serialize)]
pub struct HistoryRow<S> {
    pub id: String,
    pub owner: String,
    pub started_at: i64,
    pub ended_at: Option<i64>,
    /// An object with the fields `metadata`, `endReason`, `fault` and `ancestors`.
    pub summary: S,
}

#[derive(Serialize)]
pub struct EventRow<E> {
    pub sandbox: String,
    pub at: i64,
    pub event: E,
}

/// What is absent or empty may be anything.
#[derive(Clone, Default)]
pub struct HistoryFilter {
    pub metadata: BTreeMap<String, String>,
    pub since: Option<i64>,
    /// A start time and an ID, which those that are wanted come before.
    pub before: Option<(i64, String)>,
    /// `none` stands for no fault, and likewise for no end.
    pub faults: Vec<String>,
    pub end_reasons: Vec<String>,
    pub family: Option<String>,
}

/// The histories that have one value of a label, one end and one fault.
pub struct RunRow {
    pub value: String,
    pub end_reason: String,
    pub fault: String,
    pub count: u64,
    pub rewarded: u64,
    pub reward_sum: f64,
    pub last_started_at: i64,
}

fn parse_summary<S: DeserializeOwned>(summary: &str, reward: Option<String>) -> Result<S> {
    let Some(reward) = reward else { return Ok(serde_json::from_str(summary)?) };
    let mut summary: serde_json::Map<_, _> = serde_json::from_str(summary)?;
    summary.insert("reward".into(), reward.parse::<f64>().ok().into());
    Ok(serde_json::from_value(summary.into())?)
}

impl<S: Serialize> HistoryRow<S> {
    /// Inner JSON goes as text, since PostgreSQL cannot take apart any that holds a NUL.
    fn columns(&self) -> Result<Value> {
        let summary = serde_json::to_value(&self.summary)?;
        let metadata = summary["metadata"].as_object().into_iter().flatten();
        let labels: Vec<_> =
            metadata.map(|(key, value)| label(key, value.as_str().unwrap_or_default())).collect();
        Ok(json!([
            self.id,
            self.owner,
            self.started_at,
            self.ended_at,
            summary.to_string(),
            labels,
            summary["endReason"],
            summary["fault"],
            summary["ancestors"][0]
        ]))
    }
}

impl Catalog {
    /// Two statements, however many rows there are.
    pub async fn add_history(
        &self,
        histories: &[HistoryRow<impl Serialize>],
        events: &[EventRow<impl Serialize>],
    ) -> Result<()> {
        let update = "DO UPDATE SET ended_at = excluded.ended_at, summary = excluded.summary, \
             end_reason = excluded.end_reason, fault = excluded.fault";
        let replace = self.either(
            format!(
                "INSERT INTO histories SELECT value->>0, value->>1, value->>2, value->>3, value->>4, \
                 value->>6, value->>7, value->>8, NULL FROM json_each($1) WHERE true ON CONFLICT {update}"
            ),
            // A node that once held a sandbox may write after the one on which it ended.
            format!(
                "INSERT INTO histories SELECT it->>0, it->>1, (it->>2)::bigint, (it->>3)::bigint, it->>4, it->5, \
                 it->>6, it->>7, it->>8 FROM jsonb_array_elements($1::jsonb) AS it ON CONFLICT (id) {update} \
                 WHERE histories.ended_at IS NULL OR excluded.ended_at IS NOT NULL"
            ),
        );
        let append = self.either(
            "INSERT INTO events SELECT value->>0, value->>1, value->>2 FROM json_each($1)",
            "INSERT INTO events (sandbox, at, event) SELECT it->>0, (it->>1)::bigint, it->>2 \
             FROM jsonb_array_elements($1::jsonb) AS it ON CONFLICT DO NOTHING",
        );
        let latest: BTreeMap<_, _> = histories.iter().map(|row| (&row.id, row)).collect();
        let histories = latest.values().map(|row| row.columns()).collect::<Result<Vec<_>>>()?;
        let event = |row: &EventRow<_>| {
            Ok(json!([row.sandbox, row.at, serde_json::to_string(&row.event)?]))
        };
        let events = events.iter().map(event).collect::<Result<Vec<_>>>()?;
        for (statement, rows) in [(replace, histories), (append.into(), events)] {
            if !rows.is_empty() {
                self.query(statement).json(&rows)?.run().await?;
            }
        }
        Ok(())
    }

    /// The owner and the summary.
    pub async fn history<S: DeserializeOwned>(&self, id: &str) -> Result<Option<(String, S)>> {
        let query =
            self.query("SELECT owner, summary, reward FROM histories WHERE id = $1").bind(id);
        let row = query.pace(Pace::Aside).rows::<(String, String, _)>().await?.pop();
        row.map(|(owner, summary, reward)| Ok((owner, parse_summary(&summary, reward)?)))
            .transpose()
    }

    /// Says whether the owner has that history.
    pub async fn set_reward(&self, owner: &str, id: &str, reward: Option<f64>) -> Result<bool> {
        let query = self.query("UPDATE histories SET reward = $3 WHERE id = $2 AND owner = $1");
        query
            .bind(owner)
            .bind(id)
            .bind(reward.map(|it| format!("{it:?}")).as_deref())
            .changes()
            .await
    }

    /// Newest first.
    pub async fn histories<S: DeserializeOwned>(
        &self,
        owner: &str,
        filter: &HistoryFilter,
        limit: u32,
    ) -> Result<Vec<S>> {
        let (matches, wanted) = self.either(
            (
                "($4 = '{}' OR NOT EXISTS (SELECT key, value FROM json_each($4) \
                 EXCEPT SELECT key, value FROM json_each(summary, '$.metadata')))",
                json!(filter.metadata),
            ),
            (
                "labels @> $4::jsonb",
                filter.metadata.iter().map(|(key, value)| label(key, value)).collect(),
            ),
        );
        let rows = match filter.family {
            Some(_) => format!("(id = $9 OR family = $9) AND {}", self.is_owner()),
            None => "owner = $1 AND CAST($9 AS TEXT) IS NULL".to_owned(),
        };
        let query = self.query(format!(
            "SELECT summary, reward FROM histories WHERE {rows} AND (started_at, id) < ($2, $3) AND started_at >= $6 \
             AND ($7 = '[]' OR coalesce(fault, 'none') IN (SELECT value FROM json_each($7))) \
             AND ($8 = '[]' OR coalesce(end_reason, 'none') IN (SELECT value FROM json_each($8))) \
             AND {matches} ORDER BY started_at DESC, id DESC LIMIT $5",
        ));
        let (before, id) = filter.before.clone().unwrap_or((i64::MAX, String::new()));
        let query = query.bind(owner).bind(before).bind(&id).json(&wanted)?.bind(limit);
        let query = query.bind(filter.since.unwrap_or(i64::MIN)).json(&filter.faults)?;
        let query = query.json(&filter.end_reasons)?.bind(filter.family.as_deref());
        let rows: Vec<(String, _)> = query.pace(Pace::Aside).rows().await?;
        rows.into_iter().map(|(summary, reward)| parse_summary(&summary, reward)).collect()
    }

    /// Sums up the histories that have the label `key`.
    pub async fn runs(&self, owner: &str, key: &str) -> Result<Vec<RunRow>> {
        let start = label(key, "");
        let (pair, pairs, wanted) = self.either(
            (
                "json_array(it.key, it.value)",
                "json_each(summary, '$.metadata') AS it WHERE it.key = $2",
                key,
            ),
            (
                "it",
                "jsonb_array_elements_text(labels) AS it WHERE starts_with(it, $2)",
                &start[..start.len() - 2],
            ),
        );
        let query = self.query(format!(
            "SELECT {pair}, coalesce(end_reason, 'none'), coalesce(fault, 'none'), count(*), count(reward), \
             sum(CAST(reward AS DOUBLE PRECISION)), max(started_at) FROM histories, {pairs} AND owner = $1 \
             GROUP BY 1, 2, 3"
        ));
        type Columns = (String, String, String, i64, i64, Option<f64>, i64);
        let row = |(pair, end_reason, fault, count, rewarded, sum, last_started_at): Columns| {
            let (_, value): (String, String) = serde_json::from_str(&pair)?;
            let [count, rewarded] = [count, rewarded].map(i64::cast_unsigned);
            let reward_sum = sum.unwrap_or(0.0);
            Ok(RunRow { value, end_reason, fault, count, rewarded, reward_sum, last_started_at })
        };
        query
            .bind(owner)
            .bind(wanted)
            .pace(Pace::Aside)
            .rows()
            .await?
            .into_iter()
            .map(row)
            .collect()
    }

    /// Oldest first.
    pub async fn events<E: DeserializeOwned>(&self, sandbox: &str) -> Result<Vec<(i64, E)>> {
        let order = self.either("rowid", "at, rowid");
        let query = format!("SELECT at, event FROM events WHERE sandbox = $1 ORDER BY {order}");
        let rows: Vec<(i64, String)> =
            self.query(query).bind(sandbox).pace(Pace::Aside).rows().await?;
        rows.into_iter().map(|(at, event)| Ok((at, serde_json::from_str(&event)?))).collect()
    }

    /// Forgets sandboxes that ended so long ago, and dates the end of any that a crash left undated.
    /// Also forgets old idempotency keys, and notices that no receiver has taken.
    pub async fn expire_histories(&self, seconds: u32) -> Result<()> {
        let date = "UPDATE histories SET ended_at = unixepoch() * 1000000 WHERE ended_at IS NULL \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = histories.id)";
        self.query(date).run().await?;
        // A few at a time, so that creates pass in between.
        let forget = "DELETE FROM histories WHERE id IN \
             (SELECT id FROM histories WHERE ended_at < (unixepoch() - $1) * 1000000 LIMIT 50)";
        while self.query(forget).bind(seconds).changes().await? {}
        for (table, seconds) in LIFETIMES {
            let forget = format!("DELETE FROM {table} WHERE at < unixepoch() - $1");
            self.query(forget).bind(seconds).run().await?;
        }
        Ok(())
    }
}
