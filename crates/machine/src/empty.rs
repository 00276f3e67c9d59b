//! Layers that hold nothing, for disks that are attached before their content is known.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use coppice_layers::LayerId;
use coppice_model::Result;
use coppice_store::{Pins, Store};

/// By size. Disks share them, or they would crowd real stacks out of the block daemon's cache.
#[derive(Default)]
pub struct EmptyLayers(tokio::sync::Mutex<HashMap<u64, Weak<Empty>>>);

pub(crate) struct Empty {
    pub(crate) layers: Vec<LayerId>,
    _pins: Pins,
}

impl EmptyLayers {
    pub(crate) async fn get(&self, store: &Store, bytes: u64) -> Result<Arc<Empty>> {
        let mut empties = self.0.lock().await;
        if let Some(empty) = empties.get(&bytes).and_then(Weak::upgrade) {
            return Ok(empty);
        }
        let (layers, pins) = store.empty_stack(bytes).await?;
        let empty = Arc::new(Empty { layers, _pins: pins });
        empties.retain(|_, empty| empty.strong_count() > 0);
        empties.insert(bytes, Arc::downgrade(&empty));
        Ok(empty)
    }
}
