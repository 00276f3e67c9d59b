//! The table of images, networks, secrets and recordings.

use coppice_layers::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Catalog, Result, parse_all};

#[derive(Clone, Copy)]
pub enum Kind {
    Image,
    Network,
    Secret,
    /// Its ID is its name and a slash. Write it with [`Catalog::put_recording`].
    Recording,
    /// A request of a recording. Its name and its ID begin with the recording's ID.
    Recorded,
}

impl Kind {
    fn word(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Network => "network",
            Self::Secret => "secret",
            Self::Recording => "recording",
            Self::Recorded => "recorded",
        }
    }
}

impl Catalog {
    /// It takes the place of any that has the name.
    pub async fn put_resource(
        &self,
        (owner, kind): (&str, Kind),
        [name, id]: [&str; 2],
        layers: &[LayerId],
        record: &impl Serialize,
    ) -> Result<()> {
        let query = self.query(
            "INSERT INTO resources VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (owner, kind, name) \
             DO UPDATE SET id = $4, layers = $5, record = $6",
        );
        query
            .bind(owner)
            .bind(kind.word())
            .bind(name)
            .bind(id)
            .json(layers)?
            .json(record)?
            .run()
            .await
    }

    pub async fn resource<R: DeserializeOwned>(
        &self,
        of: (&str, Kind),
        name: &str,
    ) -> Result<Option<R>> {
        Ok(self.resource_text(of, name).await?.map(|it| serde_json::from_str(&it)).transpose()?)
    }

    pub(crate) async fn resource_text(
        &self,
        (owner, kind): (&str, Kind),
        name: &str,
    ) -> Result<Option<String>> {
        let query = "SELECT record FROM resources WHERE owner = $1 AND kind = $2 AND name = $3";
        Ok(self.query(query).bind(owner).bind(kind.word()).bind(name).column().await?.pop())
    }

    /// Those whose ID starts with `prefix`, by ID and name.
    pub async fn resources<R: DeserializeOwned>(
        &self,
        (owner, kind): (&str, Kind),
        prefix: &str,
    ) -> Result<Vec<R>> {
        let query = self.query(
            "SELECT record FROM resources WHERE owner = $1 AND kind = $2 AND id >= $3 AND id < $4 \
             ORDER BY id, name",
        );
        let beyond = format!("{prefix}~");
        parse_all(query.bind(owner).bind(kind.word()).bind(prefix).bind(&beyond).column().await?)
    }

    pub async fn remove_resource(&self, (owner, kind): (&str, Kind), name: &str) -> Result<()> {
        let query = "DELETE FROM resources WHERE owner = $1 AND kind = $2 AND name = $3";
        self.query(query).bind(owner).bind(kind.word()).bind(name).run().await
    }
}
