//! One statement, for whichever database there is.

use std::borrow::Cow;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, FromRow};

use crate::postgres::Postgres;
use crate::{Catalog, Database, Result};

pub(crate) trait Row: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> {}
impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow>> Row for T {}

pub(crate) enum Value {
    Text(Option<String>),
    Number(Option<i64>),
    Truth(bool),
    Bytes(Vec<u8>),
}

macro_rules! values {
    ($($from:ty => |$it:ident| $value:expr;)*) => {$(
        impl From<$from> for Value {
            fn from($it: $from) -> Self {
                $value
            }
        }
    )*};
}

values! {
    // PostgreSQL refuses a NUL. No stored name has one, or what stands in for it here.
    Option<&str> => |it| Self::Text(it.map(|text| text.replace('\0', "\u{fffd}")));
    &str => |it| Some(it).into();
    &String => |it| it.as_str().into();
    coppice_layers::LayerId => |it| Self::Text(Some(it.to_string()));
    Option<i64> => |it| Self::Number(it);
    i64 => |it| Self::Number(Some(it));
    u32 => |it| Self::Number(Some(it.into()));
    u64 => |it| Self::Number(Some(it.cast_signed()));
    bool => |it| Self::Truth(it);
    &[u8] => |it| Self::Bytes(it.into());
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    Usual,
    /// It waits for no other.
    Urgent,
    /// The same, on a connection that is kept for it. A process has one at a time.
    Lease,
    /// A read that may take a while, and whose best plan depends on its values.
    Aside,
    /// It goes through whole tables.
    Slow,
}

pub(crate) struct Query<'a> {
    database: &'a Database,
    sql: Cow<'static, str>,
    values: Vec<Value>,
    pace: Pace,
}

impl Catalog {
    pub(crate) fn query(&self, sql: impl Into<Cow<'static, str>>) -> Query<'_> {
        Query { database: &self.0, sql: sql.into(), values: Vec::new(), pace: Pace::Usual }
    }

    pub(crate) fn either<T>(&self, sqlite: T, postgres: T) -> T {
        if self.is_shared() { postgres } else { sqlite }
    }
}

/// Runs a statement, given its final text.
pub type Statement<'a> = Box<dyn FnOnce(String) -> BoxFuture<'a, Result<()>> + Send + 'a>;

/// Stands between a catalog and its database. The simulation delays statements here, fails them,
/// and puts PostgreSQL's into SQLite's dialect.
pub trait Interceptor: Send + Sync {
    fn intercept<'a>(&'a self, sql: String, run: Statement<'a>) -> BoxFuture<'a, Result<()>>;
}

/// Only the driver that ran the statement has rows.
#[derive(Default)]
struct Answer {
    sqlite: Vec<SqliteRow>,
    postgres: Vec<PgRow>,
    changed: u64,
}

/// A driver's query. It is a macro because the drivers share no trait for these values.
macro_rules! bound {
    ($sql:expr, $values:expr) => {
        $values.into_iter().fold(sqlx::query(AssertSqlSafe($sql)), |query, value| match value {
            Value::Text(text) => query.bind(text),
            Value::Number(number) => query.bind(number),
            Value::Truth(truth) => query.bind(truth),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    };
}

impl<'a> Query<'a> {
    /// Its future is boxed, so that the drivers' code is compiled here once and not in each caller.
    fn send(self, wants_rows: bool) -> BoxFuture<'a, Result<Answer>> {
        let Self { database, sql, values, pace } = self;
        let is_long = matches!(pace, Pace::Aside | Pace::Slow);
        Box::pin(async move {
            let mut answer = Answer::default();
            let Answer { sqlite: sqlite_rows, postgres: postgres_rows, changed } = &mut answer;
            match database {
                Database::Sqlite(sqlite, interceptor) => {
                    let run = move |sql: Cow<'static, str>| async move {
                        let db = if is_long && wants_rows { &sqlite.reader } else { &sqlite.db };
                        let (query, db) = (bound!(sql, values), &mut *db.lock().await);
                        match wants_rows {
                            true => *sqlite_rows = query.fetch_all(db).await?,
                            false => *changed = query.execute(db).await?.rows_affected(),
                        }
                        Ok(())
                    };
                    match interceptor {
                        Some(it) => {
                            it.intercept(sql.into(), Box::new(|sql| run(sql.into()).boxed()))
                                .await?
                        }
                        None => run(sql).await?,
                    }
                }
                Database::Postgres(postgres) => {
                    let work = async {
                        let _turn = match pace {
                            Pace::Urgent | Pace::Lease => None,
                            _ => postgres.turns.acquire().await.ok(),
                        };
                        let mut db = postgres.take(pace).await?;
                        let query = bound!(sql, values).persistent(!postgres.is_pooled && !is_long);
                        let result = match wants_rows {
                            true => query.fetch_all(&mut db).await.map(|it| *postgres_rows = it),
                            false => {
                                query.execute(&mut db).await.map(|it| *changed = it.rows_affected())
                            }
                        };
                        postgres.finish(db, pace, result).await
                    };
                    let limit = Duration::from_secs(if pace == Pace::Slow { 900 } else { 15 });
                    let ended = tokio::time::timeout(limit, Box::pin(work)).await;
                    ended.unwrap_or_else(|_| Err(Postgres::silent()))?;
                }
            }
            Ok(answer)
        })
    }

    pub(crate) fn bind(mut self, value: impl Into<Value>) -> Self {
        self.values.push(value.into());
        self
    }

    pub(crate) fn json(self, value: &(impl Serialize + ?Sized)) -> Result<Self> {
        Ok(self.bind(Value::Text(Some(serde_json::to_string(value)?))))
    }

    pub(crate) fn pace(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }

    /// Says whether it changed any row.
    pub(crate) async fn changes(self) -> Result<bool> {
        Ok(self.send(false).await?.changed > 0)
    }

    pub(crate) async fn run(self) -> Result<()> {
        self.changes().await.map(drop)
    }

    pub(crate) async fn rows<T: Row + Send + Unpin>(self) -> Result<Vec<T>> {
        let Answer { sqlite, postgres, .. } = self.send(true).await?;
        let rows = sqlite.iter().map(T::from_row).chain(postgres.iter().map(T::from_row));
        Ok(rows.collect::<sqlx::Result<_>>()?)
    }

    pub(crate) async fn column<T: Send + Unpin>(self) -> Result<Vec<T>>
    where
        (T,): Row,
    {
        Ok(self.rows::<(T,)>().await?.into_iter().map(|(value,)| value).collect())
    }
}
