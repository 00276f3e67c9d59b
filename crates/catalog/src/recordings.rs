//! The rows of recordings in the table of resources.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::query::Pace;
use crate::{Catalog, Database, Kind, Result, parse_all};

/// The rows of the recording `$2`. `0` is the character after `/`.
const ITS_ROWS: &str = "owner = $1 AND id >= $2 || '/' AND id < $2 || '0'";

/// By owner and ID. Many rollouts replay one recording.
pub(crate) type Recent = crate::recent::Recent<[String; 2], Option<String>, 4096>;
const LONGEST_RECENT: usize = 4096;

impl Catalog {
    /// The text of one row.
    async fn recording_row(
        &self,
        of: (&str, Kind),
        [name, id]: [&str; 2],
    ) -> Result<Option<String>> {
        let read = self.resource_text(of, name);
        let Database::Sqlite(sqlite, _) = &self.0 else { return read.await };
        let is_short =
            |row: &Option<String>| row.as_ref().is_some_and(|it| it.len() <= LONGEST_RECENT);
        sqlite.recordings.get([of.0, id].map(Into::into), read, is_short).await
    }

    /// Runs a change to the row with this owner and ID, or to any rows of recordings.
    async fn change_recordings<T>(
        &self,
        only: Option<[&str; 2]>,
        change: impl Future<Output = T>,
    ) -> T {
        let Database::Sqlite(sqlite, _) = &self.0 else { return change.await };
        sqlite.recordings.change(only.map(|key| key.map(Into::into)), change).await
    }

    /// What is known of a recording as a whole.
    pub async fn recording<R: DeserializeOwned>(
        &self,
        (owner, recording): (&str, &str),
    ) -> Result<Option<R>> {
        let row = self
            .recording_row((owner, Kind::Recording), [recording, &format!("{recording}/")])
            .await?;
        Ok(parse_all(row.into_iter().collect())?.pop())
    }

    pub async fn put_recording(
        &self,
        (owner, recording): (&str, &str),
        head: &impl Serialize,
    ) -> Result<()> {
        let id = format!("{recording}/");
        let put = self.put_resource((owner, Kind::Recording), [recording, &id], &[], head);
        self.change_recordings(Some([owner, &id]), put).await
    }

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
        let id = format!("{recording}/{key}");
        let query = query.bind(owner).bind(recording).bind(&id).json(layers)?.json(new)?.bind(old);
        self.change_recordings(Some([owner, &id]), query.changes()).await
    }

    /// The text of such a row.
    pub async fn recorded(
        &self,
        (owner, recording): (&str, &str),
        key: &str,
    ) -> Result<Option<String>> {
        let id = format!("{recording}/{key}");
        self.recording_row((owner, Kind::Recorded), [&id, &id]).await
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
        parse_all(self.change_recordings(None, query.column()).await?)
    }
}
