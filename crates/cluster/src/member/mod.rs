//! A node's side of its cluster's catalog: its lease, its locks, and its sandboxes' records.

mod borrowed;
mod lease;
mod locks;
mod ownership;

pub use ownership::put_record;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use coppice_catalog::{Catalog, Lease};
use coppice_model::{Result, ids};
use coppice_store::DataDir;
use parking_lot::Mutex;

use self::lease::Standing;
use self::locks::SharedLocks;
use crate::membership::{Joining, Membership};
use crate::peers::Peers;
use crate::report::Report;

pub struct Member {
    pub catalog: Arc<Catalog>,
    /// Present once the node serves.
    pub(crate) peers: Arc<OnceLock<Box<dyn Peers>>>,
    pub(crate) joining: Joining,
    pub(crate) lease: Lease,
    /// Sandboxes whose row may not be what this node believes. One that ended has its tenure.
    pub(crate) doubts: Mutex<HashMap<String, Option<i64>>>,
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
        let (peers, doubts, spawns, standing, report, is_open) = Default::default();
        Ok(Arc::new(Self {
            locks: SharedLocks::new(catalog.clone(), seconds),
            catalog,
            peers,
            joining: joining.clone(),
            lease: Lease { node, token: ids::id(), seconds },
            doubts,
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
