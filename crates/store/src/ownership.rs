//! Who owns a sandbox and commits its record: a node by itself, or a member of a cluster.
//!
//! This is the one seam between the two. Each method's default is what a node by itself does.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use coppice_catalog::Catalog;
use coppice_layers::LayerId;
use coppice_model::{Error, ForkBatch, Page, Record, Result, Runtime, Selection};
use coppice_repository::Blob;
use tokio::sync::OwnedSemaphorePermit;

/// A lock on a name. Dropping it unlocks it.
pub type Exclusive = Box<dyn Lock>;

#[async_trait]
pub trait Lock: Send + Sync {
    /// Fails if another node has had the lock meanwhile, as after this one was cut off. Otherwise
    /// it holds for a whole lease more.
    async fn check(&self) -> Result<()> {
        Ok(())
    }
}

impl Lock for OwnedSemaphorePermit {}

#[async_trait]
pub trait Ownership: Send + Sync {
    /// The next page by ID of the sandboxes that this node's last process left, each with its
    /// device state. It is empty after the last.
    async fn load(&self, after: &str) -> Result<Vec<(Record, Vec<u8>)>>;

    /// The device state that was saved with a record.
    async fn device_state(&self, record: &Record) -> Result<Vec<u8>>;

    /// Writes a record, without syncing it. Like the other writes it fails with
    /// [`Error::Elsewhere`] if the sandbox is no longer this node's.
    async fn save(&self, record: &Record, state: &[u8]) -> Result<()>;

    /// Removes a record durably.
    async fn remove(&self, record: &Record) -> Result<()>;

    /// Goes on trying to remove the record of a sandbox that has ended here.
    fn remove_later(&self, _record: &Record) {}

    /// Has a sandbox's record read again soon, and the sandbox brought into line with it.
    fn recheck(&self, _id: &str) {}

    /// Fails if a sandbox is no longer this node's.
    async fn check_held(&self, _record: &Record) -> Result<()> {
        Ok(())
    }

    /// Lets go of a sandbox that is wholly in the repository, for any node to take.
    async fn release(&self, _record: &Record) -> Result<()> {
        Err(Error::NotFound("this node is in no cluster".into()))
    }

    /// Removes a sandbox of a node whose lease is over, and returns it if there was one.
    async fn remove_orphan(&self, _owner: &str, _id: &str) -> Result<Option<Record>> {
        Ok(None)
    }

    /// Finds sandboxes on all nodes. `None` if there are none but this node's own.
    async fn search(&self, _wanted: &Selection, _page: Page) -> Result<Option<Vec<Arc<Record>>>> {
        Ok(None)
    }

    /// Keeps a place for the sandbox `id` among the `most` that `owner` may run on all nodes
    /// together. Hold it until the sandbox is recorded as running.
    async fn reserve(&self, _owner: &str, _id: &str, _most: u32) -> Result<Option<Exclusive>> {
        Ok(None)
    }

    /// How many of a fork's `count` children should go to which other nodes, in shares of about
    /// `together`.
    fn spread(&self, _count: u32, _together: u32, _needs: &Runtime) -> Vec<(String, u32)> {
        Vec::new()
    }

    /// Has another node start its share of a fork, and returns those that started. An error means
    /// that any of them may have.
    async fn start_children(&self, _node: &str, _batch: &ForkBatch) -> io::Result<Vec<Record>> {
        Ok(Vec::new())
    }

    /// Its name in its cluster.
    fn node_name(&self) -> Option<&str> {
        None
    }

    /// Whether other nodes read the records that this one writes.
    fn is_shared(&self) -> bool {
        self.node_name().is_some()
    }

    /// Whether it is sure that no other node has taken any of its sandboxes.
    fn has_lease(&self) -> bool {
        true
    }

    /// Whether new sandboxes are placed here.
    fn takes_work(&self) -> bool {
        true
    }

    async fn set_takes_work(&self, _takes_work: bool) {}

    /// What a start is told while the node drains or closes.
    fn refusal(&self) -> Error {
        Error::Unavailable("the node is stopping".to_owned())
    }

    /// Whether it is the one node that expires records and deletes objects for now.
    async fn is_leader(&self) -> bool {
        true
    }

    /// The last thing that a node does.
    async fn leave(&self) -> Result<()>;

    /// Extends a lock on `name` from this node to all.
    async fn lock(&self, local: OwnedSemaphorePermit, _name: String) -> Result<Exclusive> {
        Ok(Box::new(local))
    }

    /// Makes this the node that has a build, or a template's uploads. It fails if another has
    /// that already, and still takes work.
    async fn claim_home(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Fails if another node is the home of the first of `names` that has one.
    async fn check_home(&self, _names: &[String]) -> Result<()> {
        Ok(())
    }

    /// Tells the other nodes, which cannot see this one's pins, that `layers` are in use.
    async fn vouch(&self, _layers: &[LayerId]) -> Result<()> {
        Ok(())
    }

    /// Forgets the copies in the repository of layers whose files this node has freed, if no other
    /// node can be using those. Says whether it did.
    async fn forget_copies(&self, layers: &[LayerId]) -> Result<bool>;

    /// Looks for copies that no record names. Returns those that this node should try to free.
    async fn sweep_copies(&self) -> Result<Vec<LayerId>>;

    /// Where this node should read a layer that is at `origin`.
    async fn nearest(&self, _layer: LayerId, origin: Arc<dyn Blob>) -> Result<Arc<dyn Blob>> {
        Ok(origin)
    }

    /// Lets the other nodes read a layer from this one.
    async fn offer(&self, _layer: LayerId) -> Result<()> {
        Ok(())
    }
}

/// A node that has its catalog to itself.
pub struct Standalone(pub Arc<Catalog>);

#[async_trait]
impl Ownership for Standalone {
    async fn load(&self, after: &str) -> Result<Vec<(Record, Vec<u8>)>> {
        Ok(self.0.sandboxes(after).await?)
    }

    async fn device_state(&self, Record { id, .. }: &Record) -> Result<Vec<u8>> {
        let state = self.0.device_state(id).await?;
        state.ok_or_else(|| Error::NotFound(format!("sandbox {id} was not found")))
    }

    async fn save(&self, record: &Record, state: &[u8]) -> Result<()> {
        Ok(self.0.put_sandbox(record.row(&record.layers(), state)).await?)
    }

    async fn remove(&self, record: &Record) -> Result<()> {
        // Synced, or a power cut could bring back an earlier pause.
        Ok(self.0.remove_sandbox(&record.id).await.and(self.0.sync().await)?)
    }

    async fn leave(&self) -> Result<()> {
        Ok(self.0.sync().await?)
    }

    async fn forget_copies(&self, layers: &[LayerId]) -> Result<bool> {
        Ok(self.0.remove_copies(layers).await.map(|()| true)?)
    }

    /// A crash may have left copies after their last record. They have no file to be found by.
    async fn sweep_copies(&self) -> Result<Vec<LayerId>> {
        Ok(self.0.stray_copies().await?)
    }
}
