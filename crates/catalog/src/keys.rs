//! The table of API keys.

use crate::{Catalog, Result};

#[derive(Clone, Debug)]
pub struct KeyRow {
    pub name: String,
    pub hash: String,
    pub max_sandboxes: Option<u32>,
    /// Seconds since the Unix epoch.
    pub created_at: i64,
}

impl Catalog {
    /// False if the name is taken.
    pub async fn add_key(&self, key: &KeyRow) -> Result<bool> {
        let query = self.query("INSERT INTO keys VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING");
        let query = query.bind(&key.name).bind(&key.hash).bind(key.max_sandboxes.map(i64::from));
        query.bind(key.created_at).changes().await
    }

    /// False if there is none of that name.
    pub async fn remove_key(&self, name: &str) -> Result<bool> {
        self.query("DELETE FROM keys WHERE name = $1").bind(name).changes().await
    }

    pub async fn keys(&self) -> Result<Vec<KeyRow>> {
        let rows = self.query("SELECT name, hash, max_sandboxes, created_at FROM keys").rows();
        let key = |(name, hash, most, created_at): (_, _, Option<i64>, _)| KeyRow {
            name,
            hash,
            max_sandboxes: most.and_then(|most| most.try_into().ok()),
            created_at,
        };
        Ok(rows.await?.into_iter().map(key).collect())
    }
}
