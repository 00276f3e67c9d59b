//! Durable records of sandboxes, templates, volumes and keys, and of the layers that they use.
//!
//! A change survives the death of the process once it returns, and a power cut once a later
//! [`Catalog::sync`] returns. Changes are never reordered, and each is whole or absent.
//!
//! One node keeps them in SQLite, and a cluster in PostgreSQL. There a change that fails may have
//! been made all the same. What is in `cluster` needs PostgreSQL.

mod cache;
mod cluster;
mod copies;
mod histories;
mod keys;
mod notices;
mod postgres;
mod query;
mod recent;
mod recordings;
mod requests;
mod resources;
mod sandboxes;
mod settings;
mod sqlite;
mod templates;
mod turns;
mod volumes;

pub use cluster::{Held, Labelled, Lease, NodeRow, Search};
pub use copies::{Holder, ObjectRow, Totals};
pub use histories::{EventRow, HistoryFilter, HistoryRow, RunRow};
pub use keys::KeyRow;
pub use notices::NoticeRow;
pub use query::{Interceptor, Statement};
pub use resources::Kind;
pub use sandboxes::SandboxRow;
pub use templates::{Cursor, Filter, TemplateKey, TemplateRow, Usage};
pub use turns::TurnRow;

use std::path::Path;
use std::sync::Arc;

use coppice_layers::LayerId;
use serde::de::DeserializeOwned;

use crate::postgres::Postgres;
use crate::sqlite::Sqlite;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // The driver's message includes its source.
    #[error("the catalog failed: {0}")]
    Database(sqlx::Error),
    #[error("the catalog cannot be reached: {0}")]
    Away(String),
    #[error("the catalog cannot be used: {0}")]
    Unusable(String),
    #[error("cannot sync the catalog")]
    Sync(#[from] std::io::Error),
    #[error("a record in the catalog is unreadable")]
    Record(#[from] serde_json::Error),
    #[error("the catalog has format {0}, which is newer than this Coppice; upgrade Coppice")]
    TooNew(u32),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

fn parse_all<T: DeserializeOwned>(texts: Vec<String>) -> Result<Vec<T>> {
    texts.iter().map(|text| Ok(serde_json::from_str(text)?)).collect()
}

/// For values that JSON would have in quotes.
fn parse_words<T: DeserializeOwned>(words: Vec<impl Into<serde_json::Value>>) -> Result<Vec<T>> {
    words.into_iter().map(|word| Ok(serde_json::from_value(word.into())?)).collect()
}

/// What a sandbox or its history is found by, for one pair of its metadata.
pub fn label(key: &str, value: &str) -> String {
    serde_json::json!([key, value]).to_string()
}

pub struct Catalog(Database);

#[allow(clippy::large_enum_variant, reason = "a process has one")]
enum Database {
    Sqlite(Arc<Sqlite>, Option<Arc<dyn Interceptor>>),
    Postgres(Postgres),
}

impl Catalog {
    /// Opens a node's own catalog, making it or bringing it up to date.
    pub async fn open(path: &Path) -> Result<Self> {
        Ok(Self(Database::Sqlite(Sqlite::open(path).await?.into(), None)))
    }

    /// The same for a cluster's, at a `postgres://` URL.
    pub async fn connect(url: &str) -> Result<Self> {
        Ok(Self(Database::Postgres(Postgres::connect(url).await?)))
    }

    /// Another handle on a SQLite catalog, whose statements all pass `interceptor`.
    pub fn intercepted(&self, interceptor: Arc<dyn Interceptor>) -> Option<Self> {
        let Database::Sqlite(sqlite, _) = &self.0 else { return None };
        Some(Self(Database::Sqlite(sqlite.clone(), Some(interceptor))))
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.0, Database::Postgres(_))
    }

    /// Makes every earlier change durable.
    pub async fn sync(&self) -> Result<()> {
        match &self.0 {
            Database::Sqlite(sqlite, _) => sqlite.sync().await,
            Database::Postgres(_) => Ok(()),
        }
    }

    /// Those of `layers` that no record uses.
    pub async fn unused(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        let query = self.either(
            "SELECT value FROM json_each($1) \
             WHERE NOT EXISTS (SELECT 1 FROM layer_uses WHERE layer = value)",
            "SELECT value FROM json_each($1) WHERE holder_of(value) IS NULL",
        );
        let mut unused = Vec::new();
        for some in layers.chunks(2000) {
            unused.extend(self.query(query).json(some)?.column::<String>().await?);
        }
        parse_words(unused)
    }
}
