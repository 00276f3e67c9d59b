//! The tables of where layers are besides a node's disk, and of what starts read of them.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Connection;

use crate::{Catalog, Result, parse_all};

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

impl Catalog {
    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        Ok(query.fetch_optional(&mut *self.db.lock().await).await?)
    }

    pub async fn set(&self, name: &str, value: &str) -> Result<()> {
        let query = sqlx::query("REPLACE INTO settings VALUES ($1, $2)").bind(name).bind(value);
        query.execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    pub async fn object(&self, layer: LayerId) -> Result<Option<ObjectRow>> {
        let query =
            sqlx::query_as("SELECT digest, size, stored_size FROM objects WHERE layer = $1");
        Ok(query.bind(layer.to_string()).fetch_optional(&mut *self.db.lock().await).await?)
    }

    /// The object that holds this content for some layer.
    pub async fn object_of(&self, digest: &str) -> Result<Option<ObjectRow>> {
        let query =
            sqlx::query_as("SELECT digest, size, stored_size FROM objects WHERE digest = $1");
        Ok(query.bind(digest).fetch_optional(&mut *self.db.lock().await).await?)
    }

    pub async fn digests(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT digest FROM objects");
        Ok(query.fetch_all(&mut *self.reader.lock().await).await?)
    }

    pub async fn put_object(
        &self,
        layer: LayerId,
        (digest, size, stored): ObjectRow,
    ) -> Result<()> {
        let query = sqlx::query("INSERT OR IGNORE INTO objects VALUES ($1, $2, $3, $4)");
        let query = query.bind(layer.to_string()).bind(digest).bind(size.cast_signed());
        query.bind(stored.cast_signed()).execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    pub async fn put_garbage(&self, digest: &str) -> Result<()> {
        let query = sqlx::query("INSERT OR IGNORE INTO garbage VALUES ($1)").bind(digest);
        query.execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    /// A page of digests, in order.
    pub async fn garbage(&self, after: &str) -> Result<Vec<String>> {
        let query = "SELECT digest FROM garbage WHERE digest > $1 ORDER BY digest LIMIT 1000";
        Ok(sqlx::query_scalar(query).bind(after).fetch_all(&mut *self.db.lock().await).await?)
    }

    pub async fn remove_garbage(&self, digest: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM garbage WHERE digest = $1").bind(digest);
        query.execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    pub async fn put_blob(
        &self,
        (layer, owner, repository): (LayerId, &str, &str),
        size: u64,
        source: &impl Serialize,
    ) -> Result<()> {
        let query = sqlx::query("REPLACE INTO blobs VALUES ($1, $2, $3, $4, $5)");
        let query =
            query.bind(layer.to_string()).bind(owner).bind(repository).bind(size.cast_signed());
        query.bind(serde_json::to_string(source)?).execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    /// Each owner that has pulled a layer, and the last four places that it pulled it from.
    pub async fn blobs<S: DeserializeOwned>(&self, layer: LayerId) -> Result<Vec<(String, S)>> {
        let query = sqlx::query_as(
            "SELECT owner, source FROM ( \
                 SELECT *, row_number() OVER (PARTITION BY owner ORDER BY rowid DESC) AS age \
                 FROM blobs WHERE layer = $1) \
             WHERE age <= 4 ORDER BY age",
        );
        let rows: Vec<(String, String)> =
            query.bind(layer.to_string()).fetch_all(&mut *self.db.lock().await).await?;
        rows.into_iter().map(|(owner, text)| Ok((owner, serde_json::from_str(&text)?))).collect()
    }

    pub async fn put_trace(&self, layer: LayerId, trace: &impl Serialize) -> Result<()> {
        let query = sqlx::query("REPLACE INTO traces VALUES ($1, $2)").bind(layer.to_string());
        query.bind(serde_json::to_string(trace)?).execute(&mut *self.db.lock().await).await?;
        Ok(())
    }

    /// The trace of the highest of `layers` that has one.
    pub async fn trace<T: DeserializeOwned>(
        &self,
        layers: &[LayerId],
    ) -> Result<Option<(usize, T)>> {
        let query = "SELECT key, trace FROM json_each($1) JOIN traces ON layer = value \
                     ORDER BY key DESC LIMIT 1";
        let query = sqlx::query_as::<_, (u32, String)>(query).bind(serde_json::to_string(layers)?);
        let row = query.fetch_optional(&mut *self.db.lock().await).await?;
        row.map(|(place, text)| Ok((place as usize, serde_json::from_str(&text)?))).transpose()
    }

    /// Those of `layers` that are in neither the repository nor a registry.
    pub async fn without_copy(&self, layers: &[LayerId]) -> Result<Vec<LayerId>> {
        let query = "SELECT json_group_array(value) FROM json_each($1) \
                     WHERE NOT EXISTS (SELECT 1 FROM objects WHERE layer = value) \
                     AND NOT EXISTS (SELECT 1 FROM blobs WHERE layer = value)";
        let query = sqlx::query_scalar(query).bind(serde_json::to_string(layers)?);
        let lacking: String = query.fetch_one(&mut *self.db.lock().await).await?;
        Ok(serde_json::from_str(&lacking)?)
    }

    /// Forgets where layers are. Their objects become garbage.
    pub async fn remove_copies(&self, layers: &[LayerId]) -> Result<()> {
        let (layers, mut db) = (serde_json::to_string(layers)?, self.db.lock().await);
        let mut transaction = db.begin().await?;
        for query in [
            "DELETE FROM objects WHERE layer IN (SELECT value FROM json_each($1))",
            "DELETE FROM blobs WHERE layer IN (SELECT value FROM json_each($1))",
            "DELETE FROM traces WHERE layer IN (SELECT value FROM json_each($1))",
        ] {
            sqlx::query(query).bind(&layers).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Layers with a copy that no record uses. It looks at every one.
    pub async fn stray_copies(&self) -> Result<Vec<LayerId>> {
        let query = "SELECT json_quote(layer) \
                     FROM (SELECT layer FROM objects UNION ALL SELECT layer FROM blobs) AS copies \
                     WHERE NOT EXISTS (SELECT 1 FROM layer_uses WHERE layer = copies.layer)";
        parse_all(sqlx::query_scalar(query).fetch_all(&mut *self.reader.lock().await).await?)
    }

    pub async fn totals(&self) -> Result<Totals> {
        let query = "SELECT * FROM \
             (SELECT count(*), coalesce(sum(size), 0), coalesce(sum(stored_size), 0) FROM objects), \
             (SELECT count(*), coalesce(sum(size), 0) FROM (SELECT size FROM blobs GROUP BY layer))";
        let (objects, object_bytes, stored_bytes, blobs, blob_bytes) =
            sqlx::query_as(query).fetch_one(&mut *self.reader.lock().await).await?;
        Ok(Totals { objects, object_bytes, stored_bytes, blobs, blob_bytes })
    }

    /// For each layer, in order. The triggers' names for holders tell the kinds apart.
    pub async fn holders(&self, layers: &[LayerId]) -> Result<Vec<Option<Holder>>> {
        let query = "SELECT json_quote(CASE \
             WHEN EXISTS (SELECT 1 FROM layer_uses WHERE layer = value AND holder LIKE '%:%') THEN 'template' \
             WHEN EXISTS (SELECT 1 FROM layer_uses WHERE layer = value AND holder LIKE '%/%') THEN 'cache' \
             WHEN EXISTS (SELECT 1 FROM layer_uses JOIN volumes ON volumes.id = holder WHERE layer = value) THEN 'volume' \
             WHEN EXISTS (SELECT 1 FROM layer_uses WHERE layer = value) THEN 'sandbox' \
             END) FROM json_each($1) ORDER BY key";
        let query = sqlx::query_scalar(query).bind(serde_json::to_string(layers)?);
        parse_all(query.fetch_all(&mut *self.reader.lock().await).await?)
    }
}
