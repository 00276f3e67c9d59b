//! A node's own database.

use std::path::{Path, PathBuf};

use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection};
use tokio::sync::Mutex;

use crate::templates::Recent;
use crate::{Error, Result};

/// Applied in order. The database's `user_version` counts those that it has had.
const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/1.sql"),
    include_str!("../migrations/2.sql"),
    include_str!("../migrations/3.sql"),
    include_str!("../migrations/4.sql"),
];

pub(crate) struct Sqlite {
    pub(crate) db: Mutex<SqliteConnection>,
    /// For long reads, which would otherwise hold up every change.
    pub(crate) reader: Mutex<SqliteConnection>,
    pub(crate) templates: Recent,
    log: PathBuf,
}

impl Sqlite {
    pub(crate) async fn open(path: &Path) -> Result<Self> {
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
        Ok(Self { db: Mutex::new(db), reader, templates: Recent::default(), log: log.into() })
    }

    /// A commit is in the write-ahead log, or was synced by the checkpoint that took it from
    /// there. Syncing the log here, and not in the commit, lets other changes pass meanwhile.
    pub(crate) async fn sync(&self) -> Result<()> {
        let log = self.log.clone();
        Ok(coppice_supervise::unblock(|| std::fs::File::open(log)?.sync_data()).await??)
    }
}
