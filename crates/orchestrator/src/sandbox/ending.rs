//! How a sandbox, or only its task, comes to an end.

use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event};

use super::{Sandbox, State};
use crate::capture::Flush;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::record::Record;

impl Node {
    pub(crate) async fn remove_record(&self, Record { id, tenure, .. }: &Record) -> Result<()> {
        let catalog = &self.store.catalog;
        let Some(member) = &self.store.member else {
            // Synced, or a power cut could bring back an earlier pause.
            return Ok(catalog.remove_sandbox(id).await.and(catalog.sync().await)?);
        };
        member.fenced(id, catalog.remove_held(id, *tenure)).await
    }
}

impl Sandbox {
    pub(crate) async fn end(
        &mut self,
        reason: EndReason,
        mut detail: Option<String>,
    ) -> Result<()> {
        let (is_lost, mut steps) = (reason == EndReason::Lost, self.node.steps("end"));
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
        match self.node.remove_record(&self.record).await {
            Err(moved @ Error::Elsewhere(_)) => {
                self.depart().await;
                return Err(moved);
            }
            // Its record could bring it back.
            Err(error) if self.record.may_fail_over() && !is_lost => return Err(error),
            // A full disk must not keep a VM alive. The next start finds the record without one.
            Err(error) => {
                tracing::warn!(error = error_chain(&error), "cannot remove a record");
                self.node.store.member.iter().for_each(|member| member.remove_later(&self.record));
            }
            Ok(()) => {}
        }
        steps.lap("record");
        if is_lost {
            self.node.table.note_lost(&self.record, detail.as_deref().unwrap_or_default());
        }
        self.enter(Record::clone(&self.record), State::Gone, Event::Ended { reason, detail }).await;
        steps.lap("vm");
        Ok(())
    }

    /// Gives the volumes that it writes what it has written, durably.
    pub(crate) async fn save_volumes(&mut self, flush: Flush) -> Result<()> {
        // A pause has done this.
        if self.record.is_paused() || self.record.written_volumes().next().is_none() {
            return Ok(());
        }
        // A guest flushes before it hibernates, unless it was at work.
        if self.record.is_spilled() && !matches!(flush, Flush::No) {
            self.rouse().await?;
        }
        self.shorten().await?;
        if let State::Running(instance) = &self.state {
            // On a full disk the flush fails by itself, and the caller goes on without it.
            let _ = self.node.room_to_capture(instance).await;
        }
        self.flush(flush).await?;
        if let State::Running(instance) = &mut self.state {
            instance.seal(&self.node).await?;
        }
        self.commit_volumes(self.manifest().clone()).await
    }

    pub(super) async fn commit_volumes(&mut self, manifest: crate::Manifest) -> Result<()> {
        for volume in self.record.written_volumes().collect::<Vec<_>>() {
            self.node
                .commit_volume(&self.record, &volume.id, &manifest.drives[volume.drive])
                .await?;
        }
        Ok(())
    }

    /// Ends the task but not the sandbox, because the node is stopping. Says if a VM was left.
    pub(crate) fn leave(&mut self) -> bool {
        let State::Running(instance) = std::mem::replace(&mut self.state, State::Gone) else {
            return false;
        };
        // Nothing will be here to do this when the lease ends.
        if self.record.may_fail_over() {
            instance.vm.switch().freeze();
        }
        instance.leave();
        true
    }
}
