//! Keeps chains short, so that a late generation costs what an early one does.

use std::sync::Arc;

use coppice_layers::LayerId;

use crate::blocking;
use crate::error::{Context, Result};
use crate::manifest::{Chain, Manifest};
use crate::node::Node;
use crate::store::Pins;

/// A chain with more layers than this above its base is merged in the background.
const TIDY: usize = 4;
/// Above this many, a capture waits for a merge. Only lines of sandboxes that each end before
/// their own merge does get so far.
const LONGEST: usize = 24;
/// The same where a merge may have to wait for the repository.
const LONGEST_REMOTE: usize = 96;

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

fn is_overlong(chain: &Chain) -> bool {
    chain.layers.len() - chain.base > LONGEST
}

impl Manifest {
    pub(crate) fn must_merge(&self, node: &Node) -> bool {
        let longest = if node.store.has_repository() { LONGEST_REMOTE } else { LONGEST };
        let memory = self.memory.iter().map(|memory| &memory.chain);
        self.disks().chain(memory).any(|chain| chain.layers.len() - chain.base > longest)
    }

    /// The layers of each chain that may be merged, if they are many.
    fn untidy(&self) -> Vec<Vec<LayerId>> {
        // Merging layers that are mapped costs the next restore its warm view.
        let memory = self.memory.iter().map(|memory| {
            let floor = if is_overlong(&memory.chain) { memory.chain.base } else { memory.mapped };
            &memory.chain.layers[floor..]
        });
        let chains = memory.chain(self.disks().map(|disk| &disk.layers[disk.base..]));
        chains.filter(|layers| layers.len() > TIDY).map(<[_]>::to_vec).collect()
    }
}

/// Runs of layers, and synced layers that hold the same.
pub(crate) struct Merged {
    runs: Vec<(Vec<LayerId>, Vec<LayerId>, Pins)>,
    /// The new layers are in the repository, if there is one.
    pub(crate) is_sent: bool,
}

impl Merged {
    /// The work of merging a manifest's chains, if there is any.
    pub(crate) fn start(
        node: &Arc<Node>,
        manifest: &Manifest,
        must_send: bool,
    ) -> Option<impl Future<Output = Result<Self>> + use<>> {
        let chains = Some(manifest.untidy()).filter(|chains| !chains.is_empty())?;
        let (node, pins) = (node.clone(), node.store.pin(&chains.concat()));
        Some(async move {
            let turn = node.merges.acquire().await.step("wait for a turn to merge")?;
            let (store, mut steps) = (node.store.clone(), node.steps("merge"));
            let runs = blocking(move || {
                let (_pins, mut merged) = (pins, Vec::new());
                for layers in chains {
                    let sizes = layers.iter().map(|&layer| store.dir.stored_bytes(layer));
                    let sizes = sizes.collect::<std::result::Result<Vec<_>, _>>()?;
                    let Some(start) = plan(&sizes) else { continue };
                    let new = store.dir.merge(&layers[start..])?;
                    let pins = store.pin(&new);
                    store.dir.sync(&new)?;
                    merged.push((layers[start..].to_vec(), new, pins));
                }
                steps.done("write").map(|()| merged)
            })
            .await?;
            drop(turn);
            for (_, new, _) in runs.iter().filter(|_| must_send) {
                node.store.send_all(new).await?;
            }
            Ok(Self { runs, is_sent: must_send || !node.store.has_repository() })
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Puts the new layers in place of the runs that `manifest` still has.
    pub(crate) fn apply(&self, manifest: &mut Manifest) {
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
    fn ever_smaller_layers_do_not_lengthen_a_chain_without_end() {
        let sizes: Vec<u64> = (0..30).rev().map(|power| 4u64.pow(power)).collect();
        assert_eq!(plan(&sizes), Some(LONGEST / 2));
    }
}
