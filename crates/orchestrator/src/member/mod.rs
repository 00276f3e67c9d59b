//! A node as a member of a cluster. `docs/cluster.md` gives the rules that all keep.

mod draining;
mod exclusive;
mod folder;
mod holding;
mod lease;
mod migrate;
mod steward;

pub(crate) use exclusive::Exclusive;
pub use migrate::{Migrated, migrate};

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_catalog::{Catalog, Lease};
use coppice_layers::LayerId;
use coppice_protocol::memory::NodeMemory;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::folder::Membership;
use self::lease::Standing;
use crate::data_dir::DataDir;
use crate::error::{Elsewhere, Error, Result};
use crate::fork::Brood;
use crate::ids;
use crate::manifest::Runtime;
use crate::node::Node;
use crate::record::Record;

/// How many of the things that it has started from a node tells the others of.
const WARM_KEPT: usize = 128;

#[derive(Clone)]
pub struct Joining {
    /// A `postgres://` URL.
    pub catalog: String,
    /// If absent, the one that the data folder remembers, or else the host's.
    pub name: Option<String>,
    /// Where the others reach it. Absent for a node that only builds templates.
    pub url: Option<String>,
    /// The SHA-256 of the certificate that it shows there, in hex.
    pub certificate: Option<String>,
    pub lease_seconds: u32,
    /// How long a node may be away before its running sandboxes count as lost.
    pub lost_seconds: u32,
}

/// What a node tells the others each time that it renews its lease. Nodes of different releases
/// read it, so fields may be added, with a default, but not changed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub url: Option<String>,
    pub certificate: Option<String>,
    pub runtime: Runtime,
    pub cores: u32,
    pub memory: NodeMemory,
    pub paused: u32,
    pub starting: u32,
    /// Hashes of the templates and images that it has started lately.
    pub warm: Vec<u32>,
}

/// The other nodes.
#[async_trait]
pub trait Peers: Send + Sync {
    /// See [`Node::lend`].
    async fn read(&self, node: &str, layer: LayerId, bytes: Range<u64>) -> io::Result<Bytes>;
    /// How many of `count` children should go to which others, in shares of about `together`.
    fn spread(&self, count: u32, together: u32, needs: &Runtime) -> Vec<(String, u32)>;
    /// See [`Node::foster`]. An error means that any of them may have started.
    async fn foster(&self, node: &str, brood: &Brood) -> io::Result<Vec<Record>>;
    /// Has some node hold a sandbox that nobody does, if one is ready.
    async fn place(&self, sandbox: &str);
    async fn answers(&self, node: &str) -> bool;
}

pub(crate) struct Member {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) peers: OnceLock<Box<dyn Peers>>,
    joining: Joining,
    lease: Lease,
    /// As the last process on this folder left it.
    membership: Membership,
    standing: Mutex<Standing>,
    /// Held from reading `is_open` until the catalog has it.
    renewing: tokio::sync::Mutex<()>,
    is_open: AtomicBool,
    /// The tokens of the locks that it holds.
    locks: Mutex<HashSet<String>>,
    /// Sandboxes whose row may not be what this node believes. One that ended has its tenure.
    doubts: Mutex<HashMap<String, Option<i64>>>,
    /// By template, since the catalog was last told.
    spawns: Mutex<HashMap<String, u32>>,
    warm: Mutex<VecDeque<u32>>,
    tokens: tokio::sync::Mutex<Option<Tokens>>,
}

/// When every sandbox's ID and access token were last read, and those while they are in use.
type Tokens = (Instant, Weak<Vec<(String, String)>>);

impl Member {
    pub(crate) async fn new(data_dir: &DataDir, joining: &Joining) -> Result<Arc<Self>> {
        data_dir.check_joinable()?;
        let catalog = Catalog::connect(&joining.catalog).await?;
        let membership = data_dir.enrol(&catalog, joining).await?;
        let (node, seconds) = (membership.node.clone(), joining.lease_seconds);
        let (peers, standing, renewing, is_open, locks, doubts, spawns, warm, tokens) =
            Default::default();
        Ok(Arc::new(Self {
            catalog: catalog.into(),
            peers,
            joining: joining.clone(),
            lease: Lease { node, token: ids::id(), seconds },
            membership,
            standing,
            renewing,
            is_open,
            locks,
            doubts,
            spawns,
            warm,
            tokens,
        }))
    }

    pub(crate) fn name(&self) -> &str {
        &self.lease.node
    }

    pub(crate) fn count_spawn(&self, template: &str) {
        *self.spawns.lock().entry(template.to_owned()).or_default() += 1;
    }
}

impl Node {
    pub(crate) fn member(&self) -> Result<&Arc<Member>> {
        let alone = || Error::NotFound("this node is in no cluster".into());
        self.store.member.as_ref().ok_or_else(alone)
    }

    /// Its name and the catalog, if it is in a cluster.
    pub fn cluster(&self) -> Option<(&str, &Arc<Catalog>)> {
        self.store.member.as_ref().map(|member| (member.name(), &member.catalog))
    }

    /// Gives a node of a cluster its way to the others, and opens it for work.
    pub async fn meet(&self, peers: Box<dyn Peers>) -> Result<()> {
        let _ = self.member()?.peers.set(peers);
        self.take_work(true).await;
        Ok(())
    }

    /// Notes that it has started from something, which is therefore in its cache.
    pub fn warm(&self, origin: u32) {
        if let Some(member) = &self.store.member {
            let mut warm = member.warm.lock();
            warm.retain(|&known| known != origin);
            warm.truncate(WARM_KEPT - 1);
            warm.push_front(origin);
        }
    }

    pub fn own_report(&self) -> Report {
        let count = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        let (member, joining) = (self.store.member.as_ref(), self.config.cluster.as_ref());
        Report {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            url: joining.and_then(|it| it.url.clone()),
            certificate: joining.and_then(|it| it.certificate.clone()),
            runtime: self.host.runtime.clone(),
            cores: count(self.cores),
            memory: self.memory(),
            paused: count(self.table.list(true, None, usize::MAX, Record::is_paused).len()),
            starting: count(Arc::strong_count(&self.starting) - 1),
            warm: member.map(|it| it.warm.lock().clone().into()).unwrap_or_default(),
        }
    }

    /// Fails if another node has what goes by this name, and still takes work.
    pub(crate) async fn be_home_of(&self, name: &str) -> Result<()> {
        let Some(member) = &self.store.member else { return Ok(()) };
        member.here(Some(member.catalog.settle(name, member.name()).await?))
    }

    /// Fails if another node has this build, or else the builds of this template.
    pub async fn check_home(&self, owner: &str, template: &str, build: Option<&str>) -> Result<()> {
        let Some(member) = &self.store.member else { return Ok(()) };
        let names = build.into_iter().chain([template]).map(str::to_owned);
        let names: Vec<_> = names.chain([ids::id_of(owner, template)]).collect();
        member.here(member.catalog.home(&names).await?)
    }
}

impl Member {
    fn here(&self, home: Option<String>) -> Result<()> {
        let other = home.filter(|home| home != self.name());
        other.map_or(Ok(()), |other| Err(Error::Elsewhere(Elsewhere::Node(other))))
    }
}
