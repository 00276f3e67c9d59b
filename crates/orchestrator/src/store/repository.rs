//! Decides which repository a node uses, and refuses one that would lose layers.

use std::path::Path;
use std::sync::Arc;

use coppice_catalog::Catalog;
use coppice_store::{Location, Repository};

use super::{Storage, Store};
use crate::error::{Context, Error, Result};

/// In the data folder, for a node that has a bound on its cache and no repository of its own.
const DEFAULT: &str = "store";

/// Without any, the layer folder is the repository: a second copy on its disk would be no safer.
pub(crate) async fn open(
    data_dir: &Path,
    catalog: &Catalog,
    storage: &Storage,
) -> Result<Option<Arc<Repository>>> {
    let known = catalog.setting("repository").await?;
    if catalog.is_shared() && known.is_none() && storage.repository.is_none() {
        return Err(Error::Invalid(
            "a cluster needs a repository that all nodes reach: give --store".into(),
        ));
    }
    let default = || storage.cache_bytes.map(|_| DEFAULT.to_owned());
    let name = storage.repository.as_ref().map(Location::to_string);
    let Some(name) = name.or(known.clone()).or_else(default) else { return Ok(None) };
    let location = match name.parse().map_err(Error::Invalid)? {
        Location::Folder(path) => Location::Folder(data_dir.join(path)),
        remote => remote,
    };
    let id = catalog.setting_or("id", &crate::ids::id()).await?;
    let step = format!("use the repository {location}");
    let repository = Repository::open(location, id).step(&step)?;
    if known.as_ref() != Some(&name) {
        let digests = catalog.digests().await?;
        if digests.is_empty() {
            repository.create().await.step(step)?;
        } else {
            // The catalog counts on objects, so this can only be the old one in a new place.
            let old = known.unwrap_or_default();
            let step = format!("{step} in place of {old}, which must be copied there first");
            repository.check_moved(digests).await.step(step)?;
        }
        catalog.set("repository", &name).await.and(catalog.sync().await)?;
    }
    Ok(Some(Arc::new(repository)))
}

impl Store {
    pub(crate) fn has_repository(&self) -> bool {
        self.repository.is_some()
    }

    pub(super) fn failed(&self, error: &std::io::Error) -> Error {
        let name = self.repository.as_ref().map(|it| it.location.to_string()).unwrap_or_default();
        Error::Unavailable(format!("the repository {name} failed: {error}"))
    }
}
