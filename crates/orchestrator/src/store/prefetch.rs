//! Brings what a start will read before the start, and learns that from a template's first one.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use coppice_layers::LayerId;
use coppice_store::Trace;

use super::{Pins, Snapshot, Store};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::parts::Mode;

pub(super) const OLD_DAEMON: &str = "the running block daemon is from an earlier release, and reads \
     only whole layers: drain the node and start it again to finish the upgrade";
/// How long a recording goes on after the guest has answered, to take in its first commands.
const RECORDED: Duration = Duration::from_secs(10);
/// Memory that no trace covers is fetched whole, if there is no more of it than this.
const MOST_UNTRACED: u64 = 256 << 20;

/// A start whose reads are being recorded.
pub(crate) struct Recording {
    reads: Option<coppice_store::Recording>,
    pins: Pins,
    top: LayerId,
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.pins.store.recording.lock().remove(&self.top);
    }
}

impl Store {
    /// Gives each layer a file, and fetches what opening it reads.
    pub(crate) async fn summon(&self, layers: &[LayerId]) -> Result<()> {
        self.prefetch(layers, &Trace::default()).await
    }

    async fn prefetch(&self, layers: &[LayerId], trace: &Trace) -> Result<()> {
        let partial: Vec<_> = layers.iter().copied().filter(|&it| !self.dir.is_whole(it)).collect();
        if !partial.is_empty() && self.blockd.lock().is_none() {
            return Err(Error::Unavailable(OLD_DAEMON.into()));
        }
        self.cache.prefetch(&partial, trace).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Error::Step { step: "fetch a layer".into(), source: error.into() }
            }
            _ => Error::Unavailable(format!("cannot fetch a layer: {error}")),
        })
    }

    pub(crate) async fn prepare(
        self: &Arc<Self>,
        snapshot: &Snapshot,
        mode: Mode,
    ) -> Result<Option<Recording>> {
        let disks = snapshot.manifest.disks().flat_map(|disk| &disk.layers);
        let memory = mode.memory_of(snapshot).map_or(&[][..], |memory| &memory.chain.layers);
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
        self.prefetch(&layers, &trace).await?;

        let is_new =
            |top: &LayerId| matches!(mode, Mode::Shared) && self.recording.lock().insert(*top);
        let Some(top) = memory[traced..].last().copied().filter(is_new) else { return Ok(None) };
        let mut recording = Recording { reads: None, pins: self.pin(&[top]), top };
        recording.reads = Some(self.cache.record(&layers).await);
        Ok(Some(recording))
    }
}

impl Recording {
    /// Stores the trace after a while. If that fails, a later start is recorded instead.
    pub(crate) fn finish_later(mut self, node: &Node) {
        let closing = node.closing.clone();
        node.tasks.spawn(async move {
            closing.run_until_cancelled(tokio::time::sleep(RECORDED)).await;
            let trace = self.reads.take()?.finish().await;
            // A view that was in the page cache already has read nothing.
            trace.0.get(&self.top)?;
            self.pins.store.catalog.put_trace(self.top, &trace).await.ok()
        });
    }
}
