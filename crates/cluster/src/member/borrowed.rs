//! Reads a layer from other nodes, so that the repository sends each range once.
//!
//! The nodes that cache a layer form a tree, in the order in which they began to. Each asks its
//! parent, which fetches what it lacks in the same way. Only the root asks the repository.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bytes::Bytes;
use coppice_catalog::Catalog;
use coppice_layers::LayerId;
use coppice_model::Result;
use coppice_repository::Blob;
use parking_lot::Mutex;

use super::{Member, Peers};

const CHILDREN: usize = 4;

pub(super) struct Borrowed {
    catalog: Arc<Catalog>,
    peers: Arc<OnceLock<Arc<dyn Peers>>>,
    layer: LayerId,
    origin: Arc<dyn Blob>,
    /// Those still worth asking. The parent is last, and the root first.
    ancestors: Mutex<Vec<String>>,
}

/// Of the node that comes after all of `earlier`.
fn ancestors(earlier: &[String]) -> Vec<String> {
    let parent = |&place: &usize| Some(place.checked_sub(1)? / CHILDREN);
    let line = std::iter::successors(parent(&earlier.len()), parent);
    let mut line: Vec<_> = line.map(|place| earlier[place].clone()).collect();
    line.reverse();
    line
}

impl Borrowed {
    pub(super) async fn new(
        member: &Member,
        layer: LayerId,
        origin: Arc<dyn Blob>,
    ) -> Result<Self> {
        let (catalog, peers) = (member.catalog.clone(), member.peers.clone());
        let earlier = catalog.join_readers(layer, member.name()).await?;
        Ok(Self { catalog, peers, layer, origin, ancestors: ancestors(&earlier).into() })
    }
}

#[async_trait]
impl Blob for Borrowed {
    async fn read(&self, bytes: Range<u64>) -> io::Result<Bytes> {
        let parent = || self.ancestors.lock().last().cloned();
        while let Some((node, peers)) = parent().zip(self.peers.get()) {
            match peers.read(&node, self.layer, bytes.clone()).await {
                Ok(data) => return Ok(data),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    let _ = self.catalog.leave_readers(self.layer, &node).await;
                }
                Err(error) => tracing::debug!(node, %error, "cannot read a layer from a peer"),
            }
            self.ancestors.lock().retain(|other| *other != node);
        }
        self.origin.read(bytes).await
    }

    /// A peer finds damage in its cache only when it reads that itself.
    fn note_damage(&self) {
        self.ancestors.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_readers_are_five_deep_and_none_has_more_than_four_children() {
        let nodes: Vec<_> = (0..1000).map(|n| n.to_string()).collect();
        let lines: Vec<_> = (0..nodes.len()).map(|count| ancestors(&nodes[..count])).collect();
        assert!(lines[0].is_empty());
        assert!(lines[1..].iter().all(|line| line[0] == "0" && line.len() <= 5));
        let children = |node| lines.iter().filter(|line| line.last() == Some(node)).count();
        assert_eq!(nodes.iter().map(children).max(), Some(CHILDREN));
    }
}
