//! Keeps chains short, so that a late generation costs what an early one does, and drops the data
//! that a guest has deleted from the layers that only its sandbox has.

use std::sync::Arc;

use coppice_catalog::Holder;
use coppice_layers::{LayerDir, LayerId};
use coppice_model::{Chain, Manifest, Result};
use coppice_tasks::blocking;
use futures_util::future::BoxFuture;

use crate::pins::Pins;
use crate::store::Store;

/// A chain with more layers than this above its base is merged in the background.
const TIDY: usize = 4;
/// Above this many, a capture waits for a merge. Only lines of sandboxes that each end before
/// their own merge does get so far.
const LONGEST: usize = 24;
/// The same where a merge may have to wait for the repository.
const LONGEST_REMOTE: usize = 96;
/// A merge that only frees space must free this much, and copy at most this many times as much.
pub const LEAST_FREED: u64 = 16 << 20;
const COPIED_FOR_FREED: u64 = 4;

/// Where the run of layers to merge begins, given their sizes from the bottom up.
///
/// A layer joins only when it is not much larger than all above it, so a byte is copied a
/// logarithmic number of times.
fn plan(sizes: &[u64]) -> Option<usize> {
    if sizes.len() <= TIDY {
        return None;
    }
    let mut start = (sizes.len() - 1).min(LONGEST / 2);
    let mut run: u64 = sizes[start..].iter().sum();
    while start > 0 && sizes[start - 1] <= 2 * run {
        start -= 1;
        run += sizes[start];
    }
    (start + 1 < sizes.len()).then_some(start)
}

/// Where the run of layers begins whose merge pays best, if any frees enough for what it copies.
fn plan_to_free(dir: &LayerDir, layers: &[LayerId]) -> coppice_layers::Result<Option<usize>> {
    let mut gains = Vec::new();
    for start in 0..layers.len().saturating_sub(1) {
        let stack = dir.stack(&layers[start..])?;
        let stored: u64 = stack.layers().iter().map(|layer| layer.data_bytes()).sum();
        let copied: u64 = stack.extents().filter(|it| !it.zeroed).map(|it| it.len).sum();
        let freed = stored.saturating_sub(copied);
        let gain = (freed * COPIED_FOR_FREED).checked_sub(copied).filter(|_| freed >= LEAST_FREED);
        gains.extend(gain.map(|gain| (gain, start)));
    }
    Ok(gains.into_iter().max().map(|(_, start)| start))
}

impl Store {
    /// Whether a chain is so long that a capture has to wait for a merge.
    pub fn must_merge(&self, manifest: &Manifest) -> bool {
        let longest = if self.repository.is_some() { LONGEST_REMOTE } else { LONGEST };
        longest_chain(manifest) > longest
    }

    /// Whether a merge must begin now, to be done before any capture has to wait for it.
    pub fn must_merge_soon(&self, manifest: &Manifest) -> bool {
        longest_chain(manifest) > LONGEST - TIDY
    }

    /// The work of merging a manifest's chains, if there is any. With `must_send` it includes
    /// the upload of the new layers.
    pub fn merge(
        self: &Arc<Self>,
        manifest: &Manifest,
        must_send: bool,
    ) -> Option<BoxFuture<'static, Result<Merged>>> {
        let chains = Some(untidy(manifest)).filter(|chains| !chains.is_empty())?;
        let all: Vec<_> = chains.iter().flat_map(|(layers, _)| layers).copied().collect();
        let (this, pins) = (self.clone(), self.pin(&all));
        Some(Box::pin(async move {
            // Each chain, with where a run begins that is worth merging for its space.
            let mut work = Vec::new();
            for (layers, is_written) in chains {
                let freeing = if is_written { this.wasteful(&layers).await? } else { None };
                if freeing.is_some() || layers.len() > TIDY {
                    work.push((layers, freeing));
                }
            }
            if work.is_empty() {
                return Ok(Merged { runs: Vec::new(), is_sent: true });
            }
            let turn = this.turn_to_read_all().await;
            let (store, mut steps) = (this.clone(), this.tasks.steps("merge"));
            let runs = blocking(move || {
                let (_pins, mut merged) = (pins, Vec::new());
                for (layers, freeing) in work {
                    let sizes = layers.iter().map(|&layer| store.dir.stored_bytes(layer));
                    let sizes = sizes.collect::<std::result::Result<Vec<_>, _>>()?;
                    let Some(start) = plan(&sizes).into_iter().chain(freeing).min() else {
                        continue;
                    };
                    let new = match store.dir.merge(&layers[start..]) {
                        // A chain may stay long for now, and a pause must not fail for that.
                        Err(error) if error.is_out_of_space() => continue,
                        new => new?,
                    };
                    let pins = store.pin(&new);
                    store.dir.sync(&new)?;
                    merged.push((layers[start..].to_vec(), new, pins));
                }
                steps.done("write").map(|()| merged)
            })
            .await?;
            drop(turn);
            for (_, new, _) in runs.iter().filter(|_| must_send) {
                this.send_all(new).await?;
            }
            Ok(Merged { runs, is_sent: must_send || this.repository.is_none() })
        }))
    }

    /// The first of the layers at the top of a disk that nothing but one sandbox and its volume
    /// has. Merging a layer that others keep would take more space, and free none.
    async fn first_unshared(&self, layers: &[LayerId]) -> Result<usize> {
        let holders = self.catalog.holders(layers).await?;
        let forked = self.catalog.shared_by_sandboxes(layers).await?;
        let is_shared = |(layer, holder): (&LayerId, &Option<Holder>)| {
            matches!(holder, Some(Holder::Template | Holder::Cache)) || forked.contains(layer)
        };
        Ok(layers.iter().zip(&holders).rposition(is_shared).map_or(0, |shared| shared + 1))
    }

    /// Where the part of a disk's chain begins that is worth merging for the space that this frees.
    async fn wasteful(&self, layers: &[LayerId]) -> Result<Option<usize>> {
        let below_top = layers.iter().rev().skip(1);
        // Most chains are small, and cost no query.
        if below_top.flat_map(|&it| self.local.stored_bytes(it)).sum::<u64>() < LEAST_FREED {
            return Ok(None);
        }
        let first = self.first_unshared(layers).await?;
        let (dir, own) = (self.dir.clone(), layers[first..].to_vec());
        Ok(blocking(move || plan_to_free(&dir, &own)).await?.map(|start| first + start))
    }
}

fn longest_chain(manifest: &Manifest) -> usize {
    let memory = manifest.memory.iter().map(|memory| &memory.chain);
    manifest.disks().chain(memory).map(|chain| chain.layers.len() - chain.base).max().unwrap_or(0)
}

/// The layers that may be merged, of each chain that has many or may hold deleted data. With
/// each comes whether it is a disk that the guest writes.
fn untidy(manifest: &Manifest) -> Vec<(Vec<LayerId>, bool)> {
    // Merging layers that are mapped costs the next restore its warm view.
    let memory = manifest.memory.iter().map(|memory| {
        let is_overlong = memory.chain.layers.len() - memory.chain.base > LONGEST;
        let floor = if is_overlong { memory.chain.base } else { memory.mapped };
        (&memory.chain.layers[floor..], false)
    });
    let written = [true].into_iter().chain(manifest.drives.iter().map(|drive| !drive.read_only));
    let disks = manifest.disks().map(|disk| &disk.layers[disk.base..]).zip(written);
    (memory.chain(disks))
        .filter(|&(layers, is_written)| layers.len() > if is_written { 1 } else { TIDY })
        .map(|(layers, is_written)| (layers.to_vec(), is_written))
        .collect()
}

/// Runs of layers, and synced layers that hold the same.
pub struct Merged {
    runs: Vec<(Vec<LayerId>, Vec<LayerId>, Pins)>,
    /// The new layers are in the repository, if there is one.
    pub is_sent: bool,
}

impl Merged {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Puts the new layers in place of the runs that `manifest` still has.
    pub fn apply(&self, manifest: &mut Manifest) {
        for (old, new, _) in &self.runs {
            let replace = |chain: &mut Chain| {
                let start = chain.layers.windows(old.len()).position(|run| run == old)?;
                chain.layers.splice(start..start + old.len(), new.iter().copied());
                Some(start)
            };
            for disk in manifest.disks_mut() {
                replace(disk);
            }
            if let Some(memory) = &mut manifest.memory
                && let Some(start) = replace(&mut memory.chain)
            {
                memory.mapped = memory.mapped.min(start);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds layers one by one, and returns the longest chain and the bytes that merges copied.
    fn simulate(sizes: impl Iterator<Item = u64>) -> (usize, u64) {
        let (mut chain, mut longest, mut copied) = (Vec::new(), 0, 0);
        for size in sizes {
            chain.push(size);
            longest = longest.max(chain.len());
            if let Some(start) = plan(&chain) {
                let merged = chain.drain(start..).sum();
                chain.push(merged);
                copied += merged;
            }
        }
        (longest, copied)
    }

    #[test]
    fn chains_stay_short_and_bytes_are_copied_few_times() {
        let (longest, copied) = simulate(std::iter::repeat_n(1, 10_000));
        assert!(longest <= 12 && copied <= 10_000 * 24, "{longest} layers, {copied} copied");
    }

    #[test]
    fn a_large_layer_is_not_copied_for_small_ones() {
        let (_, copied) = simulate([1 << 30].into_iter().chain(std::iter::repeat_n(1, 200)));
        assert!(copied < 1 << 20);
    }

    #[test]
    fn deleted_data_is_merged_away_unless_too_much_would_be_copied() {
        let folder = tempfile::tempdir().unwrap();
        let dir = LayerDir::open(folder.path()).unwrap();
        let layer = |from_mib: u64, mib: usize, byte| {
            let mut writer = dir.writer(LayerId::random(), 1 << 30).unwrap();
            writer.write(from_mib << 20, &vec![byte; mib << 20]).unwrap();
            writer.finish().unwrap()[0]
        };
        let (kept, deleted) = (layer(0, 90, 1), layer(100, 16, 2));
        let plan = |top| plan_to_free(&dir, &[kept, deleted, top]).unwrap();
        assert_eq!(plan(layer(100, 16, 0)), Some(1));
        assert_eq!(plan(layer(100, 15, 0)), None);
        assert_eq!(plan(layer(0, 16, 0)), None);
        assert_eq!(plan(layer(0, 30, 0)), Some(0));
    }

    #[test]
    fn ever_smaller_layers_do_not_lengthen_a_chain_without_end() {
        let sizes: Vec<u64> = (0..30).rev().map(|power| 4u64.pow(power)).collect();
        assert_eq!(plan(&sizes), Some(LONGEST / 2));
    }
}
