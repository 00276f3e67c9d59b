//! What a data folder remembers of its cluster.

use std::io;

use coppice_catalog::Catalog;
use coppice_layers::LayerDir;
use coppice_model::{Context, Error, Result, Version, ids};
use coppice_store::DataDir;
use serde::{Deserialize, Serialize};

/// The setting in which a cluster's catalog has the operator's key.
pub const KEY_SETTING: &str = "api-key";

/// Refuses a team's key as the operator's. The CLI reads the same variable, so a shell may have one
/// in it.
pub async fn check_operator_key(catalog: &Catalog, key: &str) -> Result<()> {
    let hash = ids::digest(key);
    match catalog.keys().await?.into_iter().find(|team| team.hash == hash) {
        Some(team) => Err(Error::Invalid(format!(
            "COPPICE_API_KEY holds the key `{}`, which would become the operator's: unset it",
            team.name
        ))),
        None => Ok(()),
    }
}

#[derive(Clone)]
pub struct Joining {
    /// A `postgres://` URL.
    pub catalog: String,
    /// If absent, the one that the data folder remembers, or else the host's.
    pub name: Option<String>,
    /// Where the others reach it. Absent for a node that only builds templates.
    pub url: Option<String>,
    /// The SHA-256 of the certificate that it shows there, in hex.
    pub certificate: Option<String>,
    pub lease_seconds: u32,
    /// How long a node may be away before its running sandboxes count as lost.
    pub lost_seconds: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Membership {
    version: Version,
    /// The catalog's ID.
    catalog: String,
    pub(crate) node: String,
    /// Of its last lease, which the next process may take over at once.
    pub(crate) token: String,
}

impl Membership {
    pub(crate) fn read(folder: &DataDir) -> Result<Option<Self>> {
        let path = folder.path().join(DataDir::CLUSTER_FILE);
        let read = match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        read.step(format!("read {}", path.display()))
    }

    pub(crate) fn write(&self, folder: &DataDir) -> Result<()> {
        let write = || {
            DataDir::replace_file(
                &folder.path().join(DataDir::CLUSTER_FILE),
                &serde_json::to_vec(self)?,
            )
        };
        write().step(format!("write {}", DataDir::CLUSTER_FILE))
    }

    /// A cluster's catalog does not know the layers of a single node, and would have them freed.
    pub(crate) fn check_joinable(folder: &DataDir) -> Result<()> {
        let has_layers = !LayerDir::open(folder.path().join("layers"))?.list()?.is_empty();
        let has_catalog = folder.path().join("catalog.db").symlink_metadata().is_ok();
        if (has_catalog || has_layers) && Self::read(folder)?.is_none() {
            return Err(Error::Invalid(format!(
                "{} holds a single node's work: move that into the cluster with `coppice migrate`, \
                 or use an empty folder",
                folder.path().display()
            )));
        }
        Ok(())
    }

    /// What the folder remembers, or is to remember, if that agrees with `joining`.
    pub(crate) async fn enrol(
        folder: &DataDir,
        catalog: &Catalog,
        joining: &Joining,
    ) -> Result<Self> {
        let (id, path) = (catalog.setting_or("id", &ids::id()).await?, folder.path().display());
        match Self::read(folder)? {
            Some(known) if known.catalog != id => Err(Error::Invalid(format!(
                "{path} belongs to another cluster's catalog: name that one, or use an empty folder"
            ))),
            Some(Self { node, .. }) if joining.name.iter().any(|name| *name != node) => {
                Err(Error::Invalid(format!("{path} belongs to the node `{node}`: keep that name")))
            }
            Some(known) => Ok(known),
            None => Ok(Self {
                version: Version,
                catalog: id,
                node: name(joining)?,
                token: String::new(),
            }),
        }
    }
}

pub(crate) fn name(joining: &Joining) -> Result<String> {
    let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let name = joining.name.clone().unwrap_or_else(host);
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let is_plain = name.len() < 254
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(is_allowed);
    let wrong =
        format!("`{name:.64}` cannot name a node: give a --node-name that could be a host's");
    is_plain.then_some(name).ok_or(Error::Invalid(wrong))
}
