//! The table of sandboxes.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Catalog, Result};

pub struct SandboxRow<'a, R> {
    pub id: &'a str,
    pub owner: &'a str,
    pub template_id: &'a str,
    pub layers: &'a [LayerId],
    pub record: &'a R,
    /// Empty unless it is paused with its memory.
    pub state: &'a [u8],
}

impl Catalog {
    pub async fn put_sandbox<R: Serialize>(&self, row: SandboxRow<'_, R>) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO sandboxes (id, owner, template_id, layers, record, state) \
             VALUES ($1, $2, $3, $4, $5, $6) \
             ON CONFLICT (id) DO UPDATE SET layers = $4, record = $5, state = $6",
        );
        let query = query.bind(row.id).bind(row.owner).bind(row.template_id);
        let query = query.bind(serde_json::to_string(row.layers)?);
        let query = query.bind(serde_json::to_string(row.record)?).bind(row.state);
        query.execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    pub async fn remove_sandbox(&self, id: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM sandboxes WHERE id = $1").bind(id);
        query.execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    /// Every sandbox's record and device state.
    pub async fn sandboxes<R: DeserializeOwned>(&self) -> Result<Vec<(R, Vec<u8>)>> {
        let query = sqlx::query_as::<_, (String, Vec<u8>)>("SELECT record, state FROM sandboxes");
        let rows = query.fetch_all(&mut *self.db.lock().await).await?;
        rows.into_iter()
            .map(|(record, state)| Ok((serde_json::from_str(&record)?, state)))
            .collect()
    }
}
