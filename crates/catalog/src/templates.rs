//! The table of templates. A snapshot is a template that names the sandbox it came from.

use coppice_layers::LayerId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::query::Query;
use crate::{Catalog, Database, Result};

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

const COLUMNS: &str =
    "id, tag, owner, name, source, created_at, spawn_count, last_spawned_at, record";
type Name = Option<String>;
/// [`COLUMNS`], and a device state.
type Columns = (String, String, String, Name, Name, i64, i64, Option<i64>, String, Option<Vec<u8>>);

/// By owner, name and tag.
pub(crate) type Recent = crate::recent::Recent<[String; 3], Option<Columns>, 64>;

fn parse<R: DeserializeOwned>(columns: Columns) -> Result<(TemplateRow<R>, Vec<u8>)> {
    let (id, tag, owner, name, source, created_at, spawns, last_spawned_at, record, state) =
        columns;
    let (key, record) = (TemplateKey { id, tag, owner, name }, serde_json::from_str(&record)?);
    let usage = Usage { spawn_count: spawns.cast_unsigned(), last_spawned_at };
    Ok((TemplateRow { key, source, created_at, usage, record }, state.unwrap_or_default()))
}

impl Catalog {
    pub async fn put_template<R: Serialize>(
        &self,
        row: &TemplateRow<R>,
        layers: &[LayerId],
        state: &[u8],
    ) -> Result<()> {
        let query = self.query(
            "INSERT INTO templates (id, tag, owner, name, source, created_at, layers, record, state) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) \
             ON CONFLICT (id, tag) DO UPDATE SET source = $5, layers = $7, record = $8, state = $9",
        );
        let TemplateKey { id, tag, owner, name } = &row.key;
        let query = query.bind(id).bind(tag).bind(owner).bind(name.as_deref());
        let query = query.bind(row.source.as_deref()).bind(row.created_at);
        self.change_templates(query.json(layers)?.json(&row.record)?.bind(state)).await
    }

    async fn change_templates(&self, query: Query<'_>) -> Result<()> {
        let Database::Sqlite(sqlite, _) = &self.0 else { return query.run().await };
        sqlite.templates.change(None, query.run()).await
    }

    /// The test of the owner where another column must choose the index.
    pub(crate) fn is_owner(&self) -> &'static str {
        self.either("+owner = $1", "owner || '' = $1")
    }

    /// The rows of a template, each with its device state: one tag, or all. An ID wins over a name.
    pub async fn template<R: DeserializeOwned>(
        &self,
        owner: &str,
        id_or_name: &str,
        tag: Option<&str>,
    ) -> Result<Vec<(TemplateRow<R>, Vec<u8>)>> {
        self.template_rows(owner, id_or_name, tag).await?.into_iter().map(parse).collect()
    }

    /// One tag, for a start. A node's own database is asked only once, so its `usage` may be old.
    pub async fn template_to_start<R: DeserializeOwned>(
        &self,
        owner: &str,
        id_or_name: &str,
        tag: &str,
    ) -> Result<Option<(TemplateRow<R>, Vec<u8>)>> {
        let read =
            async { Result::Ok(self.template_rows(owner, id_or_name, Some(tag)).await?.pop()) };
        let Database::Sqlite(sqlite, _) = &self.0 else {
            return read.await?.map(parse).transpose();
        };
        let key = [owner, id_or_name, tag].map(Into::into);
        sqlite.templates.get(key, read, |_| true).await?.map(parse).transpose()
    }

    async fn template_rows(
        &self,
        owner: &str,
        id_or_name: &str,
        tag: Option<&str>,
    ) -> Result<Vec<Columns>> {
        let is_owner = self.is_owner();
        let query = self.query(format!(
            "SELECT {COLUMNS}, state FROM templates \
             WHERE {is_owner} AND ($3 IS NULL OR tag = $3) AND id = coalesce( \
                 (SELECT id FROM templates WHERE id = $2 AND {is_owner} LIMIT 1), \
                 (SELECT id FROM templates WHERE owner = $1 AND name = $2 LIMIT 1))",
        ));
        query.bind(owner).bind(id_or_name).bind(tag).rows().await
    }

    /// Newest first.
    pub async fn templates<R: DeserializeOwned>(
        &self,
        owner: &str,
        filter: &Filter,
    ) -> Result<Vec<TemplateRow<R>>> {
        // A filter that is sure to be given can use an index.
        let is_owner = self.is_owner();
        let rows = match filter {
            Filter { name: Some(_), .. } => format!(
                "{is_owner} AND id IN (SELECT $4 UNION SELECT id FROM templates WHERE owner = $1 AND name = $4)"
            ),
            Filter { source: Some(_), .. } => format!("{is_owner} AND source = $3"),
            _ => "owner = $1".to_owned(),
        };
        let query = self.query(format!(
            "SELECT {COLUMNS}, CAST(NULL AS BYTEA) FROM templates WHERE {rows} AND (source IS NULL) = $2 \
             AND ($3 IS NULL OR source = $3) AND ($4 IS NULL OR $4 IN (name, id)) \
             AND ($5 IS NULL OR tag = $5) AND (created_at, id, tag) < ($6, $7, $8) \
             ORDER BY created_at DESC, id DESC, tag DESC LIMIT $9",
        ));
        let newest = || Cursor(i64::MAX, String::new(), String::new());
        let Cursor(created_at, id, tag) = filter.after.clone().unwrap_or_else(newest);
        let query = query.bind(owner).bind(!filter.snapshots).bind(filter.source.as_deref());
        let query = query.bind(filter.name.as_deref()).bind(filter.tag.as_deref());
        let rows = query.bind(created_at).bind(&id).bind(&tag).bind(filter.limit).rows().await?;
        rows.into_iter().map(|columns| Ok(parse(columns)?.0)).collect()
    }

    /// Removes one tag of a template, or all.
    pub async fn remove_template(&self, id: &str, tag: Option<&str>) -> Result<()> {
        let query = self.query("DELETE FROM templates WHERE id = $1 AND ($2 IS NULL OR tag = $2)");
        self.change_templates(query.bind(id).bind(tag)).await
    }

    /// For a cluster, where counting in each create would make all of a template's take turns.
    pub async fn count_spawns(&self, id: &str, count: u32) -> Result<()> {
        let query = "UPDATE templates SET spawn_count = spawn_count + $2, \
                     last_spawned_at = unixepoch() WHERE id = $1";
        self.query(query).bind(id).bind(count).run().await
    }
}
