//! Makes a cluster's tables, and brings them up to date.
//!
//! The table `migrations` has a row for each format that the database has had, and a program
//! refuses a later format than its own. A migration that only adds keeps the format, so that
//! programs from before it can still start. The setting `schema` counts those of both kinds.

use sqlx::{PgConnection, Row};

use super::{has_code, run};
use crate::{Error, Result};

/// Applied in order. Each has the format that the database is in after it.
const MIGRATIONS: [(&str, u32); 4] = [
    (include_str!("../../migrations/postgres/1.sql"), 1),
    (include_str!("../../migrations/postgres/2.sql"), 1),
    (include_str!("../../migrations/postgres/3.sql"), 1),
    (include_str!("../../migrations/postgres/4.sql"), 1),
];

/// It needs no right to create anything, unless a migration is due.
pub(super) async fn migrate(db: &mut PgConnection) -> Result<()> {
    run(
        db,
        "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(hashtext('coppice'))",
    )
    .await?;
    let is_new = number(db, "SELECT count(to_regclass('migrations'))").await? == 0;
    let (format, applied) = if is_new {
        (0, 0)
    } else {
        let applied = "SELECT coalesce(max(value::bigint), 1) FROM settings WHERE name = 'schema'";
        (number(db, "SELECT count(*) FROM migrations").await?, number(db, applied).await?)
    };
    if MIGRATIONS.iter().all(|&(_, known)| known < format) {
        return Err(Error::TooNew(format));
    }
    let mut script = String::from(if is_new {
        "CREATE TABLE migrations (at TIMESTAMPTZ NOT NULL);"
    } else {
        ""
    });
    for ((migration, format), count) in MIGRATIONS.into_iter().zip(1..).skip(applied as usize) {
        script += &format!(
            "{migration}; \
             INSERT INTO migrations SELECT now() WHERE (SELECT count(*) FROM migrations) < {format}; \
             INSERT INTO settings VALUES ('schema', '{count}') \
             ON CONFLICT (name) DO UPDATE SET value = excluded.value;"
        );
    }
    run(db, &(script + "COMMIT")).await.map_err(|error| match has_code(&error, &["42501"]) {
        true => Error::Unusable(format!(
            "its tables must be made or upgraded, and this role may not: first start a node or a \
             gateway as the role that owns them ({error})"
        )),
        false => error.into(),
    })
}

async fn number(db: &mut PgConnection, query: &'static str) -> Result<u32> {
    let number: i64 = sqlx::raw_sql(query).fetch_one(db).await?.try_get(0)?;
    Ok(number.try_into().unwrap_or(u32::MAX))
}
