//! Makes many sandboxes from one capture: here, and in a cluster on other nodes too.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use coppice_machine::{Flush, Keep, Mode};
use coppice_model::traffic::{OFF, RECORD, REPLAY};
use coppice_model::{Error, ForkBatch, Lifecycle, Mounted, Record, Result, ids, labels};
use coppice_protocol::api::{Container, NewContainer, StringMap};
use coppice_protocol::error_chain;
use coppice_protocol::networks::{Endpoint, Join};
use coppice_store::Snapshot;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::Sandboxes;
use super::turns::as_turn;
use crate::admission::Purpose;
use crate::services::Launch;

const MAX_FORKS: u32 = 256;
/// Up to this many for each core start sooner here than the capture could reach another node.
const KEPT_TOGETHER: u32 = 2;

/// Of a fork's record. The first stays, since it names the family.
const MAX_ANCESTORS: usize = 256;

#[derive(Default)]
pub struct Fork {
    pub count: u32,
    pub timeout: u32,
    /// To start from, in place of the present state.
    pub turn: Option<u32>,
    /// On top of the parent's.
    pub metadata: StringMap,
}

type Children = Vec<Result<Arc<Record>>>;

impl Sandboxes {
    /// Each child succeeds or fails by itself.
    pub async fn fork(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        Fork { count, timeout, turn, metadata }: Fork,
    ) -> Result<Children> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!(
                "count must be from 1 to {MAX_FORKS}, not {count}"
            )));
        }
        let (id, turn) =
            as_turn(id)?.filter(|_| turn.is_none()).map_or((id, turn), |(id, n)| (id, Some(n)));
        let asked = Instant::now();
        let (source, saved) = match turn {
            Some(number) => {
                self.turn(owner, id, number).await.map(|(it, saved)| (it.into(), Some(saved)))?
            }
            None => (self.info(owner, id)?, None),
        };
        let (metadata, policy) = self.relabel(&source, metadata)?;
        let traffic = Box::pin(self.traffic(owner, &metadata)).await?;
        // In a cluster, other nodes may have room for the children.
        if !self.services.ownership.is_shared() {
            self.services.capacity.ensure_disk_room()?;
        }
        self.services
            .tasks
            .detached(self, |this| async move {
                let mut steps = this.services.tasks.steps("fork");
                let (parent, snapshot) = match saved {
                    Some(snapshot) => (source, snapshot),
                    None => this.capture(&source, (Keep::Everything, Flush::No), true).await?,
                };
                let is_same = parent.metadata.get(REPLAY) == metadata.get(REPLAY);
                let tally = if is_same { parent.tally.fork() } else { Default::default() };
                let parent = Arc::new(Record {
                    metadata,
                    policy,
                    traffic,
                    tally,
                    parent_turn: turn,
                    ..Record::clone(&parent)
                });
                steps.lap("capture");
                // The members of a network stay together.
                let shares = if parent.networks.is_empty() {
                    this.shares(&snapshot, count)
                } else {
                    Vec::new()
                };
                let own = count - shares.iter().map(|(_, share)| share).sum::<u32>();
                let (mut children, sent) = tokio::join!(
                    this.start_children(&parent, &snapshot, own, timeout, asked),
                    this.start_elsewhere(&parent, &snapshot, shares, timeout)
                );
                children.extend(sent);
                // What the others did not start is tried here.
                let left = count.saturating_sub(children.len().try_into().unwrap_or(count));
                children
                    .extend(this.start_children(&parent, &snapshot, left, timeout, asked).await);
                steps.lap("children");
                Ok(children)
            })
            .await
    }

    /// The labels of a fork's children, and the settings that follow from those.
    fn relabel(&self, parent: &Record, own: StringMap) -> Result<(StringMap, Lifecycle)> {
        let at_create =
            [labels::CARRY, labels::CHECKPOINT_SECONDS, labels::DRIVES, labels::NETWORKS];
        if let Some(key) = at_create.into_iter().find(|&key| own.contains_key(key)) {
            return Err(Error::Invalid(format!("{key} is for a create, and not for a fork")));
        }
        let mut metadata = parent.metadata.clone();
        // Either of these takes the place of the other.
        if [RECORD, REPLAY].iter().any(|&key| own.get(key).is_some_and(|it| it.trim() != OFF)) {
            metadata.retain(|key, _| key != RECORD && key != REPLAY);
        }
        metadata.extend(own);
        labels::check(&metadata)?;
        let mut policy = parent.policy.with_labels(&metadata)?;
        policy.checkpoints_turns =
            policy.turn_seconds.is_some() && self.services.ownership.is_shared();
        Ok((metadata, policy))
    }

    /// Starts this node's share of another's fork, and returns those that started.
    pub async fn start_batch(self: &Arc<Self>, batch: ForkBatch) -> Result<Vec<Arc<Record>>> {
        let ForkBatch { parent, saved, count, timeout } = batch;
        let snapshot = self.services.store.snapshot(saved.manifest.clone(), saved.state()?.into());
        self.services
            .tasks
            .detached(self, |this| async move {
                let children =
                    this.start_children(&parent, &snapshot, count, timeout, Instant::now()).await;
                Ok(children.into_iter().flatten().collect())
            })
            .await
    }

    /// How many go to each other node.
    fn shares(&self, snapshot: &Snapshot, count: u32) -> Vec<(String, u32)> {
        let together =
            KEPT_TOGETHER * u32::try_from(self.services.tasks.cores).unwrap_or(MAX_FORKS);
        let is_large = count > together || !self.services.capacity.has_room();
        match snapshot.manifest.memory.as_ref().filter(|_| is_large) {
            Some(memory) => self.services.ownership.spread(count, together, &memory.runtime),
            None => Vec::new(),
        }
    }

    async fn start_elsewhere(
        &self,
        parent: &Arc<Record>,
        snapshot: &Snapshot,
        shares: Vec<(String, u32)>,
        timeout: u32,
    ) -> Children {
        if shares.is_empty() {
            return Vec::new();
        }
        if let Err(error) = self.services.store.publish(snapshot.manifest.layers()).await {
            tracing::warn!(error = error_chain(&error), "a fork stays on one node");
            return Vec::new();
        }
        let sent = shares.into_iter().map(async |(node, count)| {
            let batch =
                ForkBatch { parent: parent.clone(), saved: snapshot.portable(), count, timeout };
            let own = |child| Ok(Arc::new(Record { node: Some(node.clone()), ..child }));
            match self.services.ownership.start_children(&node, &batch).await {
                Ok(children) => children.into_iter().map(own).collect::<Children>(),
                Err(error) => {
                    let why = || Error::Unavailable(format!("the node {node} broke off: {error}"));
                    (0..count).map(|_| Err(why())).collect()
                }
            }
        });
        join_all(sent.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    async fn start_children(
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
            let id = ids::id();
            let mut grant = self
                .services
                .admission
                .admit((&parent.owner, &id), Purpose::New(asked), None)
                .await?;
            // What a child writes to a volume stays its own.
            let copy = |volume: &Mounted| Mounted { writes: false, ..volume.clone() };
            let unnamed = |parent: &Container| {
                let config = NewContainer { name: None, ..NewContainer::clone(&parent.config) };
                Container {
                    config: config.into(),
                    volumes: Vec::new(),
                    status: parent.status.clone(),
                }
            };
            let mut record = Record {
                container: parent.container.as_deref().map(|it| unnamed(it).into()),
                volumes: parent.volumes.iter().map(copy).collect(),
                ingress: parent.ingress.with_new_token(),
                idempotency: None,
                tally: parent.tally.fork(),
                id,
                parent: Some(parent.id.clone()),
                access_token: ids::token(),
                checkpoint: None,
                recovered_from: None,
                recovered_turn: None,
                turn: None,
                tenure: 0,
                ..parent.clone()
            };
            if record.ancestors.len() >= MAX_ANCESTORS {
                record.ancestors.remove(1);
            }
            record.ancestors.push(parent.id.clone());
            // It joins its parent's networks, with an address of its own and none of the names.
            let join = |it: &Endpoint| Join { name: it.network_id.clone(), ..Join::default() };
            let wanted =
                self.find_networks(&parent.owner, parent.networks.iter().map(join).collect());
            (record.networks, grant.locks) = self.join(&record, wanted.await?).await?;
            let launch = Launch::new(snapshot, Mode::Copies(count), Some(timeout));
            let child = self.add(record, launch, grant, Vec::new()).await;
            hopeless.fetch_or(matches!(child, Err(Error::Unresponsive)), Ordering::Relaxed);
            child
        };
        // A few at a time, so that other clients' starts get their turns in between.
        let children: Vec<_> = (0..count).map(|_| child()).collect();
        stream::iter(children).buffer_unordered(self.services.tasks.cores * 4).collect().await
    }
}
