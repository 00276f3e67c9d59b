//! Chooses a node for new work, from what the nodes last said and what this front has sent since.
//!
//! Fronts do not agree with each other. A node that several have chosen at once refuses.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use coppice_model::Runtime;
use coppice_protocol::cluster::NodeState;
use coppice_protocol::memory::{NodeMemory, Pressure};

use super::view::Peer;

/// What a new sandbox is expected to use, until its node has measured it.
const START_MIB: f64 = 64.0;
/// The rest are in shares of a node's memory. A start for each core counts as much as this.
const BUSY: f64 = 0.125;
const COLD: f64 = 0.2;
/// Enough to send the first starts of an image to the same few nodes, from every front.
const AFFINITY: f64 = 0.02;
const LAST_RESORT: f64 = 100.0;

/// What placement knows a template or an image by.
pub fn origin(names: impl Hash) -> u32 {
    let mut hasher = DefaultHasher::new();
    names.hash(&mut hasher);
    (hasher.finish() >> 32) as u32
}

struct Load<'a> {
    memory: &'a NodeMemory,
    cores: u32,
    /// Under way, and sent but not yet measured.
    starting: u32,
    unmeasured: u32,
    is_warm: bool,
}

impl Load<'_> {
    fn cost(&self) -> f64 {
        let NodeMemory { total_mib, available_mib, pressure, waiting, .. } = *self.memory;
        let left = f64::from(available_mib) - f64::from(self.unmeasured) * START_MIB;
        let used = 1.0 - left / f64::from(total_mib.max(1));
        let busy = f64::from(self.starting.saturating_add(waiting)) / f64::from(self.cores.max(1));
        let is_full = pressure >= Pressure::Hold;
        used + busy * BUSY + f64::from(!self.is_warm) * COLD + f64::from(is_full) * LAST_RESORT
    }
}

impl Peer {
    pub(crate) fn is_ready(&self) -> bool {
        self.state == NodeState::Ready
    }

    pub(crate) fn fits(&self, needs: Option<&Runtime>) -> bool {
        needs.is_none_or(|needs| self.report.runtime.misfit(needs, false).is_none())
    }

    /// The lowest wins.
    pub(crate) fn cost(&self, wanted: u32) -> f64 {
        let (report, own) = (&self.report, Arc::strong_count(&self.link.starts) - 1);
        let load = Load {
            memory: &report.memory,
            cores: report.cores,
            starting: report.starting.saturating_add(own.try_into().unwrap_or(u32::MAX)),
            unmeasured: report.starting.saturating_add(self.placed.load(Relaxed)),
            is_warm: report.warm.contains(&wanted),
        };
        let affinity = f64::from(origin((wanted, &self.id))) / f64::from(u32::MAX);
        load.cost() + affinity * AFFINITY + f64::from(self.link.has_just_failed()) * LAST_RESORT
    }
}

pub(crate) fn best<'a>(
    peers: impl Iterator<Item = &'a Arc<Peer>>,
    origin: u32,
) -> Option<Arc<Peer>> {
    let costs = peers.map(|peer| (peer.cost(origin), peer));
    costs.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, peer)| peer.clone())
}

/// Even shares of about `together` for the best nodes. `own` needs no transfer, so it comes first
/// unless it is full.
pub(crate) fn shares<'a>(
    peers: impl Iterator<Item = &'a Arc<Peer>>,
    own: &str,
    count: u32,
    together: u32,
) -> Vec<(&'a Arc<Peer>, u32)> {
    let mut costs: Vec<_> = peers.map(|peer| (peer.cost(0), peer)).collect();
    costs.retain(|&(cost, _)| cost < LAST_RESORT);
    costs.sort_by(|a, b| (a.1.id != own).cmp(&(b.1.id != own)).then(a.0.total_cmp(&b.0)));
    let nodes = count.div_ceil(together).min(costs.len().try_into().unwrap_or(u32::MAX));
    let share = |(place, (_, peer))| (peer, count / nodes + u32::from(place < count % nodes));
    (0..nodes).zip(costs).map(share).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cost(available_mib: u32, starting: u32, is_warm: bool, pressure: Pressure) -> f64 {
        let memory =
            &NodeMemory { total_mib: 100_000, available_mib, pressure, ..Default::default() };
        Load { memory, cores: 16, starting, unmeasured: starting, is_warm }.cost()
    }

    #[test]
    fn a_warm_node_wins_until_it_is_much_fuller_or_busier() {
        let cold = cost(80_000, 0, false, Pressure::None);
        assert!(cost(70_000, 4, true, Pressure::None) < cold);
        assert!(cost(50_000, 0, true, Pressure::None) > cold);
        assert!(cost(80_000, 32, true, Pressure::None) > cold);
        assert!(cost(90_000, 0, true, Pressure::Hold) > cost(5000, 200, false, Pressure::None));
    }
}
