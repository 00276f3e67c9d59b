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
        let query = self.query(
            "INSERT INTO cache VALUES ($1, $2, unixepoch(), $3, $4, $5) ON CONFLICT (owner, key) \
             DO UPDATE SET used_at = unixepoch(), layers = $3, record = $4, state = $5",
        );
        query.bind(owner).bind(key).json(layers)?.json(record)?.bind(state).run().await
    }

    /// A record and its device state. Reading one counts as a use.
    pub async fn cached<R: DeserializeOwned>(
        &self,
        owner: &str,
        key: &str,
    ) -> Result<Option<(R, Vec<u8>)>> {
        let query = self.query(self.either(
            "UPDATE cache SET used_at = unixepoch() WHERE owner = $1 AND key = $2 RETURNING record, state",
            // A burst from one image must not queue at its row.
            "WITH used AS (UPDATE cache SET used_at = unixepoch() \
                 WHERE owner = $1 AND key = $2 AND used_at < unixepoch()) \
             SELECT record, state FROM cache WHERE owner = $1 AND key = $2",
        ));
        let row = query.bind(owner).bind(key).rows::<(String, Vec<u8>)>().await?.pop();
        row.map(|(record, state)| Ok((serde_json::from_str(&record)?, state))).transpose()
    }

    pub async fn remove_cached(&self, owner: &str, key: &str) -> Result<()> {
        self.query("DELETE FROM cache WHERE owner = $1 AND key = $2")
            .bind(owner)
            .bind(key)
            .run()
            .await
    }

    /// Removes what was not used for so long, and returns the layers that it named.
    pub async fn expire_cached(&self, seconds: u32) -> Result<Vec<LayerId>> {
        let query = "DELETE FROM cache WHERE used_at <= unixepoch() - $1 RETURNING layers";
        Ok(crate::parse_all::<Vec<_>>(self.query(query).bind(seconds).column().await?)?.concat())
    }
}
