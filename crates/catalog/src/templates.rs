//! The table of templates. A snapshot is a template that names the sandbox it came from.

use coppice_layers::LayerId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Row};

use crate::{Catalog, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TemplateKey {
    pub id: String,
    pub tag: String,
    pub owner: String,
    pub name: Option<String>,
}

#[derive(Clone, Debug)]
pub struct TemplateRow<R> {
    pub key: TemplateKey,
    pub source: Option<String>,
    /// Microseconds since the Unix epoch.
    pub created_at: i64,
    /// Kept by the catalog, and ignored on writing.
    pub usage: Usage,
    pub record: R,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub spawn_count: u64,
    /// Seconds since the Unix epoch.
    pub last_spawned_at: Option<i64>,
}

/// The place of a row in a listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cursor(i64, String, String);

impl<R> TemplateRow<R> {
    pub fn cursor(&self) -> Cursor {
        Cursor(self.created_at, self.key.id.clone(), self.key.tag.clone())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Lists snapshots instead of templates made from images.
    pub snapshots: bool,
    pub source: Option<String>,
    /// A name or an ID.
    pub name: Option<String>,
    pub tag: Option<String>,
    pub after: Option<Cursor>,
    pub limit: u32,
}

fn parse<R: DeserializeOwned>(row: &SqliteRow) -> Result<TemplateRow<R>> {
    Ok(TemplateRow {
        key: TemplateKey {
            id: row.try_get("id")?,
            tag: row.try_get("tag")?,
            owner: row.try_get("owner")?,
            name: row.try_get("name")?,
        },
        source: row.try_get("source")?,
        created_at: row.try_get("created_at")?,
        usage: Usage {
            spawn_count: row.try_get("spawn_count")?,
            last_spawned_at: row.try_get("last_spawned_at")?,
        },
        record: serde_json::from_str(row.try_get("record")?)?,
    })
}

impl Catalog {
    pub async fn put_template<R: Serialize>(
        &self,
        row: &TemplateRow<R>,
        layers: &[LayerId],
        state: &[u8],
    ) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO templates (id, tag, owner, name, source, created_at, layers, record, state) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) \
             ON CONFLICT (id, tag) DO UPDATE SET source = $5, layers = $7, record = $8, state = $9",
        );
        let TemplateKey { id, tag, owner, name } = &row.key;
        let query = query.bind(id).bind(tag).bind(owner).bind(name).bind(&row.source);
        let query = query.bind(row.created_at).bind(serde_json::to_string(layers)?);
        let query = query.bind(serde_json::to_string(&row.record)?).bind(state);
        query.execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    /// The rows of a template, each with its device state: one tag, or all. An ID wins over a name.
    pub async fn template<R: DeserializeOwned>(
        &self,
        owner: &str,
        id_or_name: &str,
        tag: Option<&str>,
    ) -> Result<Vec<(TemplateRow<R>, Vec<u8>)>> {
        let query = sqlx::query(
            "SELECT * FROM templates WHERE +owner = $1 AND ($3 IS NULL OR tag = $3) AND id = coalesce( \
                 (SELECT id FROM templates WHERE id = $2 AND +owner = $1), \
                 (SELECT id FROM templates WHERE owner = $1 AND name = $2))",
        );
        let query = query.bind(owner).bind(id_or_name).bind(tag);
        let rows = query.fetch_all(&mut *self.db.lock().await).await?;
        rows.iter().map(|row| Ok((parse(row)?, row.try_get("state")?))).collect()
    }

    /// Newest first.
    pub async fn templates<R: DeserializeOwned>(
        &self,
        owner: &str,
        filter: &Filter,
    ) -> Result<Vec<TemplateRow<R>>> {
        // A filter that is sure to be given can use an index, and `+` keeps the others out of it.
        let rows = match filter {
            Filter { name: Some(_), .. } => {
                "+owner = $1 AND id IN (SELECT $4 UNION SELECT id FROM templates WHERE owner = $1 AND name = $4)"
            }
            Filter { source: Some(_), .. } => "+owner = $1 AND source = $3",
            _ => "owner = $1",
        };
        let query = sqlx::query(AssertSqlSafe(format!(
            "SELECT id, tag, owner, name, source, created_at, spawn_count, last_spawned_at, record \
             FROM templates WHERE {rows} AND (source IS NULL) = $2 \
             AND ($3 IS NULL OR source = $3) AND ($4 IS NULL OR $4 IN (name, id)) \
             AND ($5 IS NULL OR tag = $5) AND (created_at, id, tag) < ($6, $7, $8) \
             ORDER BY created_at DESC, id DESC, tag DESC LIMIT $9",
        )));
        let newest = || Cursor(i64::MAX, String::new(), String::new());
        let Cursor(created_at, id, tag) = filter.after.clone().unwrap_or_else(newest);
        let query = query.bind(owner).bind(!filter.snapshots).bind(&filter.source);
        let query = query.bind(&filter.name).bind(&filter.tag).bind(created_at).bind(id).bind(tag);
        let rows = query.bind(filter.limit).fetch_all(&mut *self.db.lock().await).await?;
        rows.iter().map(parse).collect()
    }

    /// Removes one tag of a template, or all.
    pub async fn remove_template(&self, id: &str, tag: Option<&str>) -> Result<()> {
        let query = sqlx::query("DELETE FROM templates WHERE id = $1 AND ($2 IS NULL OR tag = $2)");
        query.bind(id).bind(tag).execute(&mut *self.db.lock().await).await?;
        Ok(())
    }
}
