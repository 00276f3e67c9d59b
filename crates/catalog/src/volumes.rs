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
        let query = self.query("INSERT INTO volumes VALUES ($1, $2, $3, $4, $5)");
        query.bind(id).bind(owner).bind(name).json(layers)?.json(record)?.run().await
    }

    /// False if the volume no longer has the layers `old`.
    pub async fn change_volume(
        &self,
        id: &str,
        [old, new]: [&[LayerId]; 2],
        record: &impl Serialize,
    ) -> Result<bool> {
        let query = "UPDATE volumes SET layers = $3, record = $4 WHERE id = $1 AND layers = $2";
        self.query(query).bind(id).json(old)?.json(new)?.json(record)?.changes().await
    }

    /// Any owner's.
    pub async fn volume<R: DeserializeOwned>(&self, id: &str) -> Result<Option<R>> {
        let query = self.query("SELECT record FROM volumes WHERE id = $1").bind(id);
        Ok(parse_all(query.column().await?)?.pop())
    }

    /// All of an owner's, or the one with that name.
    pub async fn volumes<R: DeserializeOwned>(
        &self,
        owner: &str,
        name: Option<&str>,
    ) -> Result<Vec<R>> {
        let query = "SELECT record FROM volumes WHERE owner = $1 AND ($2 IS NULL OR name = $2) ORDER BY name";
        parse_all(self.query(query).bind(owner).bind(name).column().await?)
    }

    pub async fn remove_volume(&self, id: &str) -> Result<()> {
        self.query("DELETE FROM volumes WHERE id = $1").bind(id).run().await
    }
}
