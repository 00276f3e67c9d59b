//! Records the chunks that a start reads, and fetches them in bulk for a later one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use coppice_layers::{CHUNK, LayerId, is_damage};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Cache;
use crate::ledger::runs;
use crate::transfer::finish;

/// A start waits for no more than this.
const MOST_PREFETCHED: u64 = 512 << 20;

/// Runs of chunks, as the first and the one after the last.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trace(pub BTreeMap<LayerId, Vec<(u64, u64)>>);

impl Trace {
    pub fn add(&mut self, layer: LayerId, chunks: Range<u64>) {
        self.0.entry(layer).or_default().push((chunks.start, chunks.end));
    }
}

pub(crate) type Seen = Mutex<HashMap<LayerId, BTreeSet<u64>>>;

/// It sees every guest's reads of its layers.
pub struct Recording(Arc<Cache>, Arc<Seen>);

impl Recording {
    pub async fn finish(self) -> Trace {
        self.0.note_touched().await;
        let mut trace = Trace::default();
        for (layer, chunks) in self.1.lock().drain() {
            runs(chunks, u64::MAX).into_iter().for_each(|run| trace.add(layer, run));
        }
        trace
    }
}

impl Cache {
    pub async fn record(self: &Arc<Self>, layers: &[LayerId]) -> Recording {
        self.note_touched().await;
        let seen = Arc::new(Mutex::new(layers.iter().map(|&it| (it, BTreeSet::new())).collect()));
        self.recordings.lock().push(Arc::downgrade(&seen));
        Recording(self.clone(), seen)
    }

    pub(crate) async fn note_touched(&self) {
        let Ok(owner) = self.owner() else { return };
        let touched = owner.touched().await;
        let mut recordings = self.recordings.lock();
        recordings.retain(|seen| seen.strong_count() > 0);
        for (layer, chunks) in touched {
            for seen in recordings.iter().filter_map(std::sync::Weak::upgrade) {
                seen.lock().get_mut(&layer).into_iter().for_each(|seen| seen.extend(&chunks));
            }
            self.ledger.lock().touch(layer, chunks);
        }
    }

    /// Brings the two ends of each layer, which opening it reads, and what `trace` has of it.
    /// What is here already counts as used.
    pub async fn prefetch(self: &Arc<Self>, layers: &[LayerId], trace: &Trace) -> io::Result<()> {
        try_join_all(layers.iter().map(|&layer| self.summon(layer))).await?;
        let mut left = MOST_PREFETCHED.min(self.limits.bytes / 2) / CHUNK;
        let mut jobs = Vec::new();
        for &layer in layers.iter().rev() {
            let Some(size) = self.ledger.lock().size(layer) else { continue };
            let end = size.div_ceil(CHUNK);
            let traced = trace.0.get(&layer).into_iter().flatten();
            let traced = traced.flat_map(|&(first, after)| first..after.min(end));
            let mut chunks: BTreeSet<_> = traced.zip(0..left).map(|(chunk, _)| chunk).collect();
            left -= chunks.len() as u64;
            chunks.extend([0, size.saturating_sub(CHUNK / 2) / CHUNK, end.saturating_sub(1)]);
            self.ledger.lock().touch(layer, chunks.iter().copied());
            jobs.extend(self.guess(layer, chunks.into_iter().collect()));
        }
        // The guest may never read a chunk that is damaged.
        finish(jobs).await.or_else(|error| if is_damage(&error) { Ok(()) } else { Err(error) })
    }
}
