//! Which chunks the cache holds, and when each was last used. It is rebuilt from the files.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use coppice_layers::{CHUNK, LayerId};

#[derive(Default)]
pub struct Ledger {
    layers: HashMap<LayerId, Held>,
    /// Counts fills and surveys, so that a higher stamp is a later use.
    clock: u64,
    pub bytes: u64,
}

struct Held {
    size: u64,
    /// One for each chunk, and 0 for one that is absent.
    stamps: Vec<u64>,
}

impl Held {
    fn bytes(&self, chunk: usize) -> u64 {
        (self.size - chunk as u64 * CHUNK).min(CHUNK).next_multiple_of(4096)
    }

    fn present(&self) -> impl Iterator<Item = (usize, u64)> {
        self.stamps.iter().copied().enumerate().filter(|&(_, stamp)| stamp != 0)
    }

    /// Returns the bytes that came and those that went.
    fn set(&mut self, chunks: Range<u64>, stamp: u64) -> (u64, u64) {
        let (mut came, mut went) = (0, 0);
        for chunk in index(chunks.start)..index(chunks.end).min(self.stamps.len()) {
            match (std::mem::replace(&mut self.stamps[chunk], stamp), stamp) {
                (0, 1..) => came += self.bytes(chunk),
                (1.., 0) => went += self.bytes(chunk),
                _ => {}
            }
        }
        (came, went)
    }
}

fn index(chunk: u64) -> usize {
    usize::try_from(chunk).unwrap_or(usize::MAX)
}

/// Joins ascending chunks into runs of at most `longest`.
pub fn runs(chunks: impl IntoIterator<Item = u64>, longest: u64) -> Vec<Range<u64>> {
    let mut runs = Vec::<Range<u64>>::new();
    for chunk in chunks {
        match runs.last_mut() {
            Some(run) if run.end == chunk && run.end - run.start < longest => run.end += 1,
            _ => runs.push(chunk..chunk + 1),
        }
    }
    runs
}

impl Ledger {
    pub fn add(&mut self, layer: LayerId, size: u64, chunks: Range<u64>) {
        let new = || Held { size, stamps: vec![0; index(size.div_ceil(CHUNK))] };
        self.clock += 1;
        self.bytes += self.layers.entry(layer).or_insert_with(new).set(chunks, self.clock).0;
    }

    pub fn remove(&mut self, layer: LayerId, chunks: Range<u64>) {
        self.bytes -= self.layers.get_mut(&layer).map_or(0, |held| held.set(chunks, 0).1);
    }

    pub fn forget(&mut self, layer: LayerId) {
        self.remove(layer, 0..u64::MAX);
        self.layers.remove(&layer);
    }

    pub fn size(&self, layer: LayerId) -> Option<u64> {
        Some(self.layers.get(&layer)?.size)
    }

    pub fn has(&self, layer: LayerId, chunk: u64) -> bool {
        self.layers.get(&layer).and_then(|held| held.stamps.get(index(chunk))) > Some(&0)
    }

    pub fn touch(&mut self, layer: LayerId, chunks: impl IntoIterator<Item = u64>) {
        let Some(held) = self.layers.get_mut(&layer) else { return };
        self.clock += 1;
        for chunk in chunks {
            if let Some(stamp @ 1..) = held.stamps.get_mut(index(chunk)) {
                *stamp = self.clock;
            }
        }
    }

    /// The coldest chunks, as many as must go to leave at most `goal` bytes.
    pub fn coldest(&self, goal: u64) -> Vec<(LayerId, Vec<Range<u64>>)> {
        let mut by_age = BTreeMap::<u64, u64>::new();
        for held in self.layers.values() {
            held.present()
                .for_each(|(n, stamp)| *by_age.entry(stamp).or_default() += held.bytes(n));
        }
        // All that is older than `edge` goes, and `excess` bytes of what is that old.
        let (mut excess, mut edge) = (self.bytes.saturating_sub(goal), 0);
        for (stamp, bytes) in by_age {
            edge = stamp;
            if bytes >= excess {
                break;
            }
            excess -= bytes;
        }
        let victims = self.layers.iter().map(|(&layer, held)| {
            let cold = held.present().filter(|&(chunk, stamp)| {
                let is_needed = stamp == edge && excess > 0;
                excess = excess.saturating_sub(if is_needed { held.bytes(chunk) } else { 0 });
                stamp < edge || is_needed
            });
            (layer, runs(cold.map(|(chunk, _)| chunk as u64), u64::MAX))
        });
        victims.filter(|(_, runs)| !runs.is_empty()).collect()
    }

    pub fn empty_layers(&self) -> Vec<LayerId> {
        let empty = self.layers.iter().filter(|(_, held)| held.present().next().is_none());
        empty.map(|(&layer, _)| layer).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_go_first_and_no_more_than_must() {
        let (layer, mut ledger) = (LayerId::random(), Ledger::default());
        ledger.add(layer, 9 * CHUNK + 1, 0..6);
        ledger.add(layer, 9 * CHUNK + 1, 8..99);
        ledger.touch(layer, [1, 7]);
        assert_eq!((ledger.bytes, ledger.has(layer, 7)), (7 * CHUNK + 4096, false));
        assert_eq!(ledger.coldest(ledger.bytes), []);
        assert_eq!(ledger.coldest(5 * CHUNK), [(layer, vec![0..1, 2..4])]);
        assert_eq!(ledger.coldest(CHUNK), [(layer, vec![0..1, 2..6, 8..10])]);
        ledger.remove(layer, 0..10);
        assert_eq!((ledger.bytes, ledger.empty_layers()), (0, vec![layer]));
    }
}
