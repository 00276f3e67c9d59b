//! One statement, for whichever database there is.

use std::borrow::Cow;
use std::time::Duration;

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

/// Binds the values to `$make`'s query, and has `$send` run it.
macro_rules! run {
    ($query:ident, $make:path, $send:ident) => {{
        let Query { database, sql, values, pace } = $query;
        macro_rules! bound {
            () => {
                values.into_iter().fold($make(AssertSqlSafe(sql)), |query, value| match value {
                    Value::Text(text) => query.bind(text),
                    Value::Number(number) => query.bind(number),
                    Value::Truth(truth) => query.bind(truth),
                    Value::Bytes(bytes) => query.bind(bytes),
                })
            };
        }
        match database {
            Database::Sqlite(sqlite) => {
                let reads = matches!(pace, Pace::Aside | Pace::Slow);
                let mut db = if reads { &sqlite.reader } else { &sqlite.db }.lock().await;
                Ok(bound!().$send(&mut *db).await?.into_answer())
            }
            Database::Postgres(postgres) => {
                let work = async {
                    let _turn = match pace {
                        Pace::Urgent | Pace::Lease => None,
                        _ => postgres.turns.acquire().await.ok(),
                    };
                    let mut connection = postgres.take(pace).await?;
                    let is_kept = !postgres.is_pooled && !matches!(pace, Pace::Aside | Pace::Slow);
                    let result = bound!().persistent(is_kept).$send(&mut connection).await;
                    postgres.finish(connection, pace, result.map(Answer::into_answer)).await
                };
                let limit = Duration::from_secs(if pace == Pace::Slow { 900 } else { 15 });
                let answer = tokio::time::timeout(limit, Box::pin(work)).await;
                answer.unwrap_or_else(|_| Err(Postgres::silent()))
            }
        }
    }};
}

/// What the two drivers' results have in common.
trait Answer<T> {
    fn into_answer(self) -> T;
}

impl<T> Answer<Self> for Vec<T> {
    fn into_answer(self) -> Self {
        self
    }
}

impl Answer<bool> for sqlx::sqlite::SqliteQueryResult {
    fn into_answer(self) -> bool {
        self.rows_affected() > 0
    }
}

impl Answer<bool> for sqlx::postgres::PgQueryResult {
    fn into_answer(self) -> bool {
        self.rows_affected() > 0
    }
}

impl Query<'_> {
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
        run!(self, sqlx::query, execute)
    }

    pub(crate) async fn run(self) -> Result<()> {
        self.changes().await.map(drop)
    }

    pub(crate) async fn rows<T: Row + Send + Unpin>(self) -> Result<Vec<T>> {
        run!(self, sqlx::query_as::<_, T>, fetch_all)
    }

    pub(crate) async fn column<T: Send + Unpin>(self) -> Result<Vec<T>>
    where
        (T,): Row,
    {
        Ok(self.rows::<(T,)>().await?.into_iter().map(|(value,)| value).collect())
    }
}
