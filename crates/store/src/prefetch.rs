//! Brings what a start will read before the start, and learns that from a template's first one.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use coppice_layers::LayerId;
use coppice_model::{Chain, Error, Manifest, Memory, Result};
use coppice_repository::Trace;

use crate::pins::Pins;
use crate::store::Store;

/// How long a recording goes on after the guest has answered, to take in its first commands.
const RECORDED: Duration = Duration::from_secs(10);
/// Memory that no trace covers is fetched whole, if there is no more of it than this.
const MOST_UNTRACED: u64 = 256 << 20;

/// Whether a start is recorded if it is the first of its kind.
#[derive(Clone, Copy)]
pub enum Learn {
    Nothing,
    /// The trace is kept under the top layer of its memory.
    Template,
    /// Its memory is a generic guest's, so the trace is kept under the top layer of the image.
    Image,
}

/// A start whose reads are being recorded.
pub struct Recording {
    store: Arc<Store>,
    reads: Option<coppice_repository::Recording>,
    _pins: Pins,
    top: LayerId,
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.store.recording.lock().remove(&self.top);
    }
}

impl Store {
    /// Gives each layer a file, and fetches what opening it reads.
    pub async fn summon(&self, layers: &[LayerId]) -> Result<()> {
        self.prefetch(layers, &Trace::default()).await
    }

    async fn prefetch(&self, layers: &[LayerId], trace: &Trace) -> Result<()> {
        let partial: Vec<_> = layers.iter().copied().filter(|&it| !self.dir.is_whole(it)).collect();
        self.cache.prefetch(&partial, trace).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Error::Step { step: "fetch a layer".into(), source: error.into() }
            }
            _ => Error::Unavailable(format!("cannot fetch a layer: {error}")),
        })
    }

    /// Fetches what a start from `manifest` will read, which includes `memory` unless it boots.
    pub async fn prepare(
        self: &Arc<Self>,
        manifest: &Manifest,
        memory: Option<&Memory>,
        learn: Learn,
    ) -> Result<Option<Recording>> {
        let disks = manifest.disks().flat_map(|disk| &disk.layers);
        let memory = memory.map_or(&[][..], |memory| &memory.chain.layers);
        let layers: Vec<_> = disks.chain(memory).copied().collect();
        if self.repository.is_none() && layers.iter().all(|&layer| self.dir.is_whole(layer)) {
            return Ok(None);
        }
        // A paused sandbox reads much what its template does.
        let found = self.catalog.trace::<Trace>(memory).await?;
        let (traced, mut trace) = found.map_or_else(Default::default, |(n, trace)| (n + 1, trace));
        let mut size = 0;
        for &layer in memory[traced..].iter().filter(|&&layer| !self.dir.is_whole(layer)) {
            size += self.catalog.object(layer).await?.map_or(0, |(_, size, _)| size);
        }
        for &layer in memory[traced..].iter().filter(|_| size <= MOST_UNTRACED) {
            trace.add(layer, 0..u64::MAX);
        }
        let Chain { layers: root, base } = &manifest.disk;
        let image = root.get(base.saturating_sub(1)..*base).unwrap_or_default();
        let mut untraced_image = image.last();
        if (matches!(learn, Learn::Image) || !image.iter().all(|&layer| self.dir.is_whole(layer)))
            && let Some((_, Trace(reads))) = self.catalog.trace(image).await?
        {
            reads
                .into_iter()
                .for_each(|(layer, runs)| trace.0.entry(layer).or_default().extend(runs));
            untraced_image = None;
        }
        self.prefetch(&layers, &trace).await?;
        let top = match learn {
            Learn::Nothing => None,
            Learn::Template => memory[traced..].last(),
            Learn::Image => untraced_image,
        };
        let Some(top) = top.copied().filter(|top| self.recording.lock().insert(*top)) else {
            return Ok(None);
        };
        let mut recording =
            Recording { store: self.clone(), reads: None, _pins: self.pin(&[top]), top };
        recording.reads = Some(self.cache.record(&layers).await);
        Ok(Some(recording))
    }
}

impl Recording {
    /// Stores the trace after a while. If that fails, a later start is recorded instead.
    pub fn finish_later(mut self) {
        let (tasks, reads) = (self.store.tasks.clone(), self.reads.take());
        tasks.spawn(Box::pin(async move {
            self.store.tasks.closing.run_until_cancelled(tokio::time::sleep(RECORDED)).await;
            let Some(reads) = reads else { return };
            let trace = reads.finish().await;
            // A view that was in the page cache already has read nothing.
            if trace.0.contains_key(&self.top) {
                let _ = self.store.catalog.put_trace(self.top, &trace).await;
            }
        }));
    }
}
