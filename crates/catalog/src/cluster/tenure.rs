//! Which node holds each sandbox.
//!
//! A row's tenure rises whenever it changes hands, and a write takes effect only if it names the
//! present one. A row changes hands when its holder lets go, or once that one's lease is over.
//! A write that was given up on may still arrive, so each also has a number, and none passes a later one.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::query::{Pace, Query};
use crate::sandboxes::PAGE;
use crate::{Catalog, Result, SandboxRow, parse_all};

const HELD: &str = "record, state, node, tenure, xmin::text";
/// The lock makes a renewal wait, so that a node that has renewed sees all that it has lost.
const IS_ORPHAN: &str = "id = $1 AND xmin::text = $2 \
    AND EXISTS (SELECT FROM nodes WHERE id = sandboxes.node AND until < now() FOR SHARE)";

pub struct Held<R> {
    pub record: R,
    pub state: Vec<u8>,
    pub node: Option<String>,
    pub tenure: i64,
    /// It changes with every write.
    pub stamp: String,
}

pub struct Labelled<'a, R> {
    pub row: SandboxRow<'a, R>,
    /// Microseconds since the Unix epoch.
    pub started_at: i64,
    pub labels: Vec<String>,
}

/// An owner's sandboxes that have all of `labels`, by age, from beyond a start time and an ID.
pub struct Search<'a> {
    pub owner: &'a str,
    pub labels: &'a [String],
    pub ascending: bool,
    pub after: Option<(i64, String)>,
    pub limit: u32,
}

impl<R: Serialize> Labelled<'_, R> {
    fn bound<'q>(&self, query: Query<'q>) -> Result<Query<'q>> {
        self.row.bound(query)?.bind(self.started_at).json(&self.labels)
    }
}

fn next_write() -> i64 {
    static LAST: AtomicI64 = AtomicI64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

async fn held<R: DeserializeOwned>(query: Query<'_>) -> Result<Vec<Held<R>>> {
    let parse = |(record, state, node, tenure, stamp): (String, _, _, _, _)| {
        Ok(Held { record: serde_json::from_str(&record)?, state, node, tenure, stamp })
    };
    query.rows().await?.into_iter().map(parse).collect()
}

impl Catalog {
    /// Adds a sandbox with the tenure 1. `due` is in seconds since the Unix epoch.
    pub async fn add_held(
        &self,
        row: &Labelled<'_, impl Serialize>,
        node: Option<&str>,
        due: Option<i64>,
    ) -> Result<bool> {
        let query = "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, $7, $8::jsonb, $9, 1, $10) \
                     ON CONFLICT DO NOTHING";
        row.bound(self.query(query))?.bind(node).bind(due).changes().await
    }

    /// False, like the next two, if `tenure` is over.
    pub async fn put_held(&self, row: &Labelled<'_, impl Serialize>, tenure: i64) -> Result<bool> {
        let query = "UPDATE sandboxes SET template_id = $3, layers = $4, record = $5, state = $6, \
                     started_at = $7, labels = $8::jsonb, seq = $10 \
                     WHERE id = $1 AND owner = $2 AND tenure = $9 AND seq < $10";
        row.bound(self.query(query))?.bind(tenure).bind(next_write()).changes().await
    }

    pub async fn remove_held(&self, id: &str, tenure: i64) -> Result<bool> {
        let query = self.query("DELETE FROM sandboxes WHERE id = $1 AND tenure = $2 AND seq < $3");
        query.bind(id).bind(tenure).bind(next_write()).changes().await
    }

    pub async fn release(&self, id: &str, tenure: i64, due: Option<i64>) -> Result<bool> {
        let query = "UPDATE sandboxes SET node = NULL, tenure = tenure + 1, due = $3 \
                     WHERE id = $1 AND tenure = $2 AND seq < $4";
        self.query(query).bind(id).bind(tenure).bind(due).bind(next_write()).changes().await
    }

    /// Takes a sandbox that nobody holds, or begins a new tenure of one that `node` holds.
    pub async fn claim<R: DeserializeOwned>(
        &self,
        id: &str,
        tenure: i64,
        node: &str,
    ) -> Result<Option<Held<R>>> {
        let query = format!(
            "UPDATE sandboxes SET node = $2, tenure = tenure + 1, seq = 0, due = NULL \
             WHERE id = $1 AND coalesce(node, $2) = $2 AND tenure = $3 RETURNING {HELD}"
        );
        Ok(held(self.query(query).bind(id).bind(node).bind(tenure)).await?.pop())
    }

    /// Begins a new tenure of all that a node holds, which ends any that an earlier process has.
    pub async fn reclaim(&self, node: &str) -> Result<()> {
        let query = "UPDATE sandboxes SET tenure = tenure + 1, seq = 0 WHERE node = $1";
        self.query(query).bind(node).run().await
    }

    /// Takes a sandbox from a node whose lease is over, unless it has changed since `stamp`.
    pub async fn rescue(
        &self,
        row: &SandboxRow<'_, impl Serialize>,
        stamp: &str,
        due: Option<i64>,
    ) -> Result<bool> {
        let query = self.query(format!(
            "UPDATE sandboxes SET node = NULL, tenure = tenure + 1, layers = $3, record = $4, \
             state = $5, due = $6 WHERE {IS_ORPHAN}"
        ));
        let query = query.bind(row.id).bind(stamp).json(row.layers)?.json(row.record)?;
        query.bind(row.state).bind(due).changes().await
    }

    /// Removes one on the same terms.
    pub async fn forfeit(&self, id: &str, stamp: &str) -> Result<bool> {
        let query = self.query(format!("DELETE FROM sandboxes WHERE {IS_ORPHAN}"));
        query.bind(id).bind(stamp).changes().await
    }

    /// The outer `None` if there is no such sandbox.
    pub async fn holder(&self, id: &str) -> Result<Option<Option<String>>> {
        Ok(self.query("SELECT node FROM sandboxes WHERE id = $1").bind(id).column().await?.pop())
    }

    pub async fn held<R: DeserializeOwned>(&self, id: &str) -> Result<Option<Held<R>>> {
        let query = format!("SELECT {HELD} FROM sandboxes WHERE id = $1");
        Ok(held(self.query(query).bind(id)).await?.pop())
    }

    /// The next page of a node's sandboxes by ID. It is empty after the last.
    pub async fn held_by<R: DeserializeOwned>(
        &self,
        node: &str,
        after: &str,
    ) -> Result<Vec<Held<R>>> {
        let query = format!(
            "SELECT {HELD} FROM sandboxes WHERE node = $1 AND id > $2 ORDER BY id LIMIT $3"
        );
        held(self.query(query).bind(node).bind(after).bind(PAGE)).await
    }

    pub async fn tenures(&self, node: &str) -> Result<Vec<(String, i64)>> {
        self.query("SELECT id, tenure FROM sandboxes WHERE node = $1").bind(node).rows().await
    }

    /// Some of the sandboxes that nobody holds, and that need a node now.
    pub async fn due(&self) -> Result<Vec<String>> {
        let query = "SELECT id FROM sandboxes WHERE node IS NULL AND due <= unixepoch() \
                     ORDER BY random() LIMIT 1000";
        self.query(query).column().await
    }

    /// Records, each with its node.
    pub async fn search<R: DeserializeOwned>(
        &self,
        search: &Search<'_>,
    ) -> Result<Vec<(R, Option<String>)>> {
        let (beyond, order, start) =
            if search.ascending { (">", "ASC", i64::MIN) } else { ("<", "DESC", i64::MAX) };
        let query = self.query(format!(
            "SELECT record, node FROM sandboxes WHERE owner = $1 AND (started_at, id) {beyond} ($2, $3) \
             AND ($4 = '[]' OR labels @> $4::jsonb) ORDER BY started_at {order}, id {order} LIMIT $5"
        ));
        let (at, id) = search.after.clone().unwrap_or((start, String::new()));
        let query = query.bind(search.owner).bind(at).bind(&id).json(search.labels)?;
        let rows: Vec<(String, _)> = query.bind(search.limit).pace(Pace::Aside).rows().await?;
        let (records, nodes): (_, Vec<_>) = rows.into_iter().unzip();
        Ok(parse_all(records)?.into_iter().zip(nodes).collect())
    }

    /// At one moment: how many of an owner's sandboxes run besides `id`, and how many locks there
    /// are whose names begin with `prefix`.
    pub async fn running_and_locked(
        &self,
        owner: &str,
        id: &str,
        prefix: &str,
    ) -> Result<[i64; 2]> {
        let query = self.query(
            "SELECT (SELECT count(*) FROM sandboxes WHERE owner = $1 AND id <> $2 \
                 AND labels @> '[\"running\"]'), \
             (SELECT count(*) FROM locks WHERE substr(name, 1, length($3)) = $3)",
        );
        let query = query.bind(owner).bind(id).bind(prefix).pace(Pace::Aside);
        Ok(query.rows::<(i64, i64)>().await?.pop().unwrap_or_default().into())
    }

    /// The ID and access token of each sandbox that runs, or that a request would resume.
    pub async fn tokens(&self) -> Result<Vec<(String, String)>> {
        // Only names come before it in a record, and a quote in any of those is escaped.
        let query = r#"SELECT id, split_part(split_part(record, '"access_token":"', 2), '"', 1) FROM sandboxes
            WHERE labels @> '["running"]' OR record LIKE '%"auto_resume":true%'"#;
        self.query(query).pace(Pace::Aside).rows().await
    }
}
