//! How a sandbox, or only its task, comes to an end.

use coppice_machine::Flush;
use coppice_model::{Error, Manifest, Record, Result, State, Transition};
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event};

use super::Sandbox;

impl Sandbox {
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
