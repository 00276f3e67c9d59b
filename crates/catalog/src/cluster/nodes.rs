//! Nodes and their leases, the locks that last as long as those, and where builds are.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::query::Pace;
use crate::{Catalog, Result};

/// One process's claim to a node's name.
#[derive(Clone)]
pub struct Lease {
    pub node: String,
    pub token: String,
    pub seconds: u32,
}

pub struct NodeRow<R> {
    pub id: String,
    /// It takes new sandboxes.
    pub is_open: bool,
    /// For how long its lease has been over, if it is.
    pub lapsed: Option<Duration>,
    pub report: R,
}

impl Catalog {
    /// Starts or renews a lease. False if a process other than `predecessor` has one on that name.
    pub async fn renew(
        &self,
        lease: &Lease,
        predecessor: &str,
        is_open: bool,
        report: &impl Serialize,
    ) -> Result<bool> {
        let query = self.query(
            "INSERT INTO nodes VALUES ($1, $2, now() + $3 * interval '1s', $4, $5) ON CONFLICT (id) \
             DO UPDATE SET token = $2, until = excluded.until, is_open = $4, report = $5 \
             WHERE nodes.token IN ($2, $6) OR nodes.until < now()",
        );
        let query = query.bind(&lease.node).bind(&lease.token).bind(lease.seconds).bind(is_open);
        query.json(report)?.bind(predecessor).pace(Pace::Lease).changes().await
    }

    /// Forgets a node that holds no sandbox.
    pub async fn leave(&self, lease: &Lease) -> Result<()> {
        let query = "DELETE FROM nodes WHERE id = $1 AND token = $2 \
                     AND NOT EXISTS (SELECT FROM sandboxes WHERE node = $1)";
        self.query(query).bind(&lease.node).bind(&lease.token).run().await
    }

    /// All, or one, in the order of their names. A report that cannot be read is `None`.
    pub async fn nodes<R: DeserializeOwned>(
        &self,
        id: Option<&str>,
    ) -> Result<Vec<NodeRow<Option<R>>>> {
        let query = self.query(
            "SELECT id, is_open, floor(extract(epoch FROM now() - until) * 1000)::bigint, report \
             FROM nodes WHERE $1 IS NULL OR id = $1 ORDER BY id",
        );
        // Any client can have one looked up.
        let pace = if id.is_some() { Pace::Usual } else { Pace::Urgent };
        let rows: Vec<(_, _, i64, String)> = query.bind(id).pace(pace).rows().await?;
        let node = |(id, is_open, over, report): (_, _, i64, String)| NodeRow {
            id,
            is_open,
            lapsed: over.try_into().ok().map(Duration::from_millis),
            report: serde_json::from_str(&report).ok(),
        };
        Ok(rows.into_iter().map(node).collect())
    }

    /// Takes a lock that is free or has lapsed, or keeps one that has this token.
    pub async fn try_lock(&self, name: &str, token: &str, seconds: u32) -> Result<bool> {
        let query = self.query(
            "INSERT INTO locks SELECT $1, $2, now() + $3 * interval '1s' \
             WHERE NOT EXISTS (SELECT FROM locks WHERE name = $1 AND token <> $2 AND until >= now()) \
             ON CONFLICT (name) DO UPDATE SET token = $2, until = excluded.until \
             WHERE locks.token = $2 OR locks.until < now()",
        );
        query.bind(name).bind(token).bind(seconds).changes().await
    }

    /// False if nobody has any of these tokens any more.
    pub async fn renew_locks(&self, tokens: &[String], seconds: u32) -> Result<bool> {
        let query = "UPDATE locks SET until = now() + $2 * interval '1s' \
                     WHERE token IN (SELECT value FROM json_each($1))";
        self.query(query).json(tokens)?.bind(seconds).pace(Pace::Urgent).changes().await
    }

    pub async fn unlock(&self, name: &str, token: &str) -> Result<()> {
        let query = self.query("DELETE FROM locks WHERE name = $1 AND token = $2");
        query.bind(name).bind(token).run().await
    }

    /// Removes the locks that have lapsed, of those whose names begin with `prefix`.
    pub async fn remove_lapsed_locks(&self, prefix: &str) -> Result<()> {
        let query = "DELETE FROM locks WHERE substr(name, 1, length($1)) = $1 AND until < now()";
        self.query(query).bind(prefix).run().await
    }

    /// The home of `name`. It becomes `node`, unless it is another that takes new work.
    pub async fn settle(&self, name: &str, node: &str) -> Result<String> {
        let query = self.query(
            "INSERT INTO homes VALUES ($1, $2, now()) ON CONFLICT (name) DO UPDATE SET used_at = now(), \
             node = coalesce((SELECT id FROM nodes WHERE id = homes.node AND is_open AND until > now()), $2) \
             RETURNING node",
        );
        Ok(query.bind(name).bind(node).column().await?.pop().unwrap_or_else(|| node.to_owned()))
    }

    /// The home of the first of `names` that has one with a lease.
    pub async fn home(&self, names: &[String]) -> Result<Option<String>> {
        let query = "SELECT node FROM json_each($1) JOIN homes ON name = value \
                     JOIN nodes ON id = node AND until > now() ORDER BY key LIMIT 1";
        Ok(self.query(query).json(names)?.column().await?.pop())
    }

    /// Forgets the nodes, homes and locks that have had no use for a day.
    pub async fn expire_nodes(&self) -> Result<()> {
        let query = "WITH homes AS (DELETE FROM homes WHERE used_at < now() - interval '1d'), \
             locks AS (DELETE FROM locks WHERE until < now() - interval '1d') \
             DELETE FROM nodes WHERE until < now() - interval '1d' \
             AND NOT EXISTS (SELECT FROM sandboxes WHERE node = nodes.id)";
        self.query(query).run().await
    }
}
