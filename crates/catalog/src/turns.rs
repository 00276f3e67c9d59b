//! The table of turns: the state of a sandbox after each of its commands.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::query::{Pace, Query};
use crate::{Catalog, Result, parse_all};

const IS_KEPT: &str =
    "owner = $1 AND sandbox = $2 AND (expires_at IS NULL OR expires_at > unixepoch())";

pub struct TurnRow {
    pub number: u32,
    /// Microseconds since the Unix epoch.
    pub at: i64,
    pub bytes: u64,
    /// Seconds since the Unix epoch. It is ignored on writing.
    pub expires_at: Option<i64>,
}

/// Runs a `DELETE` that returns the column `layers`.
async fn released(query: Query<'_>) -> Result<Vec<LayerId>> {
    Ok(parse_all::<Vec<_>>(query.column().await?)?.concat())
}

impl Catalog {
    /// The turn outlives its sandbox by `seconds`.
    pub async fn put_turn(
        &self,
        (owner, sandbox): (&str, &str),
        (turn, seconds): (&TurnRow, u32),
        layers: &[LayerId],
        record: &impl Serialize,
        state: &[u8],
    ) -> Result<()> {
        let query = self.query(
            "INSERT INTO turns VALUES ($1, $2, $3, $4, $5, $6, NULL, $7, $8, $9) ON CONFLICT DO NOTHING",
        );
        let query =
            query.bind(sandbox).bind(turn.number).bind(owner).bind(turn.at).bind(turn.bytes);
        query.bind(seconds).json(layers)?.json(record)?.bind(state).run().await
    }

    /// Oldest first.
    pub async fn turns(&self, (owner, sandbox): (&str, &str)) -> Result<Vec<TurnRow>> {
        let query = format!(
            "SELECT number, at, bytes, expires_at FROM turns WHERE {IS_KEPT} ORDER BY number"
        );
        let rows = self.query(query).bind(owner).bind(sandbox).pace(Pace::Aside).rows().await?;
        let turn = |(number, at, bytes, expires_at): (i64, _, i64, _)| TurnRow {
            number: number.try_into().unwrap_or(0),
            at,
            bytes: bytes.cast_unsigned(),
            expires_at,
        };
        Ok(rows.into_iter().map(turn).collect())
    }

    /// Its record and its device state.
    pub async fn turn<R: DeserializeOwned>(
        &self,
        (owner, sandbox): (&str, &str),
        number: u32,
    ) -> Result<Option<(R, Vec<u8>)>> {
        let query =
            self.query(format!("SELECT record, state FROM turns WHERE {IS_KEPT} AND number = $3"));
        let row =
            query.bind(owner).bind(sandbox).bind(number).rows::<(String, Vec<u8>)>().await?.pop();
        row.map(|(record, state)| Ok((serde_json::from_str(&record)?, state))).transpose()
    }

    /// Removes a sandbox's turns up to a number, and returns the layers that they named.
    pub async fn remove_turns(
        &self,
        (owner, sandbox): (&str, &str),
        last: u32,
    ) -> Result<Vec<LayerId>> {
        let query =
            "DELETE FROM turns WHERE owner = $1 AND sandbox = $2 AND number <= $3 RETURNING layers";
        released(self.query(query).bind(owner).bind(sandbox).bind(last)).await
    }

    /// Starts the retention of the turns of a sandbox that has ended.
    pub async fn date_turns(&self, sandbox: &str) -> Result<()> {
        let query = "UPDATE turns SET expires_at = unixepoch() + seconds WHERE sandbox = $1";
        self.query(query).bind(sandbox).run().await
    }

    /// Dates the turns of sandboxes that were lost, removes some of those that have expired, and
    /// returns the layers that those named.
    pub async fn expire_turns(&self) -> Result<Vec<LayerId>> {
        let date = "UPDATE turns SET expires_at = unixepoch() + seconds WHERE expires_at IS NULL \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = turns.sandbox)";
        self.query(date).run().await?;
        let remove = "DELETE FROM turns WHERE (sandbox, number) IN \
             (SELECT sandbox, number FROM turns WHERE expires_at <= unixepoch() LIMIT 200) RETURNING layers";
        released(self.query(remove)).await
    }
}
