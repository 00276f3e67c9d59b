//! The table of sandboxes, as a node that has it to itself uses it.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::query::Query;
use crate::{Catalog, Result, parse_words};

/// Sandboxes are read a few at a time, since a node may have tens of thousands that are paused.
pub(crate) const PAGE: u32 = 200;

pub struct SandboxRow<'a, R> {
    pub id: &'a str,
    pub owner: &'a str,
    pub template_id: &'a str,
    pub layers: &'a [LayerId],
    pub record: &'a R,
    /// Empty unless it is paused or hibernated with its memory.
    pub state: &'a [u8],
}

impl<R: Serialize> SandboxRow<'_, R> {
    /// Its fields are the first six values.
    pub(crate) fn bound<'q>(&self, query: Query<'q>) -> Result<Query<'q>> {
        let query = query.bind(self.id).bind(self.owner).bind(self.template_id);
        Ok(query.json(self.layers)?.json(self.record)?.bind(self.state))
    }
}

impl Catalog {
    pub async fn sandbox_owners(&self) -> Result<Vec<String>> {
        self.query("SELECT DISTINCT owner FROM sandboxes").column().await
    }

    pub async fn put_sandbox<R: Serialize>(&self, row: SandboxRow<'_, R>) -> Result<()> {
        let query = self.query(
            "INSERT INTO sandboxes (id, owner, template_id, layers, record, state) \
             VALUES ($1, $2, $3, $4, $5, $6) \
             ON CONFLICT (id) DO UPDATE SET layers = $4, record = $5, state = $6",
        );
        row.bound(query)?.run().await
    }

    pub async fn remove_sandbox(&self, id: &str) -> Result<()> {
        self.query("DELETE FROM sandboxes WHERE id = $1").bind(id).run().await
    }

    /// The next page of sandboxes by ID, each with its device state. It is empty after the last.
    pub async fn sandboxes<R: DeserializeOwned>(&self, after: &str) -> Result<Vec<(R, Vec<u8>)>> {
        let query = "SELECT record, state FROM sandboxes WHERE id > $1 ORDER BY id LIMIT $2";
        let rows = self.query(query).bind(after).bind(PAGE).rows::<(String, _)>().await?;
        rows.into_iter()
            .map(|(record, state)| Ok((serde_json::from_str(&record)?, state)))
            .collect()
    }

    pub async fn device_state(&self, id: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.query("SELECT state FROM sandboxes WHERE id = $1").bind(id).column().await?.pop())
    }

    /// Those of `layers` that more than one sandbox has.
    pub async fn shared_by_sandboxes(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        let sandboxes = self.either(
            "layer_uses JOIN sandboxes ON sandboxes.id = holder WHERE layer = value",
            "sandboxes WHERE layers::jsonb @> jsonb_build_array(value)",
        );
        let query =
            format!("SELECT value FROM json_each($1) WHERE (SELECT count(*) FROM {sandboxes}) > 1");
        parse_words(self.query(query).json(layers)?.column::<String>().await?)
    }
}
