//! What a node does to its sandboxes because it is in a cluster.

mod draining;
mod holding;
mod leader;
mod renewal;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use coppice_catalog::Catalog;
use coppice_model::Result;
use coppice_orchestrator::{Config, Node, Sandboxes, Services};
use coppice_store::{DataDir, Ownership};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::member::{Member, Peers};
use crate::membership::{Joining, Membership};
use crate::report::Report;

/// How many of the things that it has started from a node tells the others of.
const WARM_KEPT: usize = 128;

pub struct ClusterNode {
    pub member: Arc<Member>,
    sandboxes: Arc<Sandboxes>,
    services: Arc<Services>,
    warm: Mutex<VecDeque<u32>>,
    tokens: tokio::sync::Mutex<Option<Tokens>>,
}

/// When sandboxes' IDs and access tokens were last read, and those while they are in use.
type Tokens = (Instant, Weak<Vec<(String, String)>>);

impl ClusterNode {
    /// Opens the data folder of a node of a cluster, and adopts the sandboxes in it.
    pub async fn open(
        folder: DataDir,
        config: Config,
        joining: &Joining,
    ) -> Result<(Arc<Node>, Arc<Self>)> {
        Membership::check_joinable(&folder)?;
        let catalog = Arc::new(Catalog::connect(&joining.catalog).await?);
        let member = Member::new(&folder, catalog.clone(), joining).await?;
        let node = Node::new(folder, config, catalog, member.clone()).await?;
        let cluster = Self::join(member, node.sandboxes.clone(), &node.data_dir).await?;
        node.start().await?;
        if node.config.network.is_some() {
            cluster.start();
        }
        Ok((node, cluster))
    }

    /// Takes a lease, and keeps it from then on. This must come before the sandboxes are recovered.
    pub async fn join(
        member: Arc<Member>,
        sandboxes: Arc<Sandboxes>,
        folder: &DataDir,
    ) -> Result<Arc<Self>> {
        let (services, (warm, tokens)) = (sandboxes.services.clone(), Default::default());
        let node = Arc::new(Self { member, sandboxes, services, warm, tokens });
        node.member.join(folder, node.report()).await?;
        node.services.tasks.start_loop("the lease", &node, Self::keep_lease);
        Ok(node)
    }

    /// Starts the loops of a node that runs sandboxes.
    pub fn start(self: &Arc<Self>) {
        let tasks = &self.services.tasks;
        tasks.start_loop("freezing", self, Self::keep_freezing);
        tasks.start_loop("reconciliation", self, Self::keep_reconciling);
        tasks.start_loop("the watch on absent nodes", self, |this| {
            this.keep_leading(Self::check_absent_nodes, "cannot look after nodes that are away")
        });
        tasks.start_loop("placement", self, |this| {
            this.keep_leading(Self::place_due, "cannot place sandboxes")
        });
    }

    /// Gives it its way to the others, and opens it for work.
    pub async fn meet(&self, peers: Arc<dyn Peers>) {
        let _ = self.member.peers.set(peers);
        self.member.set_takes_work(true).await;
    }

    /// Notes that it has started from something, which is therefore in its cache.
    pub fn note_start(&self, origin: u32) {
        let mut warm = self.warm.lock();
        warm.retain(|&known| known != origin);
        warm.truncate(WARM_KEPT - 1);
        warm.push_front(origin);
    }

    fn report(&self) -> Report {
        let Joining { url, certificate, .. } = self.member.joining.clone();
        Report {
            url,
            certificate,
            warm: self.warm.lock().clone().into(),
            ..Report::of(&self.sandboxes)
        }
    }
}
