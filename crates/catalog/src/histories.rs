//! The tables of what has happened to sandboxes. Times are microseconds since the Unix epoch.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Catalog, Result, parse_all};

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

impl Catalog {
    /// Two statements, however many rows there are.
    pub async fn add_history(
        &self,
        histories: &[HistoryRow<impl Serialize>],
        events: &[EventRow<impl Serialize>],
    ) -> Result<()> {
        let replace = "INSERT INTO histories SELECT value->>'id', value->>'owner', value->>'started_at', \
             value->>'ended_at', value->'summary' FROM json_each($1) WHERE true \
             ON CONFLICT DO UPDATE SET ended_at = excluded.ended_at, summary = excluded.summary";
        let append = "INSERT INTO events SELECT value->>'sandbox', value->>'at', value->'event' FROM json_each($1)";
        let changes = [
            (replace, serde_json::to_string(histories)?),
            (append, serde_json::to_string(events)?),
        ];
        for (statement, rows) in changes.into_iter().filter(|(_, rows)| rows != "[]") {
            sqlx::query(statement).bind(rows).execute(&mut *self.db.lock().await).await?;
        }
        Ok(())
    }

    pub async fn history<S: DeserializeOwned>(&self, owner: &str, id: &str) -> Result<Option<S>> {
        let query =
            sqlx::query_scalar("SELECT summary FROM histories WHERE id = $1 AND owner = $2");
        let rows = query.bind(id).bind(owner).fetch_all(&mut *self.reader.lock().await).await?;
        Ok(parse_all(rows)?.pop())
    }

    /// Those that have all of `metadata`, newest first, from beyond a start time and an ID.
    pub async fn histories<S: DeserializeOwned>(
        &self,
        owner: &str,
        metadata: &BTreeMap<String, String>,
        (before, id): (i64, String),
        limit: u32,
    ) -> Result<Vec<S>> {
        let query = sqlx::query_scalar(
            "SELECT summary FROM histories WHERE owner = $1 AND (started_at, id) < ($2, $3) \
             AND NOT EXISTS (SELECT key, value FROM json_each($4) \
                 EXCEPT SELECT key, value FROM json_each(summary, '$.metadata')) \
             ORDER BY started_at DESC, id DESC LIMIT $5",
        );
        let query = query.bind(owner).bind(before).bind(id).bind(serde_json::to_string(metadata)?);
        parse_all(query.bind(limit).fetch_all(&mut *self.reader.lock().await).await?)
    }

    /// Oldest first.
    pub async fn events<E: DeserializeOwned>(&self, sandbox: &str) -> Result<Vec<(i64, E)>> {
        let query =
            "SELECT json_array(at, json(event)) FROM events WHERE sandbox = $1 ORDER BY rowid";
        parse_all(
            sqlx::query_scalar(query)
                .bind(sandbox)
                .fetch_all(&mut *self.reader.lock().await)
                .await?,
        )
    }

    /// Forgets sandboxes that ended so long ago, and dates the end of any that a crash left undated.
    pub async fn expire_histories(&self, seconds: u32) -> Result<()> {
        let date = "UPDATE histories SET ended_at = unixepoch() * 1000000 \
             WHERE ended_at IS NULL AND id NOT IN (SELECT id FROM sandboxes)";
        sqlx::query(date).execute(&mut *self.db.lock().await).await?;
        // A few at a time, so that creates pass in between.
        let forget = "DELETE FROM histories WHERE id IN \
             (SELECT id FROM histories WHERE ended_at < (unixepoch() - $1) * 1000000 LIMIT 50)";
        while sqlx::query(forget)
            .bind(seconds)
            .execute(&mut *self.db.lock().await)
            .await?
            .rows_affected()
            > 0
        {}
        Ok(())
    }
}
