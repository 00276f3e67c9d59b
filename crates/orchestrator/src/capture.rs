//! The one way to make a snapshot of a VM.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_protocol::error_chain;
use coppice_vmm::{Dirty, Saving};

use crate::error::{Context, Result};
use crate::fold::fold;
use crate::instance::Instance;
use crate::node::Node;
use crate::steps::Steps;
use crate::store::Snapshot;
use crate::{blocking, guest};

const FLUSH_LIMIT: Duration = Duration::from_secs(120);
const FLUSH_PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// What a capture keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    Everything,
    Disk,
}

impl Keep {
    pub(crate) fn memory_if(memory: bool) -> Self {
        if memory { Self::Everything } else { Self::Disk }
    }
}

/// Whether the guest writes out its files before a capture. Its memory holds them otherwise, and
/// they would be missing from a boot of that disk.
#[derive(Clone, Copy)]
pub(crate) enum Flush {
    No,
    /// If it can. Otherwise the sandbox's record says so.
    Try,
    Must,
}

/// What becomes of the VM after a capture that succeeded. After one that failed it runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Then {
    Run,
    StayStopped,
}

impl Instance {
    /// Has the guest write out its files. A guest with much to write gets the time for that, and
    /// one whose envd is silent does not: that fails before the SDKs would give up.
    pub(crate) async fn flush(&self, flush: Flush) -> Result<()> {
        let patience = match flush {
            Flush::No => return Ok(()),
            Flush::Try => Duration::from_secs(15),
            Flush::Must => Duration::from_secs(40),
        };
        let silence = async {
            let mut answered = Instant::now();
            loop {
                tokio::time::sleep(FLUSH_PROBE_INTERVAL).await;
                match guest::check_health(&self.link).await {
                    Ok(()) => answered = Instant::now(),
                    Err(error) if answered.elapsed() >= patience => return error,
                    Err(_) => {}
                }
            }
        };
        let flushed = tokio::select! {
            flushed = guest::sync(&self.network.namespace, FLUSH_LIMIT) => flushed,
            error = silence => Err(error),
        };
        flushed.step("flush the guest's files")
    }

    /// Makes a snapshot of what changed since [`Instance::rebase`]. Nothing is synced.
    ///
    /// The VM keeps the saved pages until it is told to forget them, so a caller that cannot
    /// record the snapshot just drops it.
    pub(crate) async fn capture(
        &mut self,
        node: &Node,
        keep: Keep,
        then: Then,
    ) -> Result<Arc<Snapshot>> {
        let mut steps = node.steps("capture");
        // The guest has been told of these, so they do not make the snapshot untrue.
        if let Some(error) = self.write_errors().await? {
            tracing::warn!(vm = self.vm.id(), error, "a write to the disk had failed");
        }
        // No snapshot may keep a guest's memory from it. This fails if the guest has no balloon.
        let _ = self.balloon(0).await;
        steps.done("begin")?;

        let stopped_at = Instant::now();
        let saved = self.freeze(node, keep, then, &mut steps).await;
        if then == Then::Run {
            self.thaw().await;
        }
        self.last_stop = stopped_at.elapsed();
        node.stopped_for.send_replace(self.last_stop);
        let snapshot = async { self.assemble(node, saved?, then, &mut steps).await }.await;
        if then == Then::StayStopped && snapshot.is_err() {
            self.thaw().await;
        }
        snapshot
    }

    /// Lets the VM run again. If it cannot, it is ended, and so will be reported as lost.
    pub(crate) async fn thaw(&self) {
        if let Err(error) = self.vm.resume().await {
            tracing::error!(vm = self.vm.id(), error = error_chain(&error), "ending a stuck VM");
            self.vm.kill().await;
        }
    }

    /// All that must happen while the guest stands still.
    async fn freeze(
        &mut self,
        node: &Node,
        keep: Keep,
        then: Then,
        steps: &mut Steps,
    ) -> Result<Option<Saved>> {
        self.vm.pause().await?;
        steps.done("stop")?;
        let on_disk = node.governor.is_short_of(self.manifest.machine.memory_mib);
        let how = Saving { in_place: then == Then::StayStopped, on_disk };
        let saved = match keep {
            Keep::Everything => Some(self.vm.save(how).await?),
            Keep::Disk => None,
        };
        steps.done("save")?;
        self.seal(node).await?;
        steps.done("seal")?;
        Ok(saved)
    }

    async fn assemble(
        &self,
        node: &Node,
        saved: Option<Saved>,
        then: Then,
        steps: &mut Steps,
    ) -> Result<Arc<Snapshot>> {
        // Firecracker only logs it when the flush in its snapshot fails.
        if let Some(error) = self.write_errors().await? {
            return Err(error).step("flush the disk");
        }
        let mut manifest = self.manifest.clone();
        let (Some((state, dirty)), Some(memory)) = (saved, &mut manifest.memory) else {
            manifest.memory = None;
            return Ok(node.store.snapshot(manifest, Arc::default()));
        };
        let (dir, below) = (node.store.local.clone(), memory.chain.layers.clone());
        let (size, view) = (manifest.machine.memory_bytes(), self.view_file());
        // A VM stays stopped for a pause, which syncs next.
        let fold = move || fold(&dir, &below, view, &dirty, size, then == Then::StayStopped);
        memory.chain.layers.extend(blocking(fold).await?);
        steps.fails_at("unpinned")?;
        let snapshot = node.store.snapshot(manifest, state);
        steps.done("fold")?;
        Ok(snapshot)
    }
}

type Saved = (Arc<[u8]>, Dirty);
