//! The one way in for every start of a sandbox's VM: its key's quota, the disk, memory, the node's
//! lease, and whether the node is stopping.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Capacity, Pass, Ticket};
use coppice_model::{Error, Result};
use coppice_store::Exclusive;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::keys::Keys;

/// Why a VM is to start. It decides which checks apply.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// A create, or a child of a fork, that was asked for then.
    New(Instant),
    /// A client asked then for a paused sandbox to run.
    Resume(Instant),
    /// A proxied request resumes a paused sandbox.
    AutoResume,
    /// A hibernated sandbox is needed again.
    Wake,
    /// A sandbox that counts as running gets another VM, in a rollback or a spill.
    Replace,
}

/// A place in an owner's quota on this node. It cannot be cloned, since a clone would take another.
pub(crate) struct Slot {
    _counted: Arc<()>,
}

/// What a start was granted. Hold it until the sandbox is recorded as running.
pub(crate) struct Grant {
    /// For the sandbox to keep while it counts as running. Absent if it has one already.
    pub(crate) slot: Option<Slot>,
    /// Its place in the cluster's count of the owner's sandboxes.
    pub(crate) reservation: Option<Exclusive>,
    /// Other locks that must last as long.
    pub(crate) locks: Vec<Exclusive>,
    pub(crate) memory: Option<Ticket>,
    _pass: Pass,
}

pub(crate) struct Admission {
    keys: Arc<Keys>,
    capacity: Arc<Capacity>,
    /// How long a request may wait for memory.
    queue_time: Duration,
    /// Each [`Slot`] holds a clone of its owner's.
    running: Mutex<HashMap<String, Arc<()>>>,
}

impl Admission {
    pub(crate) fn new(keys: Arc<Keys>, capacity: Arc<Capacity>, queue_time: Duration) -> Self {
        Self { keys, capacity, queue_time, running: Mutex::default() }
    }

    /// Admits a start of the sandbox `id`, waiting for memory if need be.
    ///
    /// `prepare` is slow work such as pulling an image. It runs once the key is known to be within
    /// its quota here, and before any memory is set aside.
    pub(crate) async fn admit(
        &self,
        (owner, id): (&str, &str),
        purpose: Purpose,
        prepare: Option<BoxFuture<'_, Result<()>>>,
    ) -> Result<Grant> {
        let (capacity, ownership) = (&self.capacity, &self.capacity.store.ownership);
        let is_counted = matches!(purpose, Purpose::Wake | Purpose::Replace);
        let quota = self.keys.quota(owner).filter(|_| !is_counted);
        let slot = (!is_counted).then(|| self.take_slot(owner, quota)).transpose()?;
        if let Some(prepare) = prepare {
            prepare.await?;
        }
        let memory = match purpose {
            Purpose::New(asked) => {
                capacity.ensure_disk_room()?;
                Some(capacity.wait_for_memory(owner, asked + self.queue_time).await?)
            }
            Purpose::Resume(asked) => {
                // It has its place on the disk already, so a nearly full one does not stop it.
                capacity.ensure_above_last_reserve("a resume")?;
                Some(capacity.wait_for_memory(owner, asked + self.queue_time).await?)
            }
            // It is in the middle of its episode, so it goes first and is never refused.
            Purpose::AutoResume | Purpose::Wake => {
                capacity.brake_released().await;
                Some(capacity.queue.force())
            }
            Purpose::Replace => None,
        };
        // Another node may be running it, and nothing could freeze this VM before it has a record.
        if !matches!(purpose, Purpose::New(_)) && !ownership.has_lease() {
            return Err(Error::moved(id));
        }
        let reservation = match quota {
            Some(most) => ownership.reserve(owner, id, most).await?,
            None => None,
        };
        Ok(Grant { slot, reservation, locks: Vec::new(), memory, _pass: capacity.pass()? })
    }

    /// Keeps a running sandbox in the cluster's count, whatever its record says meanwhile.
    pub(crate) async fn keep_place(&self, owner: &str, id: &str) -> Result<Option<Exclusive>> {
        match self.keys.quota(owner) {
            Some(_) => self.capacity.store.ownership.reserve(owner, id, u32::MAX).await,
            None => Ok(None),
        }
    }

    /// With no quota it is for a sandbox that runs already, such as one that was adopted.
    pub(crate) fn take_slot(&self, owner: &str, quota: Option<u32>) -> Result<Slot> {
        let mut running = self.running.lock();
        let count = running.entry(owner.to_owned()).or_default();
        match quota {
            Some(most) if Arc::strong_count(count) > most as usize => Err(Error::at_quota(most)),
            _ => Ok(Slot { _counted: count.clone() }),
        }
    }
}
