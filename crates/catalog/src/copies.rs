//! The tables of where layers are besides a node's disk, and of what starts read of them.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::query::{Pace, Query};
use crate::{Catalog, Result, parse_words};

/// A digest, the size of the layer's file, and that of the object.
pub type ObjectRow = (String, u64, u64);

/// Counts of layers and bytes.
#[derive(Clone, Copy, Debug)]
pub struct Totals {
    pub objects: u64,
    pub object_bytes: u64,
    pub stored_bytes: u64,
    pub blobs: u64,
    pub blob_bytes: u64,
}

/// The first of these kinds of record that uses a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holder {
    Template,
    Cache,
    Volume,
    Sandbox,
}

async fn object_row(query: Query<'_>) -> Result<Option<ObjectRow>> {
    let row = query.rows::<(String, i64, i64)>().await?.pop();
    Ok(row.map(|(digest, size, stored)| (digest, size.cast_unsigned(), stored.cast_unsigned())))
}

impl Catalog {
    pub async fn object(&self, layer: LayerId) -> Result<Option<ObjectRow>> {
        let query = "SELECT digest, size, stored_size FROM objects WHERE layer = $1";
        object_row(self.query(query).bind(layer)).await
    }

    /// The object that holds this content for some layer.
    pub async fn object_of(&self, digest: &str) -> Result<Option<ObjectRow>> {
        let query = "SELECT digest, size, stored_size FROM objects WHERE digest = $1 LIMIT 1";
        object_row(self.query(query).bind(digest)).await
    }

    pub async fn digests(&self) -> Result<Vec<String>> {
        self.query("SELECT digest FROM objects").pace(Pace::Slow).column().await
    }

    pub async fn put_object(
        &self,
        layer: LayerId,
        (digest, size, stored): ObjectRow,
    ) -> Result<()> {
        let query =
            self.query("INSERT INTO objects VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING");
        query.bind(layer).bind(&digest).bind(size).bind(stored).run().await
    }

    pub async fn put_garbage(&self, digest: &str) -> Result<()> {
        let query = self.query("INSERT INTO garbage VALUES ($1) ON CONFLICT DO NOTHING");
        query.bind(digest).run().await
    }

    /// A page of digests, in order.
    pub async fn garbage(&self, after: &str) -> Result<Vec<String>> {
        let query = "SELECT digest FROM garbage WHERE digest > $1 ORDER BY digest LIMIT 1000";
        self.query(query).bind(after).column().await
    }

    pub async fn remove_garbage(&self, digest: &str) -> Result<()> {
        self.query("DELETE FROM garbage WHERE digest = $1").bind(digest).run().await
    }

    pub async fn put_blob(
        &self,
        (layer, owner, repository): (LayerId, &str, &str),
        size: u64,
        source: &impl Serialize,
    ) -> Result<()> {
        let query = self.query(self.either(
            "REPLACE INTO blobs VALUES ($1, $2, $3, $4, $5)",
            "INSERT INTO blobs VALUES (DEFAULT, $1, $2, $3, $4, $5) \
             ON CONFLICT (layer, owner, repository) DO UPDATE SET rowid = excluded.rowid, source = $5",
        ));
        query.bind(layer).bind(owner).bind(repository).bind(size).json(source)?.run().await
    }

    /// Each owner that has pulled a layer, and the last four places that it pulled it from.
    pub async fn blobs<S: DeserializeOwned>(&self, layer: LayerId) -> Result<Vec<(String, S)>> {
        let query = self.query(
            "SELECT owner, source FROM ( \
                 SELECT *, row_number() OVER (PARTITION BY owner ORDER BY rowid DESC) AS age \
                 FROM blobs WHERE layer = $1) AS aged \
             WHERE age <= 4 ORDER BY age",
        );
        let rows: Vec<(String, String)> = query.bind(layer).rows().await?;
        rows.into_iter().map(|(owner, text)| Ok((owner, serde_json::from_str(&text)?))).collect()
    }

    pub async fn put_trace(&self, layer: LayerId, trace: &impl Serialize) -> Result<()> {
        let query =
            "INSERT INTO traces VALUES ($1, $2) ON CONFLICT (layer) DO UPDATE SET trace = $2";
        self.query(query).bind(layer).json(trace)?.run().await
    }

    /// The trace of the highest of `layers` that has one.
    pub async fn trace<T: DeserializeOwned>(
        &self,
        layers: &[LayerId],
    ) -> Result<Option<(usize, T)>> {
        let query = "SELECT key, trace FROM json_each($1) JOIN traces ON layer = value \
                     ORDER BY key DESC LIMIT 1";
        let row = self.query(query).json(layers)?.rows::<(i64, String)>().await?.pop();
        let place = |key| usize::try_from(key).unwrap_or(0);
        row.map(|(key, text)| Ok((place(key), serde_json::from_str(&text)?))).transpose()
    }

    /// Those of `layers` that are in neither the repository nor a registry.
    pub async fn without_copy(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        let query = "SELECT value FROM json_each($1) \
                     WHERE NOT EXISTS (SELECT 1 FROM objects WHERE layer = value) \
                     AND NOT EXISTS (SELECT 1 FROM blobs WHERE layer = value)";
        parse_words(self.query(query).json(layers)?.column::<String>().await?)
    }

    /// Those of `layers` that are not in the repository.
    pub async fn without_object(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        let query = "SELECT value FROM json_each($1) \
                     WHERE NOT EXISTS (SELECT 1 FROM objects WHERE layer = value)";
        parse_words(self.query(query).json(layers)?.column::<String>().await?)
    }

    /// Those of `layers` that are in a registry, and not in the repository.
    pub async fn only_in_registries(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        let query = "SELECT value FROM json_each($1) \
                     WHERE EXISTS (SELECT 1 FROM blobs WHERE layer = value) \
                     AND NOT EXISTS (SELECT 1 FROM objects WHERE layer = value)";
        parse_words(self.query(query).json(layers)?.column::<String>().await?)
    }

    /// The same of the layers of snapshots, of images made here, and of sandboxes that have no VM.
    pub async fn saved_and_only_in_registries(&self) -> Result<Vec<LayerId>> {
        let query = "SELECT DISTINCT value FROM ( \
                         SELECT layers FROM templates WHERE source IS NOT NULL UNION ALL \
                SELECT layers FROM resources WHERE record LIKE '%\"source\":null%' UNION ALL \
                         SELECT layers FROM sandboxes WHERE record NOT LIKE '%\"phase\":{\"running\"%' \
                     ) AS saved, json_each(layers) \
                     WHERE EXISTS (SELECT 1 FROM blobs) \
                     AND EXISTS (SELECT 1 FROM blobs WHERE layer = value) \
                     AND NOT EXISTS (SELECT 1 FROM objects WHERE layer = value)";
        parse_words(self.query(query).pace(Pace::Slow).column::<String>().await?)
    }

    /// Forgets where layers are. Their objects become garbage.
    pub async fn remove_copies(&self, layers: &[LayerId]) -> Result<()> {
        // A sweep finds what a crash in between leaves, except a trace.
        for table in ["traces", "blobs", "objects"] {
            let query =
                format!("DELETE FROM {table} WHERE layer IN (SELECT value FROM json_each($1))");
            self.query(query).json(layers)?.run().await?;
        }
        Ok(())
    }

    /// Layers with a copy that no record uses. It looks at every one.
    pub async fn stray_copies(&self) -> Result<Vec<LayerId>> {
        let query = "SELECT layer \
                     FROM (SELECT layer FROM objects UNION ALL SELECT layer FROM blobs) AS copies \
                     WHERE NOT EXISTS (SELECT 1 FROM layer_uses WHERE layer = copies.layer)";
        parse_words(self.query(query).pace(Pace::Slow).column::<String>().await?)
    }

    /// Every layer that a record uses.
    pub async fn used(&self) -> Result<Vec<LayerId>> {
        let query = self.query("SELECT DISTINCT layer FROM layer_uses").pace(Pace::Slow);
        parse_words(query.column::<String>().await?)
    }

    pub async fn totals(&self) -> Result<Totals> {
        let query = self.query(
            "SELECT * FROM (SELECT count(*), CAST(coalesce(sum(size), 0) AS BIGINT), \
                 CAST(coalesce(sum(stored_size), 0) AS BIGINT) FROM objects) AS stored, \
             (SELECT count(*), CAST(coalesce(sum(size), 0) AS BIGINT) \
                 FROM (SELECT max(size) AS size FROM blobs GROUP BY layer) AS sizes) AS remote",
        );
        let row: (i64, i64, i64, i64, i64) =
            query.pace(Pace::Aside).rows().await?.pop().unwrap_or_default();
        let [objects, object_bytes, stored_bytes, blobs, blob_bytes] =
            <[i64; 5]>::from(row).map(i64::cast_unsigned);
        Ok(Totals { objects, object_bytes, stored_bytes, blobs, blob_bytes })
    }

    /// For each layer, in order.
    pub async fn holders(&self, layers: &[LayerId]) -> Result<Vec<Option<Holder>>> {
        let query = self.query(self.either(
            // The triggers' names for holders tell the kinds apart.
            "SELECT CASE \
             WHEN EXISTS (SELECT 1 FROM layer_uses WHERE layer = value AND holder LIKE '%:%') THEN 'template' \
             WHEN EXISTS (SELECT 1 FROM layer_uses WHERE layer = value AND holder LIKE '%/%') THEN 'cache' \
             WHEN EXISTS (SELECT 1 FROM layer_uses JOIN volumes ON volumes.id = holder WHERE layer = value) THEN 'volume' \
             WHEN EXISTS (SELECT 1 FROM layer_uses WHERE layer = value) THEN 'sandbox' \
             END FROM json_each($1) ORDER BY key",
            "SELECT holder_of(value) FROM json_each($1) ORDER BY key",
        ));
        parse_words(query.json(layers)?.pace(Pace::Slow).column::<Option<String>>().await?)
    }
}
