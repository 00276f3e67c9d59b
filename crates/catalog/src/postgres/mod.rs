//! A cluster's database, and the connections to it.
//!
//! The driver's own pool makes a round trip with no time limit whenever a connection comes back.
//! That doubles the cost of a statement, and a partition would leave the pool full of waiters.

mod options;
mod schema;

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection, Row};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::query::Pace;
use crate::{Error, Result};

/// A process takes this share of the server's `max_connections`, within the two bounds.
const SHARE: usize = 16;
const LEAST_CONNECTIONS: usize = 4;
const MOST_CONNECTIONS: usize = 16;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// How long to wait for a connection to come back, when the server takes no new one.
const CROWDED_PAUSE: Duration = Duration::from_millis(50);
/// A connection that was idle for this long is tried before it is used.
const TRUSTED: Duration = Duration::from_millis(500);
const KEPT: Duration = Duration::from_secs(15);

/// What the catalog's statements rely on, whatever the server's defaults are. The last shows
/// whether a session has kept them.
const SESSION: [(&str, &str); 3] = [
    ("synchronous_commit", "on"),
    ("default_transaction_isolation", "read committed"),
    ("coppice.session", "on"),
];
/// The same for one transaction. A client that is cut off in it must not keep its row locks.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; \
                     SET LOCAL idle_in_transaction_session_timeout = '5s'";

type Idle = (PgConnection, Instant);

pub(crate) struct Postgres {
    options: PgConnectOptions,
    /// A pooler such as PgBouncer may give each transaction to another session, which has neither
    /// this client's settings nor its prepared statements.
    pub(crate) is_pooled: bool,
    /// The one that was used last is on top.
    idle: Mutex<Vec<Idle>>,
    /// Kept open for renewals of the lease alone, which then need no new one from a full server.
    reserved: Mutex<Option<Idle>>,
    pub(crate) turns: Semaphore,
}

impl Postgres {
    pub(crate) async fn connect(url: &str) -> Result<Self> {
        let plain = options::parse(url, |name| std::env::var(name).ok())?;
        let mut options = plain.clone().options(SESSION);
        let mut opened = open(&options).await?;
        // Poolers refuse settings at the start of a session, or else drop them.
        if opened.as_ref().is_err_and(|error| has_code(error, &["08P01", "0A000"])) {
            options = plain;
            opened = open(&options).await?;
        }
        let mut connection = opened.map_err(away)?;
        let facts = "SELECT current_setting('coppice.session', true) IS DISTINCT FROM 'on', \
             current_setting('transaction_read_only')::bool, current_setting('max_connections')::int";
        let facts = sqlx::raw_sql(facts).fetch_one(&mut connection).await?;
        let (is_pooled, most): (bool, i32) = (facts.try_get(0)?, facts.try_get(2)?);
        if facts.try_get(1)? {
            return Err(Error::Unusable("it is read-only: name the primary".into()));
        }
        schema::migrate(&mut connection).await?;
        let share = if is_pooled { usize::MAX } else { usize::try_from(most).unwrap_or(0) / SHARE };
        let turns = Semaphore::new(share.clamp(LEAST_CONNECTIONS, MOST_CONNECTIONS));
        let idle = vec![(connection, Instant::now())].into();
        Ok(Self { options, is_pooled, idle, reserved: Mutex::default(), turns })
    }

    /// A connection that is ready for one statement. It must go to [`Self::finish`].
    pub(crate) async fn take(&self, pace: Pace) -> Result<PgConnection> {
        let mut connection = self.idle_or_new(pace).await?;
        if self.is_pooled {
            run(&mut connection, BEGIN).await.map_err(|error| self.failure(error))?;
        }
        Ok(connection)
    }

    async fn idle_or_new(&self, pace: Pace) -> Result<PgConnection> {
        let began = Instant::now();
        loop {
            let reserved = self.reserved.lock().take_if(|_| pace == Pace::Lease);
            let idle = reserved.or_else(|| self.idle.lock().pop());
            if let Some((mut connection, since)) = idle {
                if since.elapsed() < TRUSTED
                    || timeout(2 * TRUSTED, connection.ping()).await.is_ok_and(|ping| ping.is_ok())
                {
                    return Ok(connection);
                }
                self.idle.lock().clear();
            }
            match open(&self.options).await? {
                // Too many connections. One of this process's own may soon be free.
                Err(error) if has_code(&error, &["53300"]) && began.elapsed() < CONNECT_LIMIT => {
                    sleep(CROWDED_PAUSE).await;
                }
                opened => return opened.map_err(away),
            }
        }
    }

    /// Takes a connection back, unless `result` says that it is broken.
    pub(crate) async fn finish<T>(
        &self,
        mut connection: PgConnection,
        pace: Pace,
        result: sqlx::Result<T>,
    ) -> Result<T> {
        let result = match result {
            Err(error) if is_outage(&error) => return Err(self.failure(error)),
            result => result,
        };
        // After a statement that failed, this rolls back.
        if self.is_pooled {
            run(&mut connection, "COMMIT").await.map_err(|error| self.failure(error))?;
        }
        if pace == Pace::Lease {
            *self.reserved.lock() = Some((connection, Instant::now()));
        } else {
            let mut idle = self.idle.lock();
            idle.retain(|(_, since)| since.elapsed() < KEPT);
            idle.push((connection, Instant::now()));
        }
        Ok(result?)
    }

    /// An outage has most likely broken the idle connections too.
    fn failure(&self, error: sqlx::Error) -> Error {
        if !is_outage(&error) {
            return error.into();
        }
        self.idle.lock().clear();
        away(error)
    }

    pub(crate) fn silent() -> Error {
        Error::Away("it does not answer".into())
    }
}

/// The outer error is silence, and the inner one a refusal.
async fn open(options: &PgConnectOptions) -> Result<sqlx::Result<PgConnection>> {
    timeout(CONNECT_LIMIT, options.connect()).await.map_err(|_| Postgres::silent())
}

/// Runs statements that have no values, and prepares none of them.
async fn run(connection: &mut PgConnection, script: &str) -> sqlx::Result<()> {
    sqlx::raw_sql(AssertSqlSafe(script)).execute(connection).await.map(drop)
}

fn away(error: sqlx::Error) -> Error {
    // The driver's own text ends with a line number in the server's source.
    Error::Away(
        error.as_database_error().map_or_else(|| error.to_string(), |it| it.message().into()),
    )
}

/// Whether its SQLSTATE begins with one of `codes`.
fn has_code(error: &sqlx::Error, codes: &[&str]) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    code.is_some_and(|code| codes.iter().any(|it| code.starts_with(it)))
}

fn is_outage(error: &sqlx::Error) -> bool {
    // A failed connection, a shutdown, a transaction that stood open for too long, or a primary
    // that has become a replica.
    has_code(error, &["08", "57P", "25P03", "25006"])
        || matches!(error, sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_))
}
