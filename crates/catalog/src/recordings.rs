//! The rows of recordings in the table of resources.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::query::Pace;
use crate::{Catalog, Result, parse_all};

/// The rows of the recording `$2`. `0` is the character after `/`.
const ITS_ROWS: &str = "owner = $1 AND id >= $2 || '/' AND id < $2 || '0'";

impl Catalog {
    /// Writes the request `key` of a recording, if its row is still `old`. False if it is not, or if
    /// the recording is gone.
    pub async fn swap_recorded(
        &self,
        (owner, recording): (&str, &str),
        key: &str,
        layers: &[LayerId],
        (old, new): (Option<&str>, &impl Serialize),
    ) -> Result<bool> {
        let lock = self.either("", "FOR SHARE");
        let query = self.query(format!(
            "INSERT INTO resources SELECT $1, 'recorded', $3, $3, $4, $5 WHERE EXISTS \
             (SELECT 1 FROM resources WHERE owner = $1 AND kind = 'recording' AND name = $2 {lock}) \
             ON CONFLICT (owner, kind, name) DO UPDATE SET layers = $4, record = $5 \
             WHERE resources.record = $6",
        ));
        let query = query.bind(owner).bind(recording).bind(&format!("{recording}/{key}"));
        query.json(layers)?.json(new)?.bind(old).changes().await
    }

    /// The text of such a row.
    pub async fn recorded(
        &self,
        (owner, recording): (&str, &str),
        key: &str,
    ) -> Result<Option<String>> {
        let query =
            "SELECT record FROM resources WHERE owner = $1 AND kind = 'recorded' AND name = $2";
        Ok(self.query(query).bind(owner).bind(&format!("{recording}/{key}")).column().await?.pop())
    }

    /// The next page of a recording's requests, by their keys.
    pub async fn recorded_after<R: DeserializeOwned>(
        &self,
        (owner, recording): (&str, &str),
        (key, limit): (&str, u32),
    ) -> Result<Vec<R>> {
        let query = self.query(format!(
            "SELECT record FROM resources WHERE kind = 'recorded' AND {ITS_ROWS} AND id > $3 \
             ORDER BY id LIMIT $4"
        ));
        let query = query.bind(owner).bind(recording).bind(&format!("{recording}/{key}"));
        parse_all(query.bind(limit).pace(Pace::Aside).column().await?)
    }

    pub async fn count_recorded(&self, (owner, recording): (&str, &str)) -> Result<u64> {
        let query =
            format!("SELECT count(*) FROM resources WHERE kind = 'recorded' AND {ITS_ROWS}");
        let count =
            self.query(query).bind(owner).bind(recording).pace(Pace::Aside).column().await?;
        Ok(count.into_iter().map(i64::cast_unsigned).sum())
    }

    /// Removes a recording with its requests, and returns the layers of each row.
    pub async fn remove_recording(
        &self,
        (owner, recording): (&str, &str),
    ) -> Result<Vec<Vec<LayerId>>> {
        let query = self.query(format!(
            "DELETE FROM resources WHERE kind IN ('recording', 'recorded') AND {ITS_ROWS} RETURNING layers"
        ));
        let query = query.bind(owner).bind(recording).pace(self.either(Pace::Usual, Pace::Slow));
        parse_all(query.column().await?)
    }
}
