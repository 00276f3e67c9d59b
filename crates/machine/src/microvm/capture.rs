//! The one way to make a snapshot of a VM.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_model::{Context, Result};
use coppice_store::Snapshot;
use coppice_tasks::{Steps, blocking};
use coppice_vmm::{Dirty, Saving};

use super::MicroVm;
use crate::fold::fold;
use crate::instance::{Instance, Keep, Then};

impl MicroVm {
    /// See [`Instance::capture`].
    pub(super) async fn snapshot(
        &mut self,
        keep: Keep,
        then: Then,
    ) -> Result<(Arc<Snapshot>, Duration)> {
        let mut steps = self.launcher.tasks.steps("capture");
        // The guest has been told of these, so they do not make the snapshot untrue.
        if let Some(error) = self.write_errors().await? {
            tracing::warn!(vm = self.vm.id(), error, "a write to the disk had failed");
        }
        // No snapshot may keep a guest's memory from it. This fails if the guest has no balloon.
        let _ = self.balloon(0).await;
        steps.done("begin")?;

        let stopped_at = Instant::now();
        let saved = self.freeze(keep, then, &mut steps).await;
        if then == Then::Run {
            self.thaw().await;
            steps.lap("resume");
        }
        let stopped = stopped_at.elapsed();
        let snapshot = async { self.assemble(saved?, then, &mut steps).await }.await;
        if then == Then::StayStopped && snapshot.is_err() {
            self.thaw().await;
        }
        snapshot.map(|snapshot| (snapshot, stopped))
    }

    /// All that must happen while the guest stands still.
    async fn freeze(&mut self, keep: Keep, then: Then, steps: &mut Steps) -> Result<Option<Saved>> {
        self.vm.pause().await?;
        steps.done("stop")?;
        let on_disk = self.launcher.capacity.is_short_of(self.manifest.machine.memory_mib);
        let how = Saving { in_place: then == Then::StayStopped, on_disk };
        let saved = match keep {
            Keep::Everything => Some(self.vm.save(how).await?),
            Keep::Disk => None,
        };
        steps.done("save")?;
        self.seal().await?;
        steps.done("seal")?;
        Ok(saved)
    }

    async fn assemble(
        &self,
        saved: Option<Saved>,
        then: Then,
        steps: &mut Steps,
    ) -> Result<Arc<Snapshot>> {
        // The guest may not have been told of a write that failed as it was being stopped.
        if let Some(error) = self.write_errors().await? {
            return Err(error).step("write to the disk");
        }
        let mut manifest = self.manifest.clone();
        let (Some((state, dirty)), Some(memory)) = (saved, &mut manifest.memory) else {
            manifest.memory = None;
            return Ok(self.launcher.store.snapshot(manifest, Arc::default()));
        };
        let (dir, below) = (self.launcher.store.local.clone(), memory.chain.layers.clone());
        let (size, view) = (manifest.machine.memory_bytes(), self.view_file());
        // A VM stays stopped for a pause, which syncs next.
        let fold = move || fold(&dir, &below, view, &dirty, size, then == Then::StayStopped);
        memory.chain.layers.extend(blocking(fold).await?);
        steps.fails_at("unpinned")?;
        let snapshot = self.launcher.store.snapshot(manifest, state);
        steps.done("fold")?;
        Ok(snapshot)
    }
}

type Saved = (Arc<[u8]>, Dirty);
