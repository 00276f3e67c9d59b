//! Where the space went.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use coppice_catalog::Holder;
use coppice_model::{Context, Result};
use coppice_protocol::storage::{Local, NodeStorage, Registries, Repository};
use coppice_tasks::blocking;

use crate::data_dir::DataDir;
use crate::store::Store;

/// The disk space of a file, or of all that is in a folder. What vanishes meanwhile takes none.
fn bytes_in(path: &Path) -> u64 {
    let Ok(entries) = std::fs::read_dir(path) else {
        return path.metadata().map_or(0, |file| file.blocks() * 512);
    };
    entries.flatten().map(|entry| bytes_in(&entry.path())).sum()
}

impl Store {
    /// Evicts up to `bytes` of what can be fetched again.
    pub async fn shed_cache(&self, bytes: u64) -> Result<()> {
        self.cache.shed(bytes).await.step("evict cached layers")
    }

    /// How many layers wait for their upload to the repository, and their bytes.
    pub fn unsent(&self) -> (u64, u64) {
        let unsent = self.outbox.unsent.borrow();
        (unsent.sizes.len() as u64, unsent.bytes)
    }

    pub async fn space(&self, data_dir: &Path) -> Result<NodeStorage> {
        let (dir, data_dir) = (self.dir.clone(), data_dir.to_owned());
        let layers = blocking(move || dir.list()).await?;
        let (holders, dir) = (self.catalog.holders(&layers).await?, self.dir.clone());
        let measure = move || {
            let sum = |names: &[&str]| names.iter().map(|it| bytes_in(&data_dir.join(it))).sum();
            let mut local = Local {
                writable: sum(&["blockd/writable"]),
                uploads: sum(&["uploads"]),
                catalog: sum(&["catalog.db", "catalog.db-wal"]),
                assets: bytes_in(&DataDir::assets(&data_dir)),
                ..Local::default()
            };
            for (layer, holder) in layers.into_iter().zip(holders) {
                *match holder {
                    Some(Holder::Template) => &mut local.templates,
                    Some(Holder::Cache) => &mut local.images,
                    Some(Holder::Volume) => &mut local.volumes,
                    Some(Holder::Sandbox) => &mut local.sandboxes,
                    None => &mut local.unrecorded,
                } += bytes_in(&dir.file(layer));
            }
            Result::Ok(local)
        };
        let (local, totals) = (blocking(measure).await?, self.catalog.totals().await?);
        let (cache, unsent) = (self.cache.usage(), self.outbox.unsent.borrow());
        Ok(NodeStorage {
            local_bytes: local,
            cache,
            repository: self.repository.as_ref().map(|repository| Repository {
                location: repository.location.to_string(),
                layers: totals.objects,
                layer_bytes: totals.object_bytes,
                stored_bytes: totals.stored_bytes,
                unsent_layers: unsent.sizes.len() as u64,
                unsent_bytes: unsent.bytes,
                error: unsent.failure.clone().filter(|_| !unsent.sizes.is_empty()),
            }),
            registries: Registries { layers: totals.blobs, bytes: totals.blob_bytes },
        })
    }
}
