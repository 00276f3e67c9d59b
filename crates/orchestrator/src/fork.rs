//! Makes many sandboxes from one capture: here, and in a cluster on other nodes too.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use coppice_protocol::error_chain;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::capture::{Flush, Keep};
use crate::error::{Error, Result};
use crate::ids;
use crate::manifest::Portable;
use crate::node::Node;
use crate::parts::Mode;
use crate::record::{Mounted, Record};
use crate::sandbox::Claims;
use crate::store::Snapshot;

const MAX_FORKS: u32 = 256;
/// Up to this many for each core start sooner here than the capture could reach another node.
const KEPT_TOGETHER: u32 = 2;

type Children = Vec<Result<Arc<Record>>>;

/// One node's share of a fork.
#[derive(Serialize, Deserialize)]
pub struct Brood {
    parent: Arc<Record>,
    saved: Portable,
    count: u32,
    timeout: u32,
}

impl Node {
    /// Each child succeeds or fails by itself.
    pub async fn fork(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        count: u32,
        timeout: u32,
    ) -> Result<Children> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!(
                "count must be from 1 to {MAX_FORKS}, not {count}"
            )));
        }
        let (source, asked) = (self.table.owned(owner, id)?, Instant::now());
        self.detached(|node| async move {
            let mut steps = node.steps("fork");
            let capture =
                source.ask(&node, |s| Box::pin(s.checkpoint(Keep::Everything, Flush::No)));
            let (parent, snapshot) = capture.await?;
            steps.lap("capture");
            let shares = node.shares(&snapshot, count);
            let own = count - shares.iter().map(|(_, share)| share).sum::<u32>();
            let (mut children, sent) = tokio::join!(
                node.hatch(&parent, &snapshot, own, timeout, asked),
                node.send_away(&parent, &snapshot, shares, timeout)
            );
            children.extend(sent);
            // What the others did not start is tried here.
            let left = count.saturating_sub(children.len().try_into().unwrap_or(count));
            children.extend(node.hatch(&parent, &snapshot, left, timeout, asked).await);
            steps.lap("children");
            Ok(children)
        })
        .await
    }

    /// Starts this node's share of another's fork, and returns those that started.
    pub async fn foster(self: &Arc<Self>, brood: Brood) -> Result<Vec<Arc<Record>>> {
        let Brood { parent, saved, count, timeout } = brood;
        let snapshot = self.store.snapshot(saved.manifest.clone(), saved.state()?.into());
        self.detached(|node| async move {
            let children = node.hatch(&parent, &snapshot, count, timeout, Instant::now()).await;
            Ok(children.into_iter().flatten().collect())
        })
        .await
    }

    /// How many go to each other node.
    fn shares(&self, snapshot: &Snapshot, count: u32) -> Vec<(String, u32)> {
        let together = KEPT_TOGETHER * u32::try_from(self.cores).unwrap_or(MAX_FORKS);
        let is_large = count > together || !self.has_room();
        match (self.store.peers().filter(|_| is_large), &snapshot.manifest.memory) {
            (Some(peers), Some(memory)) => peers.spread(count, together, &memory.runtime),
            _ => Vec::new(),
        }
    }

    async fn send_away(
        &self,
        parent: &Arc<Record>,
        snapshot: &Snapshot,
        shares: Vec<(String, u32)>,
        timeout: u32,
    ) -> Children {
        let Some(peers) = self.store.peers().filter(|_| !shares.is_empty()) else { return vec![] };
        if let Err(error) = self.store.publish(snapshot.manifest.layers()).await {
            tracing::warn!(error = error_chain(&error), "a fork stays on one node");
            return Vec::new();
        }
        let sent = shares.into_iter().map(async |(node, count)| {
            let brood =
                Brood { parent: parent.clone(), saved: Portable::of(snapshot), count, timeout };
            let own = |child| Ok(Arc::new(Record { node: Some(node.clone()), ..child }));
            match peers.foster(&node, &brood).await {
                Ok(children) => children.into_iter().map(own).collect::<Children>(),
                Err(error) => {
                    let why = || Error::Unavailable(format!("the node {node} broke off: {error}"));
                    (0..count).map(|_| Err(why())).collect()
                }
            }
        });
        join_all(sent.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    async fn hatch(
        self: &Arc<Self>,
        parent: &Record,
        snapshot: &Snapshot,
        count: u32,
        timeout: u32,
        asked: Instant,
    ) -> Children {
        // Clones of a guest that does not answer will not answer either.
        let hopeless = AtomicBool::new(false);
        let child = async || {
            if hopeless.load(Ordering::Relaxed) {
                return Err(Error::Unresponsive);
            }
            let claims = Claims::of(self.keys.take_slot(&parent.owner)?);
            let _room = self.room(&parent.owner, asked).await?;
            // What a child writes to a volume stays its own.
            let copy = |volume: &Mounted| Mounted { writes: false, ..volume.clone() };
            let record = Record {
                volumes: parent.volumes.iter().map(copy).collect(),
                ingress: parent.ingress.with_new_token(),
                idempotency: None,
                id: ids::id(),
                parent: Some(parent.id.clone()),
                access_token: ids::token(),
                checkpoint: None,
                recovered_from: None,
                tenure: 0,
                ..parent.clone()
            };
            let child =
                self.add(record, snapshot, Mode::Copies(count), None, timeout, claims).await;
            hopeless.fetch_or(matches!(child, Err(Error::Unresponsive)), Ordering::Relaxed);
            child
        };
        // A few at a time, so that other clients' starts get their turns in between.
        let children: Vec<_> = (0..count).map(|_| child()).collect();
        stream::iter(children).buffer_unordered(self.cores * 4).collect().await
    }
}
