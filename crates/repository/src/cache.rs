//! Keeps the files that are only a cache within their bound.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use coppice_layers::{CachedFile, LayerDir, LayerId, chunks_of};
use coppice_protocol::storage;
use parking_lot::Mutex;

use crate::ledger::Ledger;
use crate::trace::Seen;
use crate::transfer::Remote;
use crate::{Owner, blocking};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub bytes: u64,
    /// How long a read is tried again before it fails.
    pub patience: Duration,
}

pub struct Cache {
    pub limits: Limits,
    pub(crate) dir: LayerDir,
    pub(crate) owner: Weak<dyn Owner>,
    pub(crate) ledger: Mutex<Ledger>,
    pub(crate) remotes: Mutex<HashMap<LayerId, Arc<Remote>>>,
    pub(crate) recordings: Mutex<Vec<Weak<Seen>>>,
    /// Held from making room until it is filled, so that files and ledger agree.
    turn: tokio::sync::Mutex<()>,
    unsent: AtomicU64,
    fetched: AtomicU64,
}

impl Cache {
    /// `dir` must not fetch.
    pub fn new(dir: LayerDir, limits: Limits, owner: Weak<dyn Owner>) -> Arc<Self> {
        let (ledger, remotes, recordings, turn, unsent, fetched) = Default::default();
        Arc::new(Self { limits, dir, owner, ledger, remotes, recordings, turn, unsent, fetched })
    }

    /// Learns what the files hold. Those that were filled longest ago count as the coldest.
    pub async fn load(self: &Arc<Self>) -> io::Result<()> {
        let cache = self.clone();
        blocking(move || {
            let mut layers = cache.dir.list()?;
            layers.retain(|&layer| !cache.dir.is_whole(layer));
            layers.sort_by_cached_key(|&it| cache.dir.file(it).metadata().ok()?.modified().ok());
            layers.into_iter().try_for_each(|layer| cache.survey(layer))
        })
        .await
    }

    pub(crate) fn survey(&self, layer: LayerId) -> io::Result<()> {
        let Some(file) = self.dir.cached(layer)? else { return Ok(()) };
        let runs = file.held()?;
        let mut ledger = self.ledger.lock();
        ledger.add(layer, file.size(), 0..0);
        runs.into_iter().for_each(|run| ledger.add(layer, file.size(), run));
        Ok(())
    }

    /// Takes over a whole file whose layer has become safe elsewhere.
    pub async fn adopt(self: &Arc<Self>, layer: LayerId) -> io::Result<()> {
        let (cache, _turn) = (self.clone(), self.turn.lock().await);
        blocking(move || cache.dir.make_cache(layer).and_then(|()| cache.survey(layer))).await?;
        self.make_room(0).await
    }

    /// For a layer whose file has been removed.
    pub fn forget(&self, layer: LayerId) {
        self.ledger.lock().forget(layer);
        self.moved(layer);
    }

    /// Has the owner asked again where a layer is.
    pub fn moved(&self, layer: LayerId) {
        self.remotes.lock().remove(&layer);
    }

    /// Files that wait for their upload cannot be evicted, so others make way for them.
    pub fn set_unsent(&self, bytes: u64) {
        self.unsent.store(bytes, Relaxed);
    }

    /// Evicts whatever is over the bound.
    pub async fn trim(self: &Arc<Self>) -> io::Result<()> {
        let _turn = self.turn.lock().await;
        self.make_room(0).await
    }

    /// Evicts up to `bytes` because the file system is nearly full. Running guests keep some cache.
    pub async fn shed(self: &Arc<Self>, bytes: u64) -> io::Result<()> {
        let _turn = self.turn.lock().await;
        let held = self.ledger.lock().bytes;
        let goal = held.saturating_sub(bytes).max(self.limits.bytes / 16);
        if goal < held { self.evict(goal).await } else { Ok(()) }
    }

    /// Fetched bytes count since the cache was opened, after any decompression.
    pub fn usage(&self) -> storage::Cache {
        let (bytes, fetched_bytes) = (self.ledger.lock().bytes, self.fetched.load(Relaxed));
        storage::Cache { bytes, limit_bytes: self.limits.bytes, fetched_bytes }
    }

    pub(crate) fn owner(&self) -> io::Result<Arc<dyn Owner>> {
        self.owner.upgrade().ok_or_else(|| io::Error::other("the node is stopping"))
    }

    pub(crate) fn file(&self, layer: LayerId) -> io::Result<CachedFile> {
        self.dir.cached(layer)?.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub(crate) async fn fill(
        self: &Arc<Self>,
        layer: LayerId,
        chunks: Range<u64>,
        data: Bytes,
    ) -> io::Result<()> {
        self.fetched.fetch_add(data.len() as u64, Relaxed);
        let _turn = self.turn.lock().await;
        self.make_room(data.len() as u64).await?;
        let cache = self.clone();
        let written = blocking(move || {
            let file = cache.file(layer)?;
            let written = file.fill(chunks.start, &data);
            match written {
                Ok(()) => cache.ledger.lock().add(layer, file.size(), chunks),
                Err(_) => file.evict(&chunks)?,
            }
            written
        });
        let written = written.await;
        if written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::StorageFull) {
            // The next try finds this room.
            let held = self.ledger.lock().bytes;
            self.evict(held - held / 4).await?;
        }
        written
    }

    pub(crate) async fn discard(
        self: &Arc<Self>,
        layer: LayerId,
        ranges: Vec<Range<u64>>,
    ) -> io::Result<()> {
        tracing::warn!(%layer, ?ranges, "a cached layer is damaged, and is fetched again");
        self.remotes.lock().get(&layer).into_iter().for_each(|remote| remote.note_damage());
        let (cache, _turn) = (self.clone(), self.turn.lock().await);
        blocking(move || cache.punch(layer, ranges.iter().map(chunks_of).collect())).await
    }

    async fn make_room(self: &Arc<Self>, bytes: u64) -> io::Result<()> {
        // Running guests need some cache, however much waits for its upload.
        let limit = self.limits.bytes;
        let budget = limit.saturating_sub(self.unsent.load(Relaxed)).max(limit / 4);
        if self.ledger.lock().bytes + bytes <= budget {
            return Ok(());
        }
        // Choosing looks at every chunk, so it frees enough for a while.
        self.evict((budget - budget / 16).saturating_sub(bytes)).await
    }

    async fn evict(self: &Arc<Self>, goal: u64) -> io::Result<()> {
        self.note_touched().await;
        let (cache, owner) = (self.clone(), self.owner()?);
        blocking(move || {
            let victims = cache.ledger.lock().coldest(goal);
            victims.into_iter().try_for_each(|(layer, runs)| cache.punch(layer, runs))?;
            let empty = cache.ledger.lock().empty_layers();
            empty.into_iter().for_each(|layer| owner.release(layer));
            Ok(())
        })
        .await
    }

    fn punch(&self, layer: LayerId, runs: Vec<Range<u64>>) -> io::Result<()> {
        let Some(file) = self.dir.cached(layer)? else {
            self.forget(layer);
            return Ok(());
        };
        for run in runs {
            file.evict(&run)?;
            self.ledger.lock().remove(layer, run);
        }
        Ok(())
    }
}
