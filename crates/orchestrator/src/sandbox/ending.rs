//! How a sandbox, or only its task, comes to an end.

use std::sync::Arc;

use coppice_machine::{Flush, Loss};
use coppice_model::{Error, Manifest, Record, Result, State, Transition};
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event, Fault, Verdict};

use super::Sandbox;

impl Sandbox {
    /// Its VM has ended unasked.
    pub(super) async fn lose(&mut self, loss: Loss) -> Result<()> {
        let (detail, unread) = (loss.to_string(), self.examine().await.memory_error);
        let unread =
            unread.map(|why| Verdict::machine(format!("its memory could not be read: {why}")));
        Arc::make_mut(&mut self.record).failure = Some(unread.unwrap_or(loss.verdict).into());
        // It is taken up again from its row, as after a crash of the node. A guest must not be able
        // to undo its last steps in that way.
        let is_machines = self.record.verdict().is_some_and(|it| it.fault == Fault::Machine);
        if self.record.checkpoint.is_some() && is_machines {
            self.services.history.note(&self.record.id, Event::VmFailed { detail });
            self.depart().await;
            self.services.ownership.recheck(&self.record.id);
            return Ok(());
        }
        self.end(EndReason::Lost, Some(detail)).await?;
        // Other nodes of a cluster are about to be asked what became of it.
        self.services.history.flush().await;
        Ok(())
    }

    pub(super) async fn end(
        &mut self,
        reason: EndReason,
        mut detail: Option<String>,
    ) -> Result<()> {
        self.after(Transition::End)?;
        let (is_lost, mut steps) = (reason == EndReason::Lost, self.services.tasks.steps("end"));
        if let Err(error) = self.save_volumes(if is_lost { Flush::No } else { Flush::Must }).await {
            // A guest that cannot flush must still end. A host that cannot store its writes keeps it.
            if !is_lost {
                self.save_volumes(Flush::No).await?;
            }
            let note = format!("its volumes may lack its last writes: {}", error_chain(&error));
            tracing::warn!(sandbox = self.record.id, "{note}");
            detail = Some(detail.map_or(note.clone(), |why| format!("{why}; {note}")));
        }
        steps.lap("volumes");
        self.examine().await;
        match self.services.ownership.remove(&self.record).await {
            Err(moved @ Error::Elsewhere(_)) => {
                self.depart().await;
                return Err(moved);
            }
            // Its record could bring it back.
            Err(error) if self.record.may_fail_over() && !is_lost => return Err(error),
            // A full disk must not keep a VM alive. The next start finds the record without one.
            Err(error) => {
                tracing::warn!(error = error_chain(&error), "cannot remove a record");
                self.services.ownership.remove_later(&self.record);
            }
            Ok(()) => {}
        }
        steps.lap("record");
        if is_lost {
            self.services.table.note_lost(&self.record, detail.as_deref().unwrap_or_default());
        }
        self.enter(Record::clone(&self.record), State::Gone, Event::Ended { reason, detail }).await;
        steps.lap("vm");
        // If this fails, the next round of expiry does it.
        if self.record.turn.is_some() {
            let _ = self.services.store.catalog.date_turns(&self.record.id).await;
        }
        Ok(())
    }

    /// Gives the volumes that it writes what it has written, durably.
    pub(super) async fn save_volumes(&mut self, flush: Flush) -> Result<()> {
        // A pause has done this.
        if self.record.is_paused() || self.record.written_volumes().next().is_none() {
            return Ok(());
        }
        // A guest flushes before it hibernates, unless it was at work.
        if self.record.is_spilled() && !matches!(flush, Flush::No) {
            self.wake().await?;
        }
        self.shorten().await?;
        if let Some(vm) = self.state.vm() {
            // On a full disk the flush fails by itself, and the caller goes on without it.
            let _ = vm.make_room().await;
        }
        self.flush(flush).await?;
        if let Ok(vm) = self.vm() {
            vm.seal().await?;
        }
        self.commit_volumes(self.manifest()).await
    }

    pub(super) async fn commit_volumes(&self, manifest: &Manifest) -> Result<()> {
        for volume in self.record.written_volumes().collect::<Vec<_>>() {
            self.services
                .library
                .volumes
                .commit(&self.record, &volume.id, &manifest.drives[volume.drive])
                .await?;
        }
        Ok(())
    }

    /// Ends the task but not the sandbox, because the node is stopping. Says if a VM was left.
    pub(super) fn leave(&mut self) -> bool {
        let State::Running(vm) = std::mem::replace(&mut self.state, State::Gone) else {
            return false;
        };
        // Nothing will be here to do this when the lease ends.
        if self.record.may_fail_over() {
            vm.switch().freeze();
        }
        vm.leave();
        true
    }
}
