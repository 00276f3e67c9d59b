//! A node's own database.

use std::path::{Path, PathBuf};

use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection};
use tokio::sync::Mutex;

use crate::{Error, Result, recordings, templates};

/// The oldest format that was released. Earlier ones cannot be opened.
const FIRST_FORMAT: u32 = 3;
/// The script that makes [`FIRST_FORMAT`], and then one for each later format. The database's
/// `user_version` is its format, or 0 while it is empty.
const MIGRATIONS: &[&str] = &[
    include_str!("../migrations/3.sql"),
    include_str!("../migrations/4.sql"),
    include_str!("../migrations/5.sql"),
    include_str!("../migrations/6.sql"),
];

pub(crate) struct Sqlite {
    pub(crate) db: Mutex<SqliteConnection>,
    /// For long reads, which would otherwise hold up every change.
    pub(crate) reader: Mutex<SqliteConnection>,
    pub(crate) templates: templates::Recent,
    pub(crate) recordings: recordings::Recent,
    log: PathBuf,
}

impl Sqlite {
    pub(crate) async fn open(path: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        let options = options.journal_mode(SqliteJournalMode::Wal).disable_statement_logging();
        let mut db = options.clone().synchronous(SqliteSynchronous::Normal).connect().await?;
        let version: u32 = sqlx::query_scalar("PRAGMA user_version").fetch_one(&mut db).await?;
        if (1..FIRST_FORMAT).contains(&version) {
            return Err(Error::Unusable(format!(
                "it has format {version}, from before the first release; use a new data folder"
            )));
        }
        let next = if version == 0 { FIRST_FORMAT } else { version.saturating_add(1) };
        let pending = MIGRATIONS.get((next - FIRST_FORMAT) as usize..);
        for (migration, version) in pending.ok_or(Error::TooNew(version))?.iter().zip(next..) {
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
        let (templates, recordings) = Default::default();
        Ok(Self { db: Mutex::new(db), reader, templates, recordings, log: log.into() })
    }

    /// A commit is in the write-ahead log, or was synced by the checkpoint that took it from
    /// there. Syncing the log here, and not in the commit, lets other changes pass meanwhile.
    pub(crate) async fn sync(&self) -> Result<()> {
        let log = self.log.clone();
        Ok(coppice_supervise::unblock(|| std::fs::File::open(log)?.sync_data()).await??)
    }
}
