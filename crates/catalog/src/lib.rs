//! Durable records of sandboxes, templates, volumes and keys, and of the layers that they use.
//!
//! A change survives the death of the process once it returns, and a power cut once a later
//! [`Catalog::sync`] returns. Changes are never reordered, and each is whole or absent.

mod cache;
mod copies;
mod histories;
mod keys;
mod sandboxes;
mod templates;
mod volumes;

pub use copies::{Holder, ObjectRow, Totals};
pub use histories::{EventRow, HistoryRow};
pub use keys::KeyRow;
pub use sandboxes::SandboxRow;
pub use templates::{Cursor, Filter, TemplateKey, TemplateRow, Usage};

use std::path::{Path, PathBuf};

use coppice_layers::LayerId;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection};
use tokio::sync::Mutex;

/// Applied in order. The database's `user_version` counts those that it has had.
const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/1.sql"),
    include_str!("../migrations/2.sql"),
    include_str!("../migrations/3.sql"),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // The driver's message includes its source.
    #[error("the catalog failed: {0}")]
    Database(sqlx::Error),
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

fn parse_all<T: serde::de::DeserializeOwned>(texts: Vec<String>) -> Result<Vec<T>> {
    texts.iter().map(|text| Ok(serde_json::from_str(text)?)).collect()
}

pub struct Catalog {
    db: Mutex<SqliteConnection>,
    /// For long reads, which would otherwise hold up every change.
    reader: Mutex<SqliteConnection>,
    log: PathBuf,
}

impl Catalog {
    /// Opens the catalog, making it or bringing it up to date.
    pub async fn open(path: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        let options = options.journal_mode(SqliteJournalMode::Wal).disable_statement_logging();
        let mut db = options.clone().synchronous(SqliteSynchronous::Normal).connect().await?;
        let version: u32 = sqlx::query_scalar("PRAGMA user_version").fetch_one(&mut db).await?;
        let pending = MIGRATIONS.get(version as usize..).ok_or(Error::TooNew(version))?;
        for (migration, version) in pending.iter().zip(version + 1..) {
            let script = format!("{migration}; PRAGMA user_version = {version}");
            let mut transaction = db.begin().await?;
            sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut *transaction).await?;
            transaction.commit().await?;
        }
        let mut log = path.as_os_str().to_owned();
        log.push("-wal");
        if let Some(folder) = path.parent() {
            std::fs::File::open(folder)?.sync_all()?;
        }
        let reader = Mutex::new(options.read_only(true).connect().await?);
        Ok(Self { db: Mutex::new(db), reader, log: log.into() })
    }

    /// Makes every earlier change durable.
    ///
    /// A commit is in the write-ahead log, or was synced by the checkpoint that took it from
    /// there. Syncing the log here, and not in the commit, lets other changes pass meanwhile.
    pub async fn sync(&self) -> Result<()> {
        Ok(tokio::fs::File::open(&self.log).await?.sync_data().await?)
    }

    /// Those of `layers` that no record uses.
    pub async fn unused(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        let query = "SELECT json_group_array(value) FROM json_each($1) \
                     WHERE NOT EXISTS (SELECT 1 FROM layer_uses WHERE layer = value)";
        let query = sqlx::query_scalar(query).bind(serde_json::to_string(layers)?);
        let unused: String = query.fetch_one(&mut *self.db.lock().await).await?;
        Ok(serde_json::from_str(&unused)?)
    }
}
