//! What a data folder remembers of its cluster.

use std::io;

use coppice_catalog::Catalog;
use coppice_layers::LayerDir;
use serde::{Deserialize, Serialize};

use super::Joining;
use crate::data_dir::DataDir;
use crate::error::{Context, Error, Result};
use crate::ids;
use crate::manifest::Version;

const FILE: &str = "cluster.json";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Membership {
    version: Version,
    /// The catalog's ID.
    catalog: String,
    pub(super) node: String,
    /// Of its last lease, which the next process may take over at once.
    pub(super) token: String,
}

impl DataDir {
    pub(crate) fn membership(&self) -> Result<Option<Membership>> {
        let path = self.path().join(FILE);
        let read = match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        read.step(format!("read {}", path.display()))
    }

    pub(super) fn remember(&self, membership: &Membership) -> Result<()> {
        let write =
            || Self::replace_file(&self.path().join(FILE), &serde_json::to_vec(membership)?);
        write().step(format!("write {FILE}"))
    }

    /// A cluster's catalog does not know the layers of a single node, and would have them freed.
    pub(super) fn check_joinable(&self) -> Result<()> {
        let has_layers = !LayerDir::open(self.path().join("layers"))?.list()?.is_empty();
        let has_catalog = self.path().join("catalog.db").symlink_metadata().is_ok();
        if (has_catalog || has_layers) && self.membership()?.is_none() {
            return Err(Error::Invalid(format!(
                "{} holds a single node's work: move that into the cluster with `coppice migrate`, \
                 or use an empty folder",
                self.path().display()
            )));
        }
        Ok(())
    }

    /// What the folder remembers, or is to remember, if that agrees with `joining`.
    pub(super) async fn enrol(&self, catalog: &Catalog, joining: &Joining) -> Result<Membership> {
        let (id, folder) = (catalog.setting_or("id", &ids::id()).await?, self.path().display());
        match self.membership()? {
            Some(known) if known.catalog != id => Err(Error::Invalid(format!(
                "{folder} belongs to another cluster's catalog: name that one, or use an empty folder"
            ))),
            Some(Membership { node, .. }) if joining.name.iter().any(|name| *name != node) => Err(
                Error::Invalid(format!("{folder} belongs to the node `{node}`: keep that name")),
            ),
            Some(known) => Ok(known),
            None => Ok(Membership {
                version: Version,
                catalog: id,
                node: name(joining)?,
                token: String::new(),
            }),
        }
    }
}

pub(super) fn name(joining: &Joining) -> Result<String> {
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
