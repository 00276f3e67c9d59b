//! A node's side of its cluster's catalog: its lease, its locks, and its sandboxes' records.

mod borrowed;
mod lease;
mod locks;
mod ownership;

pub use ownership::put_record;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bytes::Bytes;
use coppice_catalog::{Catalog, Lease};
use coppice_layers::LayerId;
use coppice_model::{ForkBatch, Record, Result, Runtime, ids};
use coppice_store::DataDir;
use parking_lot::Mutex;

use self::lease::Standing;
use self::locks::SharedLocks;
use crate::membership::{Joining, Membership};
use crate::report::Report;

/// What a node asks of the others for itself.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Some bytes of a layer, from that node's cache.
    async fn read(&self, node: &str, layer: LayerId, bytes: Range<u64>) -> io::Result<Bytes>;
    /// How many of `count` children should go to which others, in shares of about `together`.
    fn spread(&self, count: u32, together: u32, needs: &Runtime) -> Vec<(String, u32)>;
    /// Has a node start its share of a fork. An error means that any of them may have started.
    async fn start_batch(&self, node: &str, batch: &ForkBatch) -> io::Result<Vec<Record>>;
    /// Has some node hold a sandbox that nobody does, if one is ready.
    async fn place(&self, sandbox: &str);
    async fn answers(&self, node: &str) -> bool;
}

pub struct Member {
    pub catalog: Arc<Catalog>,
    /// Present once the node serves.
    pub(crate) peers: Arc<OnceLock<Arc<dyn Peers>>>,
    pub(crate) joining: Joining,
    pub(crate) lease: Lease,
    /// Sandboxes whose row may not be what this node believes. One that ended has its tenure.
    pub(crate) to_recheck: Mutex<HashMap<String, Option<i64>>>,
    /// By template, since the catalog was last told.
    pub(crate) spawns: Mutex<HashMap<String, u32>>,
    /// As the last process on this folder left it.
    membership: Membership,
    standing: Mutex<Standing>,
    /// What the others were last told. It is locked from reading `is_open` until the catalog has it.
    report: tokio::sync::Mutex<Option<Report>>,
    is_open: AtomicBool,
    locks: Arc<SharedLocks>,
}

impl Member {
    pub async fn new(
        folder: &DataDir,
        catalog: Arc<Catalog>,
        joining: &Joining,
    ) -> Result<Arc<Self>> {
        let membership = Membership::enrol(folder, &catalog, joining).await?;
        let (node, seconds) = (membership.node.clone(), joining.lease_seconds);
        let (peers, to_recheck, spawns, standing, report, is_open) = Default::default();
        Ok(Arc::new(Self {
            locks: SharedLocks::new(catalog.clone(), seconds),
            catalog,
            peers,
            joining: joining.clone(),
            lease: Lease { node, token: ids::id(), seconds },
            to_recheck,
            spawns,
            membership,
            standing,
            report,
            is_open,
        }))
    }

    pub fn name(&self) -> &str {
        &self.lease.node
    }
}
