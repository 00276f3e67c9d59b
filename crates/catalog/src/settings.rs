//! The table of named values, such as the operator's key.

use crate::{Catalog, Result};

impl Catalog {
    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        let query = self.query("SELECT value FROM settings WHERE name = $1");
        Ok(query.bind(name).column().await?.pop())
    }

    pub async fn set(&self, name: &str, value: &str) -> Result<()> {
        let query =
            "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";
        self.query(query).bind(name).bind(value).run().await
    }

    /// A setting that is made durably by whoever needs it first.
    pub async fn setting_or(&self, name: &str, value: &str) -> Result<String> {
        if let Some(known) = self.setting(name).await? {
            return Ok(known);
        }
        let query = self.query("INSERT INTO settings VALUES ($1, $2) ON CONFLICT DO NOTHING");
        query.bind(name).bind(value).run().await.and(self.sync().await)?;
        Ok(self.setting(name).await?.unwrap_or_else(|| value.to_owned()))
    }
}
