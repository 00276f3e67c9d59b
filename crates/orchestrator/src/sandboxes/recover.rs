//! Takes over what an earlier run of the node left, however it ended.
//!
//! The catalog decides. A running record whose VM is there is adopted. One that has none is lost, or
//! goes back to its checkpoint.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::Lost;
use coppice_model::{Error, Phase, Record, Result, State};
use coppice_protocol::error_chain;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::Sandboxes;
use crate::history::Watch;
use crate::request::Command;
use crate::sandbox::{LiveState, Sandbox};
use crate::services::Services;

/// How often parked sandboxes are looked at for the end of their retention.
const EXPIRY_ROUND: Duration = Duration::from_millis(500);
const EXPIRED_AT_ONCE: usize = 16;

impl Sandboxes {
    /// A node that only builds templates cannot `run_sandboxes`. It then fails if there are any to
    /// run, and lets none expire.
    pub async fn recover(self: &Arc<Self>, run_sandboxes: bool) -> Result<()> {
        let Services { hypervisor, ownership, store, tasks, .. } = &*self.services;
        let (mut running, mut saved, mut after) = (Vec::new(), Vec::new(), String::new());
        while let page = ownership.load(&after).await?
            && let Some((last, _)) = page.last()
        {
            after.clone_from(&last.id);
            for (record, state) in page {
                match record.phase {
                    Phase::Running { .. } => running.push(record),
                    // It may wake at once, and adoption ends every VM that it does not know.
                    Phase::Hibernated { .. } => saved.push((record, state)),
                    Phase::Paused { .. } => self.take_up(record, state),
                }
            }
        }
        if !run_sandboxes && running.len() + saved.len() > 0 {
            let reason = "this folder has running sandboxes: start its node and drain it first";
            return Err(Error::Conflict(reason.to_owned()));
        }
        store.dir.remove_unfinished()?;
        let stored = store.pin(&store.dir.list()?);
        let adopted = hypervisor.adopt(&running, &|record| self.services.policy(record)).await?;
        for (record, adopted) in running.into_iter().zip(adopted) {
            match adopted {
                Ok(vm) => self.give_task(record, State::Running(vm)),
                Err(lost) => {
                    let why = self.salvage(&record, lost).await;
                    // If this fails, the next start tries again.
                    let _ = self.recover_or_mark_lost(record, why).await;
                }
            }
        }
        saved.into_iter().for_each(|(record, state)| self.take_up(record, state));
        // Releasing the pins has every layer looked up, and freed unless something uses it.
        drop(stored);
        store.recovered().await;
        if run_sandboxes {
            tasks.start_loop("the expiry of paused sandboxes", self, Self::keep_expiring);
        }
        Ok(())
    }

    /// Takes in a sandbox that has no VM and is not new, with its device state.
    pub fn take_up(&self, record: Record, state: Vec<u8>) {
        if record.is_paused() {
            let watch = self.prepare_entry(&record);
            self.services.table.add_parked(record, watch);
        } else {
            let state = self.saved(&record, state);
            self.give_task(record, state);
        }
    }

    fn give_task(&self, record: Record, state: LiveState) {
        let (watch, slot) =
            (self.prepare_entry(&record), self.services.admission.take_slot(&record.owner, None));
        Sandbox::new(&self.services, (record.into(), watch), state, slot.ok()).spawn(None);
    }

    fn prepare_entry(&self, record: &Record) -> Arc<Watch> {
        let (Services { history, table, .. }, volumes) = (&*self.services, &self.library.volumes);
        let holds = record.written_volumes().map(|volume| volumes.hold(&volume.id, &record.id));
        table.keep_holds(&record.id, holds.collect());
        Watch::new(&record.id, history)
    }

    /// A running sandbox whose VM is gone goes back to its checkpoint, or is lost.
    pub async fn recover_or_mark_lost(&self, record: Record, why: String) -> Result<()> {
        self.services.report_stop(&record).await;
        let Some((record, state)) = record.at_checkpoint()? else {
            self.services.mark_lost(&record, why);
            return self.services.ownership.remove(&record).await;
        };
        self.services.save(&record, &state).await?;
        self.services.mark_recovered(&record);
        self.take_up(record, state);
        Ok(())
    }

    /// Keeps what a VM that is gone had flushed to its volumes, and says why it was lost. A volume
    /// that fails stops no other.
    async fn salvage(&self, record: &Record, Lost { error, volumes }: Lost) -> String {
        let mut salvaged = Ok(());
        for (volume, drive) in record.written_volumes().zip(volumes).collect::<Vec<_>>() {
            let commit = async {
                let (drive, _pins) = drive?;
                self.library.volumes.commit(record, &volume.id, &drive).await
            };
            salvaged = salvaged.and(commit.await);
        }
        let why = error_chain(&error);
        let Err(unsaved) = salvaged else { return why };
        format!("{why}; its volumes may lack its last writes: {}", error_chain(&unsaved))
    }

    /// A parked sandbox has no task to notice its deadline. Any request gives it one.
    async fn keep_expiring(self: Arc<Self>) {
        loop {
            sleep(EXPIRY_ROUND).await;
            let expired = self.services.table.expired();
            let waits: Vec<_> =
                expired.iter().map(|it| self.run(&it.record, Command::Wait)).collect();
            stream::iter(waits).buffer_unordered(EXPIRED_AT_ONCE).count().await;
        }
    }
}
