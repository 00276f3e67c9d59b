//! Disks that are attached before their content is known.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use coppice_blockd::Disk;
use coppice_layers::LayerId;

use crate::blocking;
use crate::error::Result;
use crate::node::Node;
use crate::store::Pins;

/// A disk on an empty layer, so that no cache can hold anything of another sandbox.
pub(crate) struct Blank {
    pub(super) disk: Disk,
    _empty: Arc<Empty>,
}

/// By size. Blanks share them, or they would crowd real stacks out of the block daemon's cache.
pub(super) type Empties = tokio::sync::Mutex<HashMap<u64, Weak<Empty>>>;

pub(super) struct Empty {
    layers: Vec<LayerId>,
    _pins: Pins,
}

impl Empty {
    async fn of(node: &Node, bytes: u64) -> Result<Arc<Self>> {
        let mut empties = node.pool.empties.lock().await;
        if let Some(empty) = empties.get(&bytes).and_then(Weak::upgrade) {
            return Ok(empty);
        }
        let (dir, id) = (node.store.dir.clone(), LayerId::random());
        let pins = node.store.pin(&[id]);
        let layers = blocking(move || dir.writer(id, bytes)?.finish()).await?;
        let empty = Arc::new(Self { layers, _pins: pins });
        empties.retain(|_, empty| empty.strong_count() > 0);
        empties.insert(bytes, Arc::downgrade(&empty));
        Ok(empty)
    }
}

impl Blank {
    pub(super) async fn new(node: &Node, name: &str, bytes: u64) -> Result<Self> {
        let empty = Empty::of(node, bytes).await?;
        let disk = node.blockd.attach_at(name, &empty.layers, node.config.disk_rate).await?;
        Ok(Self { disk, _empty: empty })
    }

    pub(crate) async fn fill(mut self, layers: &[LayerId]) -> Result<Disk> {
        self.disk.restack(layers).await?;
        Ok(self.disk)
    }
}
