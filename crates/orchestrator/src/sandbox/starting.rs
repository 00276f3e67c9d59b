//! The transitions that give a sandbox a VM: resume, wake and rollback.

use std::sync::Arc;

use coppice_machine::{Flush, Keep, Mode};
use coppice_model::{Checkpoint, Error, OpenTurn, Phase, Record, Result, State, Transition, clock};
use coppice_protocol::records::Event;
use coppice_store::Snapshot;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Sandbox;
use super::checkpoints::Checkpoints;
use crate::admission::{Grant, Purpose};
use crate::request::{Resume, Started};
use crate::services::Launch;

/// The lifetime of a sandbox that is resumed by something that names none.
pub(crate) const RESUMED_SECONDS: u32 = 300;

impl Sandbox {
    /// Resumes the sandbox, or lengthens its life.
    pub(super) async fn connect(
        &mut self,
        mut resume: Resume,
        grant: Option<Grant>,
    ) -> Result<Started> {
        if let (Phase::Paused { at }, true) = (&self.record.phase, resume.keeps_timeout) {
            let left = at.duration_until(self.record.end_at).as_secs().max(0);
            resume.timeout = resume.timeout.max(left.try_into().unwrap_or(u32::MAX));
        }
        let auto_pause = resume.auto_pause.unwrap_or(self.record.policy.auto_pause);
        let machine = resume.size.machine(self.record.manifest.machine)?;
        if !resume.is_visit && self.record.lacks_volumes() && self.is_lingering() {
            self.pause(Keep::Disk, Flush::Must).boxed().await?;
        }
        let State::Paused(snapshot) = &self.state else {
            if machine != self.record.manifest.machine {
                return Err(Error::Invalid(
                    "cpuCount and memoryMB cannot change while it runs".into(),
                ));
            }
            let wanted = (self.record.end_at.max(clock::after(resume.timeout)), auto_pause);
            if wanted != (self.record.end_at, self.record.policy.auto_pause) {
                self.update(|record| (record.end_at, record.policy.auto_pause) = wanted).await?;
            }
            return Ok(Some((self.record.clone(), false)));
        };
        let snapshot = &self.services.store.resize(snapshot.clone(), machine, resume.reboot)?;
        let Some(grant) = grant else { return Ok(None) };
        let mode = if resume.reboot { Mode::Boot } else { Mode::Copies(1) };
        let mut steps = self.services.tasks.steps("resume");
        self.verify_own(snapshot, mode).await?;
        steps.lap("verify");
        let mut record = Record::clone(&self.record);
        record.policy.auto_pause = auto_pause;
        if record.is_stopped() {
            record.manifest.machine = machine;
            self.resume_container(record, resume, grant).boxed().await?;
        } else {
            let launch = Launch::new(snapshot, mode, Some(resume.timeout));
            self.restore(Transition::Resume, record, launch, grant).await?;
            // The pause took the place of its checkpoint, and no clock brings the next.
            if self.record.policy.checkpoints_turns && !resume.reboot {
                let captured =
                    (clock::now(), self.record.turn.map(|it| it.number), snapshot.clone());
                self.checkpoints.upload(&self.services.store, captured);
            }
        }
        Ok(Some((self.record.clone(), true)))
    }

    /// Gives a sandbox that counts as running a VM, if it has none.
    pub(super) async fn wake(&mut self) -> Result<()> {
        let (State::Hibernated(saved) | State::Spilled(saved)) = &self.state else { return Ok(()) };
        let (snapshot, mode) = (&saved.clone(), Mode::Copies(1));
        self.verify_own(snapshot, mode).await?;
        let grant = self.admit(Purpose::Wake).await?;
        let launch = Launch::new(snapshot, mode, None);
        self.restore(Transition::Wake, Record::clone(&self.record), launch, grant).await
    }

    pub(super) async fn roll_back(
        &mut self,
        to: &Snapshot,
        turn: Option<u32>,
        reboot: bool,
        grant: Option<Grant>,
    ) -> Result<Started> {
        // A stopped container has let go of its volumes.
        let own = self.record.container.iter().flat_map(|it| &it.volumes);
        let written = self.record.written_volumes().map(|it| &it.name).next();
        if let Some(name) = written.or(own.filter(|it| !it.read_only).map(|it| &it.name).next()) {
            return Err(Error::Conflict(format!(
                "it writes the volume `{name}`, which cannot go back"
            )));
        }
        let is_paused = matches!(self.state, State::Paused(_));
        let grant = match grant {
            Some(grant) => grant,
            None if is_paused => return Ok(None),
            None => self.admit(Purpose::Replace).await?,
        };
        // Its changes are still told against what it started from.
        let manifest = to.manifest.with_origin(self.record.manifest.origin());
        let snapshot = &self.services.store.snapshot(manifest, to.state.clone());
        // A failover must not bring back what was undone, so the snapshot becomes the checkpoint.
        // In a cluster every snapshot is in the repository.
        let checkpoint = self.record.policy.has_checkpoints().then(|| {
            let disk = || self.services.store.to_boot(snapshot, snapshot.manifest.machine);
            let saved = if reboot { disk().portable() } else { snapshot.portable() };
            Arc::new(Checkpoint { at: clock::now(), turn, saved })
        });
        let turn = self.record.turn.map(|turn| OpenTurn { awaits_capture: false, ..turn });
        let record =
            Record { volumes: Vec::new(), checkpoint, turn, ..Record::clone(&self.record) };
        let mode = if reboot { Mode::Boot } else { Mode::Shared };
        let launch = Launch::new(snapshot, mode, is_paused.then_some(RESUMED_SECONDS));
        self.restore(Transition::RollBack, record, launch, grant).await?;
        // One that is still being uploaded is of the undone state too.
        self.checkpoints = Checkpoints::new();
        Ok(Some((self.record.clone(), is_paused)))
    }

    pub(super) async fn admit(&self, purpose: Purpose) -> Result<Grant> {
        self.services.admission.admit((&self.record.owner, &self.record.id), purpose, None).await
    }

    /// Damage that the guest met only later would cost it the pause that it could still boot.
    async fn verify_own(&self, snapshot: &Snapshot, mode: Mode) -> Result<()> {
        let memory = mode.memory_of(snapshot).map(|memory| &memory.chain);
        let chains = memory.into_iter().chain(snapshot.manifest.disks());
        let own = chains.flat_map(|chain| &chain.layers[chain.base..]).copied().collect();
        self.services.store.verify(own).await
    }

    /// Starts a snapshot under this identity. An earlier VM ends only once that has worked.
    ///
    /// Its future is boxed, as most transitions include it.
    pub(super) fn restore<'a>(
        &'a mut self,
        transition: Transition,
        record: Record,
        launch: Launch<'a>,
        mut grant: Grant,
    ) -> BoxFuture<'a, Result<()>> {
        let event = match transition {
            Transition::Wake => Event::Woken,
            Transition::RollBack => Event::RolledBack,
            _ => Event::Resumed,
        };
        let restore = async move {
            self.after(transition)?;
            // A hand-over that seemed to fail may have given it to another node.
            if matches!(self.state, State::Spilled(_)) && self.services.ownership.is_shared() {
                self.confirm().await?;
            }
            self.is_unconfirmed = true;
            let (record, vm) = self.services.start(record, launch, &grant).await?;
            self.is_unconfirmed = false;
            self.slot = self.slot.take().or(grant.slot.take());
            self.enter(record, State::Running(vm), event).await;
            Ok(())
        };
        restore.boxed()
    }
}
