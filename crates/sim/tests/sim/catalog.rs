//! One SQLite database stands for a cluster's PostgreSQL too. The catalog's own statements are put
//! into its dialect, so their conditions on leases and tenures are the ones under test.

use std::path::Path;
use std::time::Duration;

use coppice_catalog::{Catalog, Error, Interceptor, Result, Statement};
use futures_executor::block_on;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sqlx::sqlite::{SqliteConnectOptions, SqliteRow};
use sqlx::{AssertSqlSafe, ConnectOptions, FromRow, SqliteConnection};
use tokio::task::unconstrained;
use tokio::time::sleep;

use crate::determinism::wall_clock;
use crate::world::{Connection, Process};

/// What `migrations/postgres` has beyond a node's own tables. `xmin` changes with every write.
const CLUSTER_TABLES: &str = "BEGIN;
    ALTER TABLE sandboxes ADD started_at INTEGER; ALTER TABLE sandboxes ADD labels TEXT;
    ALTER TABLE sandboxes ADD node TEXT; ALTER TABLE sandboxes ADD tenure INTEGER;
    ALTER TABLE sandboxes ADD due INTEGER; ALTER TABLE sandboxes ADD seq INTEGER DEFAULT 0;
    ALTER TABLE sandboxes ADD xmin INTEGER DEFAULT 0;
    CREATE TRIGGER written AFTER UPDATE OF record, tenure ON sandboxes BEGIN
        UPDATE sandboxes SET xmin = xmin + 1 WHERE id = new.id; END;
    CREATE TABLE nodes (id TEXT PRIMARY KEY, token TEXT, until REAL, is_open BOOLEAN, report TEXT);
    CREATE TABLE locks (name TEXT PRIMARY KEY, token TEXT, until REAL);
    CREATE TABLE readers (layer TEXT, node TEXT, UNIQUE (layer, node));
    CREATE TABLE unused (layer TEXT PRIMARY KEY, since REAL);
    COMMIT";

/// Statements that SQLite has no likeness of, by how they begin.
const WHOLE: [(&str, &str); 4] = [
    (
        "WITH joined AS",
        "INSERT OR IGNORE INTO readers VALUES ($1, $2); \
         SELECT node FROM readers JOIN nodes ON id = node AND until > now() WHERE layer = $1 \
         AND readers.rowid < (SELECT rowid FROM readers WHERE layer = $1 AND node = $2) ORDER BY readers.rowid",
    ),
    ("UPDATE readers", "DELETE FROM readers WHERE layer = $1 AND node = $2"),
    ("WITH homes AS", "DELETE FROM locks WHERE until < now() - 86400"),
    (
        "WITH gone AS",
        "DELETE FROM objects WHERE layer IN (SELECT layer FROM unused WHERE since < now() - $1) \
         AND layer NOT IN (SELECT layer FROM layer_uses)",
    ),
];

/// Applied in order.
const PHRASES: [(&str, &str); 13] = [
    (
        "sandboxes VALUES",
        "sandboxes (id, owner, template_id, layers, record, state, started_at, labels, node, tenure, due) VALUES",
    ),
    (
        "floor(extract(epoch FROM now() - until) * 1000)::bigint",
        "CAST((now() - until) * 1000 + 1e9 AS INTEGER) - 1000000000",
    ),
    (
        "labels @> $4::jsonb",
        "NOT EXISTS (SELECT value FROM json_each($4) EXCEPT SELECT value FROM json_each(labels))",
    ),
    (r#"labels @> '["running"]'"#, r#"labels LIKE '%"running"%'"#),
    ("holder_of(layer) IS NOT NULL", "layer IN (SELECT layer FROM layer_uses)"),
    ("AS strays", "AS strays WHERE true"),
    ("xmin::text", "CAST(xmin AS TEXT)"),
    ("::jsonb", ""),
    (" * interval '1s'", ""),
    ("SELECT FROM", "SELECT 1 FROM"),
    (" FOR SHARE", ""),
    ("ORDER BY random()", "ORDER BY id"),
    ("now()", "unixepoch('subsec')"),
];

/// The database, and a connection of the checks' own.
pub struct Database {
    pub catalog: Catalog,
    own: Mutex<SqliteConnection>,
}

/// SQLite runs on a thread of its own. Waiting for it here keeps the paused clock where it is.
pub fn at_once<T>(work: impl Future<Output = T>) -> T {
    wall_clock();
    block_on(unconstrained(work))
}

impl Database {
    pub fn open(path: &Path, is_cluster: bool) -> Self {
        let catalog = at_once(Catalog::open(path)).unwrap();
        let options = SqliteConnectOptions::new().filename(path).disable_statement_logging();
        let database = Self { catalog, own: at_once(options.connect()).unwrap().into() };
        if is_cluster {
            database.rows::<()>(CLUSTER_TABLES);
        }
        database
    }

    pub fn rows<T: for<'r> FromRow<'r, SqliteRow> + Send + Unpin>(&self, sql: &str) -> Vec<T> {
        let own = &mut *self.own.lock();
        at_once(sqlx::query_as(AssertSqlSafe(sql)).fetch_all(own)).unwrap()
    }
}

impl Interceptor for Process {
    fn intercept<'a>(&'a self, sql: String, run: Statement<'a>) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let away = || Err(Error::Away("simulated".into()));
            sleep(Duration::from_millis(fastrand::u64(..3))).await;
            let connection = *self.host.connection.lock();
            let is_lost = connection == Connection::Flaky && fastrand::u8(..4) == 0;
            if connection == Connection::Cut {
                sleep(Duration::from_secs(if fastrand::bool() { 15 } else { 0 })).await;
            }
            // Only over a network can a statement take effect and its answer be lost.
            let is_only_answer_lost = self.world.is_cluster && fastrand::bool();
            if self.is_dead() || connection == Connection::Cut || is_lost && !is_only_answer_lost {
                return away();
            }
            let ran = at_once(run(if self.world.is_cluster {
                translate(sql.clone())
            } else {
                sql.clone()
            }));
            ran.unwrap_or_else(|error| panic!("{error}: {sql}"));
            sleep(Duration::from_millis(fastrand::u64(..3))).await;
            if is_lost || self.is_dead() { away() } else { Ok(()) }
        })
    }
}

fn translate(sql: String) -> String {
    let whole = WHOLE.iter().find(|(start, _)| sql.starts_with(start));
    let sql = whole.map_or(sql, |(_, whole)| (*whole).to_owned());
    PHRASES
        .iter()
        .fold(sql, |sql, (from, to)| if sql.contains(from) { sql.replace(from, to) } else { sql })
}
