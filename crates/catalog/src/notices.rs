//! The table of webhook notices that wait for their receivers.

use serde_json::json;

use crate::{Catalog, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct NoticeRow {
    /// Names the receiver.
    pub hook: String,
    pub id: String,
    /// Where it happened. Empty outside a cluster.
    pub node: String,
    pub sandbox: String,
    pub body: String,
}

impl Catalog {
    /// Appends those that are not there yet, so it can be repeated when its outcome is unknown.
    pub async fn add_notices(&self, rows: &[NoticeRow]) -> Result<()> {
        let query = self.query(self.either(
            "INSERT OR IGNORE INTO notices SELECT value->>0, value->>1, value->>2, value->>3, \
             value->>4, unixepoch() FROM json_each($1) ORDER BY key",
            "INSERT INTO notices (hook, id, node, sandbox, body, at) \
             SELECT it->>0, it->>1, it->>2, it->>3, it->>4, unixepoch() \
             FROM jsonb_array_elements($1::jsonb) WITH ORDINALITY AS t(it, place) ORDER BY place \
             ON CONFLICT DO NOTHING",
        ));
        let columns = |it: &NoticeRow| json!([it.hook, it.id, it.node, it.sandbox, it.body]);
        query.json(&rows.iter().map(columns).collect::<Vec<_>>())?.run().await
    }

    /// A receiver's oldest.
    pub async fn notices(&self, hook: &str, limit: u32) -> Result<Vec<NoticeRow>> {
        let query = "SELECT hook, id, node, sandbox, body FROM notices WHERE hook = $1 \
                     ORDER BY rowid LIMIT $2";
        let rows = self.query(query).bind(hook).bind(limit).rows().await?;
        let row = |(hook, id, node, sandbox, body)| NoticeRow { hook, id, node, sandbox, body };
        Ok(rows.into_iter().map(row).collect())
    }

    pub async fn remove_notice(&self, NoticeRow { hook, id, .. }: &NoticeRow) -> Result<()> {
        let query = self.query("DELETE FROM notices WHERE hook = $1 AND id = $2");
        query.bind(hook).bind(id).run().await
    }
}
