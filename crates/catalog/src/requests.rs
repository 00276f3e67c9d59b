//! The table of requests that came with an `Idempotency-Key`, and of their answers.

use crate::{Catalog, Result};

impl Catalog {
    /// The digest of the request that has this key, and its answer if it got as far as one.
    pub async fn request(
        &self,
        owner: &str,
        key: &str,
    ) -> Result<Option<(String, Option<String>)>> {
        let query = self.query("SELECT digest, answer FROM requests WHERE owner = $1 AND key = $2");
        Ok(query.bind(owner).bind(key).rows().await?.pop())
    }

    /// False if the key is taken.
    pub async fn add_request(&self, owner: &str, key: &str, digest: &str) -> Result<bool> {
        let query =
            "INSERT INTO requests VALUES ($1, $2, $3, NULL, unixepoch()) ON CONFLICT DO NOTHING";
        self.query(query).bind(owner).bind(key).bind(digest).changes().await
    }

    pub async fn answer_request(&self, owner: &str, key: &str, answer: &str) -> Result<()> {
        let query = self.query("UPDATE requests SET answer = $3 WHERE owner = $1 AND key = $2");
        query.bind(owner).bind(key).bind(answer).run().await
    }

    pub async fn remove_request(&self, owner: &str, key: &str) -> Result<()> {
        let query = self.query("DELETE FROM requests WHERE owner = $1 AND key = $2");
        query.bind(owner).bind(key).run().await
    }
}
