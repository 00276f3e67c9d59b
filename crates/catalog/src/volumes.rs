//! The table of volumes.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Catalog, Result, parse_all};

impl Catalog {
    pub async fn put_volume(
        &self,
        [id, owner, name]: [&str; 3],
        layers: &[LayerId],
        record: &impl Serialize,
    ) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO volumes VALUES ($1, $2, $3, $4, $5) \
             ON CONFLICT (id) DO UPDATE SET layers = $4, record = $5",
        );
        let query = query.bind(id).bind(owner).bind(name).bind(serde_json::to_string(layers)?);
        query.bind(serde_json::to_string(record)?).execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    /// Any owner's.
    pub async fn volume<R: DeserializeOwned>(&self, id: &str) -> Result<Option<R>> {
        let query = sqlx::query_scalar("SELECT record FROM volumes WHERE id = $1").bind(id);
        Ok(parse_all(query.fetch_all(&mut *self.db.lock().await).await?)?.pop())
    }

    /// All of an owner's, or the one with that name.
    pub async fn volumes<R: DeserializeOwned>(
        &self,
        owner: &str,
        name: Option<&str>,
    ) -> Result<Vec<R>> {
        let query = "SELECT record FROM volumes WHERE owner = $1 AND ($2 IS NULL OR name = $2) ORDER BY name";
        let query = sqlx::query_scalar(query).bind(owner).bind(name);
        parse_all(query.fetch_all(&mut *self.db.lock().await).await?)
    }

    pub async fn remove_volume(&self, id: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM volumes WHERE id = $1").bind(id);
        query.execute(&mut *self.db.lock().await).await?;
        Ok(())
    }
}
