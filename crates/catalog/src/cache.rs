//! The table of snapshots that can be made again.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Catalog, Result};

impl Catalog {
    pub async fn put_cached(
        &self,
        (owner, key): (&str, &str),
        layers: &[LayerId],
        record: &impl Serialize,
        state: &[u8],
    ) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO cache VALUES ($1, $2, unixepoch(), $3, $4, $5) ON CONFLICT DO UPDATE \
             SET used_at = unixepoch(), layers = $3, record = $4, state = $5",
        );
        let query = query.bind(owner).bind(key).bind(serde_json::to_string(layers)?);
        let query = query.bind(serde_json::to_string(record)?).bind(state);
        query.execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    /// A record and its device state. Reading one counts as a use.
    pub async fn cached<R: DeserializeOwned>(
        &self,
        owner: &str,
        key: &str,
    ) -> Result<Option<(R, Vec<u8>)>> {
        let query = sqlx::query_as::<_, (String, Vec<u8>)>(
            "UPDATE cache SET used_at = unixepoch() WHERE owner = $1 AND key = $2 RETURNING record, state",
        );
        let row = query.bind(owner).bind(key).fetch_all(&mut *self.db.lock().await).await?.pop();
        row.map(|(record, state)| Ok((serde_json::from_str(&record)?, state))).transpose()
    }

    /// Removes what was not used for so long, and returns the layers that it named.
    pub async fn expire_cached(&self, seconds: u32) -> Result<Vec<LayerId>> {
        let query = "DELETE FROM cache WHERE used_at <= unixepoch() - $1 RETURNING layers";
        let query = sqlx::query_scalar(query).bind(seconds);
        let lists = crate::parse_all::<Vec<_>>(query.fetch_all(&mut *self.db.lock().await).await?)?;
        Ok(lists.concat())
    }
}
