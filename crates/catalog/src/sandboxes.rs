//! The table of sandboxes, as a node that has it to itself uses it.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::query::Query;
use crate::{Catalog, Result};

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

    /// Every sandbox's record and device state.
    pub async fn sandboxes<R: DeserializeOwned>(&self) -> Result<Vec<(R, Vec<u8>)>> {
        let rows = self.query("SELECT record, state FROM sandboxes").rows::<(String, _)>().await?;
        rows.into_iter()
            .map(|(record, state)| Ok((serde_json::from_str(&record)?, state)))
            .collect()
    }
}
