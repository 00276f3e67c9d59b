//! What a sandbox can be asked to do.

use std::sync::Arc;

use coppice_protocol::error_chain;
use coppice_protocol::records::Event;
use tokio::sync::OwnedSemaphorePermit;

use super::checkpoints::Checkpoints;
use super::{Sandbox, State, save};
use crate::capture::{Flush, Keep, Then};
use crate::error::{Context, Error, Result};
use crate::instance::Instance;
use crate::lifecycle::Resume;
use crate::manifest::Portable;
use crate::merge::Merged;
use crate::parts::Mode;
use crate::record::{self, Checkpoint, Egress, Phase, Record};
use crate::store::Snapshot;
use crate::usage::Visit;
use crate::{blocking, guest};

/// The lifetime of a sandbox that is resumed by something that names none.
const WOKEN_SECONDS: u32 = 300;

impl Sandbox {
    pub(super) fn running(&mut self) -> Result<&mut Instance> {
        match &mut self.state {
            State::Running(instance) => Ok(instance),
            _ => Err(Error::Conflict(format!("sandbox {} is paused", self.record.id))),
        }
    }

    /// A paused sandbox has no time limit to change.
    fn ensure_timed(&self) -> Result<()> {
        let paused = || Error::NotFound(format!("sandbox {} is paused", self.record.id));
        (!self.record.is_paused()).then_some(()).ok_or_else(paused)
    }

    pub(crate) async fn set_timeout(&mut self, seconds: u32) -> Result<()> {
        self.ensure_timed()?;
        self.update(|record| record.end_at = record::after(seconds)).await
    }

    pub(crate) async fn refresh(&mut self, seconds: u32) -> Result<()> {
        self.ensure_timed()?;
        self.update(|record| record.end_at = record.end_at.max(record::after(seconds))).await
    }

    /// A paused sandbox gets it when it resumes.
    pub(crate) async fn set_egress(&mut self, egress: Egress) -> Result<()> {
        let (policy, before) = (egress.policy()?, self.record.egress.clone());
        self.update(|record| record.egress = egress).await?;
        let Ok(instance) = self.running() else { return Ok(self.node.store.catalog.sync().await?) };
        if let Err(error) = instance.network.enforce(policy).await {
            return self.update(|record| record.egress = before).await.and(Err(error.into()));
        }
        Ok(())
    }

    pub(crate) async fn set_retention(&mut self, seconds: Option<u64>) -> Result<()> {
        self.update(|record| record.policy.retention_seconds = seconds).await?;
        Ok(self.node.store.catalog.sync().await?)
    }

    /// Resumes the sandbox, or lengthens its life. Says whether it was resumed.
    pub(crate) async fn connect(&mut self, resume: Resume) -> Result<(Arc<Record>, bool)> {
        let auto_pause = resume.auto_pause.unwrap_or(self.record.policy.auto_pause);
        let machine = resume.size.machine(self.record.manifest.machine)?;
        let (State::Saved(snapshot), true) = (&self.state, self.record.is_paused()) else {
            if machine != self.record.manifest.machine {
                return Err(Error::Invalid(
                    "cpuCount and memoryMB cannot change while it runs".into(),
                ));
            }
            let end_at = self.record.end_at.max(record::after(resume.timeout));
            let wanted = (end_at, auto_pause);
            if wanted != (self.record.end_at, self.record.policy.auto_pause) {
                self.update(|record| (record.end_at, record.policy.auto_pause) = wanted).await?;
            }
            return Ok((self.record.clone(), false));
        };
        let snapshot = self.node.resize_saved(snapshot.clone(), machine, resume.reboot)?;
        let mode = if resume.reboot { Mode::Boot } else { Mode::Copies(1) };
        let mut steps = self.node.steps("resume");
        self.verify_own(&snapshot, mode).await?;
        steps.lap("verify");
        let mut record = Record::clone(&self.record);
        record.policy.auto_pause = auto_pause;
        self.restore(record, &snapshot, mode, Some(resume.timeout), Event::Resumed).await?;
        Ok((self.record.clone(), true))
    }

    /// Damage that the guest met only later would cost it the pause that it could still boot.
    pub(super) async fn verify_own(&self, snapshot: &Snapshot, mode: Mode) -> Result<()> {
        let dir = self.node.store.dir.clone();
        let memory = mode.memory_of(snapshot).map(|memory| &memory.chain);
        let chains = memory.into_iter().chain(snapshot.manifest.disks());
        let own: Vec<_> = chains.flat_map(|chain| &chain.layers[chain.base..]).copied().collect();
        blocking(move || own.into_iter().try_for_each(|layer| dir.verify_unless_known(layer))).await
    }

    /// The link for a proxied request, once the sandbox has settled and, if it may, has woken.
    pub(crate) async fn wake(&mut self) -> Result<Option<Visit>> {
        self.rouse().await?;
        let record = &self.record;
        if record.is_paused() && record.policy.auto_resume && record.manifest.memory.is_some() {
            let _room = self.node.governor.room_to_wake().await;
            self.connect(Resume { timeout: WOKEN_SECONDS, ..Resume::default() }).await?;
        }
        Ok(self.status().link.and_then(|link| link.visit()))
    }

    pub(crate) async fn rollback(
        &mut self,
        to: Arc<Snapshot>,
        reboot: bool,
    ) -> Result<Arc<Record>> {
        let mode = if reboot { Mode::Boot } else { Mode::Shared };
        let timeout = self.record.is_paused().then_some(WOKEN_SECONDS);
        if let Some(volume) = self.record.written_volumes().next() {
            let name = &volume.name;
            return Err(Error::Conflict(format!(
                "it writes the volume `{name}`, which cannot go back"
            )));
        }
        // A failover must not bring back what was undone, so the snapshot becomes the checkpoint.
        // In a cluster every snapshot is in the repository.
        let checkpoint = self.record.policy.checkpoint_seconds.map(|_| {
            let to = if reboot { &self.node.sized(&to, to.manifest.machine) } else { &to };
            Arc::new(Checkpoint { at: record::now(), saved: Portable::of(to) })
        });
        let record = Record { volumes: Vec::new(), checkpoint, ..Record::clone(&self.record) };
        self.restore(record, &to, mode, timeout, Event::RolledBack).await?;
        // One that is still being uploaded is of the undone state too.
        self.checkpoints = Checkpoints::new();
        Ok(self.record.clone())
    }

    /// Starts a snapshot under this identity. An earlier VM ends only once that has worked.
    pub(super) async fn restore(
        &mut self,
        record: Record,
        snapshot: &Snapshot,
        mode: Mode,
        timeout: Option<u32>,
        event: Event,
    ) -> Result<()> {
        let node = self.node.clone();
        // Another node may be running it, and nothing could freeze this VM before its record.
        if let Some(member) = &node.store.member {
            if !member.has_lease() {
                return Err(Error::moved(&record.id));
            } else if record.is_spilled() {
                self.confirm().await?;
            }
        }
        let _open = node.admit().await?;
        let is_counted = self.claims.slot.is_some();
        let slot = (!is_counted).then(|| node.keys.take_slot(&record.owner)).transpose()?;
        let (record, instance) = node.start(record, snapshot, mode, None, timeout).await?;
        self.claims.slot = self.claims.slot.take().or(slot);
        self.enter(record, State::Running(Box::new(instance)), event).await;
        Ok(())
    }

    pub(crate) async fn check_health(&mut self) -> Result<()> {
        self.rouse().await?;
        let unhealthy = |error| Error::Unavailable(format!("the guest does not answer: {error}"));
        guest::check_health(&self.running()?.link).await.map_err(unhealthy)
    }

    /// Has the guest write out its files, if it has a VM.
    pub(super) async fn flush(&mut self, flush: Flush) -> Result<()> {
        let State::Running(instance) = &self.state else { return Ok(()) };
        match (instance.flush(flush).await, flush) {
            (Err(error), Flush::Try) => {
                let detail = error_chain(&error);
                tracing::warn!(sandbox = self.record.id, "{detail}");
                self.node.history.note(&self.record.id, Event::Unflushed { detail });
                Ok(())
            }
            (flushed, _) => flushed,
        }
    }

    pub(crate) async fn pause(&mut self, keep: Keep, flush: Flush) -> Result<()> {
        let paused = Phase::Paused { at: record::now() };
        if let (State::Saved(saved), Phase::Hibernated { working: false }) =
            (&self.state, &self.record.phase)
        {
            // It is flushed and synced, so only its record changes.
            let saved = match keep {
                Keep::Everything => saved.clone(),
                Keep::Disk => self.node.sized(saved, saved.manifest.machine),
            };
            let record = self.commit(&saved, paused).await?;
            self.enter(record, State::Saved(saved), Event::Paused).await;
            return Ok(());
        }
        let _turn = self.prepare_capture(flush).await?;
        self.hold_requests();
        match self.suspend(keep, paused).await {
            Ok((record, snapshot)) => {
                self.enter(record, State::Saved(snapshot), Event::Paused).await
            }
            Err(error) => {
                self.publish();
                return Err(error);
            }
        }
        self.start_merge();
        Ok(())
    }

    /// The turn lasts until the saved pages have left the jail, where they take memory twice.
    pub(super) async fn prepare_capture(&mut self, flush: Flush) -> Result<OwnedSemaphorePermit> {
        self.rouse().await?;
        let mut steps = self.node.steps("capture");
        let node = self.node.clone();
        node.room_to_capture(self.running()?).await?;
        self.flush(flush).await?;
        node.room_to_capture(self.running()?).await?;
        steps.lap("flush");
        self.shorten().await?;
        let turn = self.node.captures.clone().acquire_owned().await;
        turn.step("wait for a turn to capture").inspect(|_| steps.lap("turn"))
    }

    /// Stops the VM and records it durably in `phase`. On failure it runs on.
    pub(super) async fn suspend(
        &mut self,
        keep: Keep,
        phase: Phase,
    ) -> Result<(Record, Arc<Snapshot>)> {
        let node = self.node.clone();
        let snapshot = self.running()?.capture(&node, keep, Then::StayStopped).await?;
        match self.commit(&snapshot, phase).await {
            Ok(record) => Ok((record, snapshot)),
            Err(error) => {
                self.running()?.thaw().await;
                Err(error)
            }
        }
    }

    async fn commit(&mut self, snapshot: &Snapshot, mut phase: Phase) -> Result<Record> {
        let node = self.node.clone();
        if let Phase::Paused { at } = &mut phase {
            *at = record::now();
        }
        let mut record =
            Record { phase, manifest: snapshot.manifest.clone(), ..Record::clone(&self.record) };
        // A failure must not undo a pause.
        if record.is_paused() {
            record.checkpoint = None;
        }
        let mut steps = node.steps("pause");
        let commit = async {
            node.store.sync(snapshot.manifest.layers()).await?;
            // A guest that is at work has not flushed them.
            if !record.is_spilled() {
                self.commit_volumes(snapshot.manifest.clone()).await?;
            }
            steps.done("data")?;
            save(&node, &record, &snapshot.state).await?;
            steps.done("record")?;
            node.store.catalog.sync().await?;
            steps.done("sync")
        };
        if let Err(error) = commit.await {
            // The new record may have been written, though not synced.
            if let Err(error) = self.update(|_| {}).await {
                tracing::warn!(error = error_chain(&error), "cannot undo a pause's record");
            }
            return Err(error);
        }
        node.store.copy_from_registries_later(snapshot.manifest.layers());
        Ok(record)
    }

    /// Makes a snapshot and runs on. Nothing is synced.
    pub(crate) async fn checkpoint(
        &mut self,
        keep: Keep,
        flush: Flush,
    ) -> Result<(Arc<Record>, Arc<Snapshot>)> {
        if let (State::Running(instance), Keep::Everything) = (&self.state, keep) {
            guest::prepare_clone(&instance.link).await;
        }
        let snapshot = self.capture(keep, flush).await?;
        self.node.history.mark(&self.record, Event::Captured);
        Ok((self.record.clone(), snapshot))
    }

    /// The same for the node's own ends, of which nobody is told.
    pub(crate) async fn capture(&mut self, keep: Keep, flush: Flush) -> Result<Arc<Snapshot>> {
        let _turn = self.prepare_capture(flush).await?;
        let node = self.node.clone();
        let snapshot = self.running()?.capture(&node, keep, Then::Run).await?;
        let stopped = self.running()?.last_stop;
        self.note_stall(stopped);
        if keep == Keep::Everything {
            // A restarted node must build on this layer before the VM may forget its pages.
            self.update(|record| record.manifest = snapshot.manifest.clone()).await?;
            let instance = self.running()?;
            instance.rebase(&node, snapshot.manifest.memory.clone());
            node.steps("checkpoint").fails_at("record")?;
            instance.vm.forget_dirty().await?;
        }
        self.start_merge();
        Ok(snapshot)
    }

    pub(super) fn manifest(&self) -> &crate::manifest::Manifest {
        match &self.state {
            State::Running(instance) => &instance.manifest,
            _ => &self.record.manifest,
        }
    }

    pub(super) fn start_merge(&mut self) {
        if self.merging.is_empty()
            && let Some(merge) = Merged::start(&self.node, self.manifest(), self.record.is_paused())
        {
            self.merging.spawn(merge);
        }
    }

    /// Waits for merges while a chain is too long to add to.
    pub(super) async fn shorten(&mut self) -> Result<()> {
        // Two rounds: the first may be a merge that began when the chain was shorter.
        for _ in 0..2 {
            if self.manifest().must_merge(&self.node) {
                self.start_merge();
                if let Some(merged) = self.merging.join_next().await {
                    self.take_merged(merged??).await?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn take_merged(&mut self, merged: Merged) -> Result<()> {
        if merged.is_empty() {
            return Ok(());
        }
        // A pause that was safe in the repository must stay so.
        if self.record.is_paused() && !merged.is_sent {
            self.start_merge();
            return Ok(());
        }
        let node = self.node.clone();
        let mut manifest = self.manifest().clone();
        merged.apply(&mut manifest);
        if let State::Running(instance) = &mut self.state {
            instance.restack(&node, &manifest).await?;
        }
        node.steps("merge").fails_at("restack")?;
        self.update(|record| record.manifest = manifest.clone()).await?;
        match &mut self.state {
            State::Running(instance) => instance.rebase(&node, manifest.memory),
            State::Saved(snapshot) => {
                *snapshot = node.store.snapshot(manifest, snapshot.state.clone())
            }
            State::Gone => {}
        }
        Ok(())
    }
}
