//! Counts the uses of layers that no record shows, such as those of a start or a capture under way.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use coppice_layers::LayerId;
use coppice_model::{Manifest, Portable};
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct PinTable {
    pub(crate) uses: Mutex<Uses>,
    /// Told when a layer loses its last pin.
    pub(crate) released: Notify,
}

#[derive(Default)]
pub(crate) struct Uses {
    /// The VMs that the last run left have pinned their layers.
    pub(crate) is_complete: bool,
    pub(crate) pins: HashMap<LayerId, usize>,
    /// Not pinned, and not yet looked up in the catalog.
    pub(crate) loose: HashSet<LayerId>,
    /// Being collected. A pin takes a layer out again.
    pub(crate) condemned: HashSet<LayerId>,
    /// A record had them when they were looked up. It may go without this node's knowing, by another
    /// node's hand or after a write whose answer was lost, so the next sweep looks again.
    pub(crate) recorded: HashSet<LayerId>,
}

/// Layers that stay for as long as this lives, whatever the catalog says. When it is dropped they
/// are looked up there, and freed if no record has them.
pub struct Pins {
    table: Arc<PinTable>,
    layers: Vec<LayerId>,
}

impl PinTable {
    pub(crate) fn pin(self: &Arc<Self>, layers: &[LayerId]) -> Pins {
        let mut uses = self.uses.lock();
        for layer in layers {
            *uses.pins.entry(*layer).or_default() += 1;
            uses.loose.remove(layer);
            uses.condemned.remove(layer);
        }
        Pins { table: self.clone(), layers: layers.to_vec() }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        let Uses { pins, loose, .. } = &mut *self.table.uses.lock();
        for layer in &self.layers {
            let count = pins.entry(*layer).or_insert(1);
            *count -= 1;
            if *count == 0 {
                pins.remove(layer);
                loose.insert(*layer);
                self.table.released.notify_one();
            }
        }
    }
}

/// A manifest whose layers are pinned, and the device state that goes with its memory.
pub struct Snapshot {
    pub manifest: Manifest,
    pub state: Arc<[u8]>,
    pub(crate) _pins: Pins,
}

impl Snapshot {
    pub fn portable(&self) -> Portable {
        Portable::new(self.manifest.clone(), &self.state)
    }
}
