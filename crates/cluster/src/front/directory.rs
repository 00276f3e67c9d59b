//! Which node holds a sandbox: as last seen, as the catalog says, or as the nodes do without it.

use std::collections::HashMap;
use std::sync::Arc;

use coppice_protocol::cluster::NodeState;
use futures_util::{StreamExt, stream};

use super::view::{Peer, promptly};
use super::{Front, Result};

/// Up to twice as many are remembered.
const GENERATION: usize = 1 << 17;
const PROBES_AT_ONCE: usize = 256;

#[derive(Default)]
pub(crate) struct Directory {
    young: HashMap<String, String>,
    old: HashMap<String, String>,
}

pub(crate) enum Place {
    At(Arc<Peer>),
    Unheld,
    Unknown,
}

impl Front {
    pub fn note(&self, sandbox: &str, node: &str) {
        let Directory { young, old } = &mut *self.directory.lock();
        if young.get(sandbox).is_none_or(|known| known != node) {
            if young.len() >= GENERATION {
                std::mem::swap(young, old);
                young.clear();
            }
            young.insert(sandbox.to_owned(), node.to_owned());
        }
    }

    pub(crate) fn forget(&self, sandbox: &str) {
        let Directory { young, old } = &mut *self.directory.lock();
        young.remove(sandbox);
        old.remove(sandbox);
    }

    pub(crate) async fn locate(&self, sandbox: &str) -> Result<Place> {
        let known = {
            let Directory { young, old } = &*self.directory.lock();
            young.get(sandbox).or(old.get(sandbox)).and_then(|it| self.peers().get(it).cloned())
        };
        let is_stale = self.is_stale();
        if let Some(peer) = known.filter(|peer| peer.state != NodeState::Away || is_stale) {
            return Ok(Place::At(peer));
        }
        if is_stale && let Some(peer) = self.canvass(sandbox).await {
            return Ok(Place::At(peer));
        }
        match promptly(self.catalog.holder(sandbox)).await {
            // A node that takes no requests, as during its setup, is like one that does not answer.
            Ok(Some(Some(node))) => Ok(self.peer(&node).await.map_or(Place::Unknown, Place::At)),
            Ok(Some(None)) => Ok(Place::Unheld),
            Ok(None) => Ok(Place::Unknown),
            Err(error) if is_stale => Err(error),
            Err(error) => self.canvass(sandbox).await.map(Place::At).ok_or(error),
        }
    }

    async fn canvass(&self, sandbox: &str) -> Option<Arc<Peer>> {
        let peers = self.peers();
        let ask =
            async |peer: &Arc<Peer>| self.probe(peer, Some(sandbox)).await.then(|| peer.clone());
        let probes: Vec<_> = peers.values().map(ask).collect();
        stream::iter(probes)
            .buffer_unordered(PROBES_AT_ONCE)
            .filter_map(std::future::ready)
            .next()
            .await
    }
}
