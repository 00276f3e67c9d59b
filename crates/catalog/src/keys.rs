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
        let query = sqlx::query("INSERT OR IGNORE INTO keys VALUES ($1, $2, $3, $4)");
        let query =
            query.bind(&key.name).bind(&key.hash).bind(key.max_sandboxes).bind(key.created_at);
        Ok(query.execute(&mut *self.db.lock().await).await?.rows_affected() == 1)
    }

    /// False if there is none of that name.
    pub async fn remove_key(&self, name: &str) -> Result<bool> {
        let query = sqlx::query("DELETE FROM keys WHERE name = $1").bind(name);
        Ok(query.execute(&mut *self.db.lock().await).await?.rows_affected() == 1)
    }

    pub async fn keys(&self) -> Result<Vec<KeyRow>> {
        let query = sqlx::query_as("SELECT name, hash, max_sandboxes, created_at FROM keys");
        let rows = query.fetch_all(&mut *self.db.lock().await).await?.into_iter();
        Ok(rows
            .map(|(name, hash, max_sandboxes, created_at)| KeyRow {
                name,
                hash,
                max_sandboxes,
                created_at,
            })
            .collect())
    }
}
