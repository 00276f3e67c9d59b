//! The tables of what has happened to sandboxes. Times are microseconds since the Unix epoch.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::query::Pace;
use crate::{Catalog, Result, label, parse_all};

const DAY: u32 = 86_400;
/// The tables whose rows go at a fixed age, in seconds.
const LIFETIMES: [(&str, u32); 2] = [("requests", DAY), ("notices", 7 * DAY)];

#[derive(Serialize)]
pub struct HistoryRow<S> {
    pub id: String,
    pub owner: String,
    pub started_at: i64,
    pub ended_at: Option<i64>,
    /// An object that has the field `metadata`.
    pub summary: S,
}

#[derive(Serialize)]
pub struct EventRow<E> {
    pub sandbox: String,
    pub at: i64,
    pub event: E,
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
            labels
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
        let replace = self.either(
            "INSERT INTO histories SELECT value->>0, value->>1, value->>2, value->>3, value->>4 \
             FROM json_each($1) WHERE true \
             ON CONFLICT DO UPDATE SET ended_at = excluded.ended_at, summary = excluded.summary",
            // A node that once held a sandbox may write after the one on which it ended.
            "INSERT INTO histories SELECT it->>0, it->>1, (it->>2)::bigint, (it->>3)::bigint, it->>4, it->5 \
             FROM jsonb_array_elements($1::jsonb) AS it ON CONFLICT (id) \
             DO UPDATE SET ended_at = excluded.ended_at, summary = excluded.summary \
             WHERE histories.ended_at IS NULL OR excluded.ended_at IS NOT NULL",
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
        for (statement, rows) in [(replace, histories), (append, events)] {
            if !rows.is_empty() {
                self.query(statement).json(&rows)?.run().await?;
            }
        }
        Ok(())
    }

    /// The owner and the summary.
    pub async fn history<S: DeserializeOwned>(&self, id: &str) -> Result<Option<(String, S)>> {
        let query = self.query("SELECT owner, summary FROM histories WHERE id = $1").bind(id);
        let row = query.pace(Pace::Aside).rows::<(String, String)>().await?.pop();
        row.map(|(owner, summary)| Ok((owner, serde_json::from_str(&summary)?))).transpose()
    }

    /// Those that have all of `metadata`, newest first, from beyond a start time and an ID.
    pub async fn histories<S: DeserializeOwned>(
        &self,
        owner: &str,
        metadata: &BTreeMap<String, String>,
        (before, id): (i64, String),
        limit: u32,
    ) -> Result<Vec<S>> {
        let (matches, wanted) = self.either(
            (
                "NOT EXISTS (SELECT key, value FROM json_each($4) \
                 EXCEPT SELECT key, value FROM json_each(summary, '$.metadata'))",
                json!(metadata),
            ),
            (
                "labels @> $4::jsonb",
                metadata.iter().map(|(key, value)| label(key, value)).collect(),
            ),
        );
        let query = self.query(format!(
            "SELECT summary FROM histories WHERE owner = $1 AND (started_at, id) < ($2, $3) \
             AND {matches} ORDER BY started_at DESC, id DESC LIMIT $5",
        ));
        let query = query.bind(owner).bind(before).bind(&id).json(&wanted)?.bind(limit);
        parse_all(query.pace(Pace::Aside).column().await?)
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
