//! Generic guests: VMs that have booted but have no root disk yet, one snapshot for each size.
//!
//! Restoring one on an image's layers takes the place of a boot. No image has run in it, so all
//! owners share it, and all its VMs share the kernel's pages.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Mode, Start};
use coppice_model::{Chain, Error, Manifest, Result, ids};
use coppice_protocol::control::Init;
use coppice_protocol::error_chain;
use coppice_store::Snapshot;
use serde_json::json;

use crate::boot::Booter;

/// Their owner in the cache. No key has this name, so making one waits for no key's turn.
const NO_OWNER: &str = "";
/// Linux reports a sixteenth of its free memory every two seconds, from its boot on.
const FIRST_FREE_PAGE_REPORT: Duration = Duration::from_secs(36);

impl Booter {
    /// Like [`Self::generic_guest`], for requests that nothing else bounds. A boot goes on when its
    /// client has gone, so one key could otherwise queue any number of sizes ahead of all others.
    pub(crate) async fn generic_guest_for(
        self: &Arc<Self>,
        owner: &str,
        disk: &Manifest,
    ) -> Result<Arc<Snapshot>> {
        if let Some(found) = self.sound_generic_guest(disk).await? {
            return Ok(found);
        }
        let (owner, disk) = (owner.to_owned(), disk.clone());
        let boot = |this: Arc<Self>| async move {
            let _turn = this.cache.turn_to_make(&owner).await;
            this.generic_guest(&disk).await
        };
        self.tasks.detached(self, boot).await
    }

    pub(crate) fn generic_key(&self, disk: &Manifest) -> String {
        self.cache.boot_key(json!(["generic", disk.machine, disk.device_bytes()]))
    }

    /// One that is damaged is forgotten, since it would fail every key's starts and never expire.
    async fn sound_generic_guest(&self, disk: &Manifest) -> Result<Option<Arc<Snapshot>>> {
        let key = self.generic_key(disk);
        let Some(found) = self.cache.recall(NO_OWNER, &key).await? else { return Ok(None) };
        let layers = found.manifest.layers();
        match self.store.summon(&layers).await.and(self.store.verify(layers).await) {
            Ok(()) => Ok(Some(found)),
            Err(outage @ Error::Unavailable(_)) => Err(outage),
            Err(error) => {
                tracing::warn!(
                    error = error_chain(&error),
                    "a generic guest is damaged; booting another"
                );
                Ok(self.store.catalog.remove_cached(NO_OWNER, &key).await.map(|()| None)?)
            }
        }
    }

    /// The generic guest for the size of `disk`. The first request for a size boots it.
    pub(crate) async fn generic_guest(self: &Arc<Self>, disk: &Manifest) -> Result<Arc<Snapshot>> {
        if let Some(found) = self.sound_generic_guest(disk).await? {
            return Ok(found);
        }
        let (this, machine, disk_bytes) = (self.clone(), disk.machine, disk.device_bytes());
        let boot = async move {
            let (layers, _pins) = this.store.empty_stack(disk_bytes).await?;
            let manifest = Manifest {
                machine,
                disk: Chain { base: layers.len(), layers },
                disk_bytes,
                drives: Vec::new(),
                memory: None,
                defaults: Arc::default(),
                image_digest: None,
                origin: Vec::new(),
            };
            let empty = this.store.snapshot(manifest, Arc::default());
            let _room = this.room_to_build().await?;
            let start = Start::new(&empty, Mode::Boot, generic_identity(&empty, "generic"), None);
            this.capture_for_sharing(this.hypervisor.start(start).await?).await
        };
        self.cache.get_or_make(NO_OWNER, self.generic_key(disk), Box::pin(boot)).await
    }

    /// Replaces a generic guest with one that has reported all of its free memory to the host.
    ///
    /// Until then each of its VMs finishes that report by itself, which takes 1 MiB of private memory
    /// for each GiB of its size. The wait is too long for the first request of a size.
    pub(crate) async fn settle_generic_guest(self: &Arc<Self>, disk: &Manifest) -> Result<()> {
        if !self.hypervisor.host().engine().reports_free_pages() {
            return Ok(());
        }
        let key = self.generic_key(disk);
        let _alone = self.store.exclusive(format!("settle {key}")).await?;
        let booted = self.generic_guest(disk).await?;
        if booted.manifest.memory.iter().any(|memory| memory.chain.layers.len() > 1) {
            return Ok(());
        }
        let _room = self.room_to_build().await?;
        let start = Start::new(&booted, Mode::Shared, generic_identity(&booted, "generic"), None);
        let vm = self.hypervisor.start(start).await?;
        tokio::time::sleep(FIRST_FREE_PAGE_REPORT).await;
        self.cache.remember(NO_OWNER, &key, &*self.capture_for_sharing(vm).await?).await
    }

    /// The disks of `manifest` under a generic guest. Restoring that does what booting them would.
    pub(crate) fn under(&self, generic: &Snapshot, manifest: &Manifest) -> Arc<Snapshot> {
        let manifest = Manifest { memory: generic.manifest.memory.clone(), ..manifest.clone() };
        self.store.snapshot(manifest, generic.state.clone())
    }
}

/// Under this a generic guest mounts no disk.
pub(crate) fn generic_identity(guest: &Snapshot, name: &str) -> Init {
    Init { stays_generic: true, ..guest.manifest.identity(name, &ids::token()) }
}
