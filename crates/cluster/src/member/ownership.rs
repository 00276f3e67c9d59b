//! Who owns a sandbox in a cluster. Each write of a record names its writer's tenure, and the
//! catalog refuses it once the sandbox has changed hands.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use coppice_catalog::{Catalog, Held, Labelled, Lease, Search};
use coppice_layers::LayerId;
use coppice_model::{Elsewhere, Error, ForkBatch, Page, Record, Result, Runtime, Selection};
use coppice_repository::Blob;
use coppice_store::{Exclusive, Ownership};
use serde::de::IgnoredAny;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::Member;
use super::borrowed::Borrowed;

/// How long the repository keeps a layer that no record names and no node has vouched for.
const GRACE_SECONDS: u32 = 3600;
const SEARCH_PAGE: u32 = 1000;

/// Adds a record to a cluster's catalog, or replaces it there. False if its tenure is over.
pub async fn put_record(
    catalog: &Catalog,
    record: &Record,
    state: &[u8],
) -> coppice_catalog::Result<bool> {
    let (layers, started_at) = (record.layers(), record.started_at.as_microsecond());
    let row = Labelled { row: record.row(&layers, state), started_at, labels: record.labels() };
    match (record.tenure, record.node.as_deref()) {
        (0, node) => catalog.add_held(&row, node, record.due().filter(|_| node.is_none())).await,
        (tenure, _) => catalog.put_held(&row, tenure).await,
    }
}

impl Member {
    /// Runs a write that names a tenure. One that fails may have taken effect, so it is looked into.
    async fn fenced(
        &self,
        id: &str,
        write: impl Future<Output = coppice_catalog::Result<bool>>,
    ) -> Result<()> {
        let written = async { write.await?.then_some(()).ok_or_else(|| Error::moved(id)) };
        written.await.inspect_err(|_| self.recheck(id))
    }

    async fn search_owner(
        &self,
        owner: &str,
        wanted: &Selection,
        page: &Page,
    ) -> Result<Vec<Arc<Record>>> {
        let &Page { ascending, limit, .. } = page;
        let floor = wanted.since.filter(|_| ascending).map(|since| (since, String::new()));
        let after = page.after.clone().max(floor).map(|(at, id)| (at.as_microsecond(), id));
        let (labels, mut found) = (&wanted.labels(), Vec::new());
        let size = u32::try_from(limit).unwrap_or(SEARCH_PAGE).min(SEARCH_PAGE);
        let mut search = Search { owner, labels, ascending, after, limit: size };
        loop {
            let page = self.catalog.search::<Record>(&search).await?;
            let last = page.last().filter(|_| page.len() == size as usize).map(|(it, _)| it);
            let last = last.filter(|it| wanted.since.is_none_or(|since| it.started_at >= since));
            search.after = last.map(|it| (it.started_at.as_microsecond(), it.id.clone()));
            let records = page.into_iter().map(|(record, node)| Record { node, ..record });
            found.extend(records.filter(|record| wanted.matches(record)).map(Arc::new));
            if search.after.is_none() || found.len() >= limit {
                found.truncate(limit);
                return Ok(found);
            }
        }
    }

    fn is_home(&self, home: Option<String>) -> Result<()> {
        let other = home.filter(|home| home != self.name());
        other.map_or(Ok(()), |other| Err(Error::Elsewhere(Elsewhere::Node(other))))
    }
}

#[async_trait]
impl Ownership for Member {
    async fn load(&self, after: &str) -> Result<Vec<(Record, Vec<u8>)>> {
        if after.is_empty() {
            self.catalog.reclaim(self.name()).await?;
        }
        Ok(self
            .catalog
            .held_by(self.name(), after)
            .await?
            .into_iter()
            .map(Record::from_held)
            .collect())
    }

    async fn device_state(&self, Record { id, tenure, .. }: &Record) -> Result<Vec<u8>> {
        let held = self.catalog.held::<IgnoredAny>(id).await?.filter(|it| it.tenure == *tenure);
        Ok(held.ok_or_else(|| Error::moved(id))?.state)
    }

    async fn save(&self, record: &Record, state: &[u8]) -> Result<()> {
        self.fenced(&record.id, put_record(&self.catalog, record, state)).await?;
        if record.tenure == 0 {
            *self.spawns.lock().entry(record.template_id.clone()).or_default() += 1;
        }
        Ok(())
    }

    async fn remove(&self, Record { id, tenure, .. }: &Record) -> Result<()> {
        self.fenced(id, self.catalog.remove_held(id, *tenure)).await
    }

    fn remove_later(&self, record: &Record) {
        self.to_recheck.lock().insert(record.id.clone(), Some(record.tenure));
    }

    fn recheck(&self, id: &str) {
        self.to_recheck.lock().entry(id.to_owned()).or_default();
    }

    async fn check_held(&self, record: &Record) -> Result<()> {
        self.device_state(record).await.map(drop)
    }

    async fn release(&self, record: &Record) -> Result<()> {
        self.fenced(&record.id, self.catalog.release(&record.id, record.tenure, record.due())).await
    }

    /// Its node ends its VM when it is back.
    async fn remove_orphan(&self, owner: &str, id: &str) -> Result<Option<Record>> {
        let held = self.catalog.held::<Record>(id).await?;
        let Some(Held { record, stamp, .. }) = held.filter(|it| it.record.owner == owner) else {
            return Ok(None);
        };
        self.catalog
            .forfeit(id, &stamp)
            .await?
            .then_some(Some(record))
            .ok_or_else(|| Error::moved(id))
    }

    async fn search(&self, wanted: &Selection, page: Page) -> Result<Option<Vec<Arc<Record>>>> {
        let owners = match &wanted.owner {
            Some(owner) => vec![owner.clone()],
            None => self.catalog.sandbox_owners().await?,
        };
        let mut found = Vec::new();
        for owner in owners {
            found.extend(self.search_owner(&owner, wanted, &page).await?);
        }
        Ok(Some(found))
    }

    async fn reserve(&self, owner: &str, id: &str, most: u32) -> Result<Option<Exclusive>> {
        self.locks.reserve(owner, id, most).await.map(Some)
    }

    fn spread(&self, count: u32, together: u32, needs: &Runtime) -> Vec<(String, u32)> {
        self.peers.get().map(|peers| peers.spread(count, together, needs)).unwrap_or_default()
    }

    async fn start_children(&self, node: &str, batch: &ForkBatch) -> io::Result<Vec<Record>> {
        match self.peers.get() {
            Some(peers) => peers.start_batch(node, batch).await,
            None => Ok(Vec::new()),
        }
    }

    fn node_name(&self) -> Option<&str> {
        Some(self.name())
    }

    fn has_lease(&self) -> bool {
        self.sure_until().is_some()
    }

    fn takes_work(&self) -> bool {
        self.is_open.load(Relaxed) && self.has_lease()
    }

    async fn set_takes_work(&self, is_open: bool) {
        if self.is_open.swap(is_open, Relaxed) != is_open {
            // Otherwise the next renewal tells the others.
            let _ = timeout(self.beat(), self.announce(None)).await;
        }
    }

    fn refusal(&self) -> Error {
        Error::Elsewhere(Elsewhere::Any(None))
    }

    /// Nodes of older releases take the same lock, so its name must not change.
    async fn is_leader(&self) -> bool {
        let Lease { token, seconds, .. } = &self.lease;
        self.may_judge()
            && matches!(self.catalog.try_lock("steward", token, *seconds).await, Ok(true))
    }

    /// It takes a node that holds nothing out of the cluster.
    async fn leave(&self) -> Result<()> {
        let _ = self.catalog.leave(&self.lease).await;
        Ok(())
    }

    async fn lock(&self, local: OwnedSemaphorePermit, name: String) -> Result<Exclusive> {
        self.locks.take(Some(local), name).await
    }

    async fn claim_home(&self, name: &str) -> Result<()> {
        self.is_home(Some(self.catalog.settle(name, self.name()).await?))
    }

    async fn check_home(&self, names: &[String]) -> Result<()> {
        self.is_home(self.catalog.home(names).await?)
    }

    async fn vouch(&self, layers: &[LayerId]) -> Result<()> {
        Ok(self.catalog.vouch(layers).await?)
    }

    /// Other nodes' pins cannot be seen from here, so only the sweep forgets copies.
    async fn forget_copies(&self, _: &[LayerId]) -> Result<bool> {
        Ok(false)
    }

    async fn sweep_copies(&self) -> Result<Vec<LayerId>> {
        self.catalog.expire_nodes().await?;
        Ok(self.catalog.sweep(GRACE_SECONDS).await.map(|()| Vec::new())?)
    }

    async fn nearest(&self, layer: LayerId, origin: Arc<dyn Blob>) -> Result<Arc<dyn Blob>> {
        Ok(Arc::new(Borrowed::new(self, layer, origin).await?))
    }

    async fn offer(&self, layer: LayerId) -> Result<()> {
        Ok(self.catalog.join_readers(layer, self.name()).await.map(drop)?)
    }
}
