//! A cluster's database, and the connections to it.
//!
//! The driver's own pool makes a round trip with no time limit whenever a connection comes back.
//! That doubles the cost of a statement, and a partition would leave the pool full of waiters.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection, PgConnection};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::{Error, Result};

/// Applied in order. The table `migrations` has a row for each that the database has had.
const MIGRATIONS: &[&str] = &[include_str!("../migrations/postgres/1.sql")];
const CONNECTIONS: usize = 16;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// A connection that was idle for this long is tried before it is used.
const TRUSTED: Duration = Duration::from_millis(500);
const KEPT: Duration = Duration::from_secs(15);

pub(crate) struct Postgres {
    options: PgConnectOptions,
    /// The one that was used last is on top.
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    pub(crate) turns: Semaphore,
}

impl Postgres {
    pub(crate) async fn connect(url: &str) -> Result<Self> {
        let options = url.parse::<PgConnectOptions>()?.application_name("coppice");
        let (options, idle) = (options.disable_statement_logging(), Mutex::default());
        let this = Self { options, idle, turns: Semaphore::new(CONNECTIONS) };
        let mut connection = this.take().await?;
        let mut transaction = connection.begin().await?;
        let begin = "SET LOCAL client_min_messages = error; \
                     SELECT pg_advisory_xact_lock(hashtext('coppice')); \
                     CREATE TABLE IF NOT EXISTS migrations (at TIMESTAMPTZ NOT NULL)";
        sqlx::raw_sql(begin).execute(&mut *transaction).await?;
        let count = sqlx::query_scalar("SELECT count(*) FROM migrations");
        let version: i64 = count.fetch_one(&mut *transaction).await?;
        let version = u32::try_from(version).unwrap_or(u32::MAX);
        for &migration in MIGRATIONS.get(version as usize..).ok_or(Error::TooNew(version))? {
            sqlx::raw_sql(migration).execute(&mut *transaction).await?;
            sqlx::raw_sql("INSERT INTO migrations SELECT now()").execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        this.finish(connection, Ok(())).map(|()| this)
    }

    pub(crate) async fn take(&self) -> Result<PgConnection> {
        let idle = self.idle.lock().pop();
        if let Some((mut connection, since)) = idle {
            if since.elapsed() < TRUSTED
                || timeout(2 * TRUSTED, connection.ping()).await.is_ok_and(|ping| ping.is_ok())
            {
                return Ok(connection);
            }
            self.idle.lock().clear();
        }
        match timeout(CONNECT_LIMIT, self.options.connect()).await {
            Ok(connected) => connected.map_err(|error| Error::Away(error.to_string())),
            Err(_) => Err(Self::silent()),
        }
    }

    /// Takes a connection back, unless `result` says that it is broken.
    pub(crate) fn finish<T>(&self, connection: PgConnection, result: sqlx::Result<T>) -> Result<T> {
        let mut idle = self.idle.lock();
        if let Some(error) = result.as_ref().err().filter(|error| is_outage(error)) {
            idle.clear();
            return Err(Error::Away(error.to_string()));
        }
        idle.retain(|(_, since)| since.elapsed() < KEPT);
        idle.push((connection, Instant::now()));
        Ok(result?)
    }

    pub(crate) fn silent() -> Error {
        Error::Away("it does not answer".into())
    }
}

fn is_outage(error: &sqlx::Error) -> bool {
    match error {
        // A failed connection, a shutdown, or a primary that has become a replica.
        sqlx::Error::Database(error) => error
            .code()
            .is_some_and(|code| ["08", "57P", "25006"].iter().any(|it| code.starts_with(it))),
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_) => true,
        _ => false,
    }
}
