//! Decides which repository a node uses, and refuses one that would lose layers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_catalog::Catalog;
use coppice_model::{Context, Error, Result, ids};
use coppice_repository::{Location, Repository};

/// In the data folder, for a node that has a bound on its cache and no repository of its own.
const DEFAULT: &str = "store";

/// Where a node keeps what it stores, besides its data folder.
#[derive(Clone, Default)]
pub struct Storage {
    /// The catalog remembers it.
    pub repository: Option<Location>,
    /// The data folder remembers it.
    pub catalog: Option<PathBuf>,
    /// If absent, half of the file system.
    pub cache_bytes: Option<u64>,
    /// How long a read waits for what is not cached.
    pub fetch_seconds: u32,
}

/// Without any, the layer folder is the repository: a second copy on its disk would be no safer.
pub async fn open_repository(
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
    let id = catalog.setting_or("id", &ids::id()).await?;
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
