//! Takes over what an earlier run of the node left, however it ended.
//!
//! The catalog decides. A running record whose VM, disk and memory are all there is adopted. One
//! that lacks any is lost, or goes back to its checkpoint.
//! Whatever no record names was part of a transition that never took
//! effect, and is released.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use coppice_blockd::{Disk, View};
use coppice_net::{Attached, Namespace};
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event};
use coppice_vmm::Vm;

use crate::error::{Context, Error, Result};
use crate::instance::Instance;
use crate::node::Node;
use crate::parts::disk_name;
use crate::record::{Phase, Record};
use crate::sandbox::{Claims, Sandbox, State};

impl Node {
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        // Dropping a VM ends it and dropping a disk discards it, so an error must do neither.
        let records = match &self.store.member {
            Some(member) => member.reclaim().await?,
            None => self.store.catalog.sandboxes::<Record>().await?,
        };
        if self.network.is_none() && records.iter().any(|(record, _)| !record.is_paused()) {
            let reason = "this folder has running sandboxes: start its node and drain it first";
            return Err(Error::Conflict(reason.to_owned()));
        }
        self.store.dir.remove_unfinished()?;
        let stored = self.store.pin(&self.store.dir.list()?);
        let vms = ManuallyDrop::new(Vm::adopt(&self.jailer)?);
        let (disks, views) = self.blockd.adopt().await?;
        let mut disks = by_name(disks, |disk| disk.name());
        let mut views = by_name(views, |view| view.name());
        let mut vms = by_name(ManuallyDrop::into_inner(vms), Vm::id);

        for (record, state) in records {
            let state = match &record.phase {
                Phase::Paused { .. } | Phase::Hibernated { .. } => Ok(self.saved(&record, state)),
                Phase::Running { vm, .. } => {
                    let own =
                        (0..=record.manifest.drives.len()).map(|n| disks.remove(&disk_name(vm, n)));
                    self.adopt(&record, vms.remove(vm), own.collect(), views.remove(vm)).await
                }
            };
            match state {
                Ok(state) => self.take_up(record, state),
                // If this fails, the next start tries again.
                Err(error) => drop(self.bereave(record, error_chain(&error)).await),
            }
        }
        for vm in vms.into_values() {
            tracing::info!(vm = vm.id(), "ending a VM that no sandbox has");
            vm.kill().await;
        }
        // Releasing the pins has every layer looked up, and freed unless something uses it.
        drop((disks, views, stored));
        self.store.recovered().await;
        Ok(())
    }

    pub(crate) fn saved(&self, record: &Record, state: Vec<u8>) -> State {
        State::Saved(self.store.snapshot(record.manifest.clone(), state.into()))
    }

    /// Starts the task of a sandbox that is not new.
    pub(crate) fn take_up(self: &Arc<Self>, record: Record, state: State) {
        let slot = (!record.is_paused()).then(|| self.keys.force_slot(&record.owner));
        let holds = record.written_volumes().map(|v| self.writers.hold(&v.id, &record.id));
        let claims = Claims { slot, holds: holds.collect(), ..Claims::default() };
        Sandbox::spawn(self, Arc::new(record), state, claims);
    }

    /// A running sandbox whose VM is gone goes back to its checkpoint, or is lost.
    pub(crate) async fn bereave(self: &Arc<Self>, record: Record, why: String) -> Result<()> {
        let Some((record, state)) = record.at_checkpoint()? else {
            self.mourn(&record, why);
            return self.remove_record(&record).await;
        };
        crate::sandbox::save(self, &record, &state).await?;
        self.note_recovery(&record);
        let state = self.saved(&record, state);
        self.take_up(record, state);
        Ok(())
    }

    pub(crate) fn mourn(&self, record: &Record, why: String) {
        self.table.note_lost(record, &why);
        self.history.mark(record, Event::Ended { reason: EndReason::Lost, detail: Some(why) });
    }

    /// Takes over a sandbox's VM. If that fails, it ends the VM and keeps its volumes' writes.
    async fn adopt(
        &self,
        record: &Record,
        vm: Option<Vm>,
        disks: Vec<Option<Disk>>,
        view: Option<View>,
    ) -> Result<State> {
        let gone =
            |what: &str| Error::NotFound(format!("its {what} ended while the node was down"));
        let needs_view = record.manifest.memory.iter().any(|memory| memory.mapped > 0);
        let error = match vm {
            None => gone("VM"),
            Some(vm) => {
                let resumed = if disks.iter().any(Option::is_none) {
                    Err(gone("block daemon"))
                } else if needs_view && view.is_none() {
                    Err(gone("memory view"))
                } else {
                    self.resume_adopted(record, &vm).await
                };
                match resumed {
                    Ok(network) => {
                        let (disks, manifest) =
                            (disks.into_iter().flatten().collect(), record.manifest.clone());
                        let instance = Instance::new(self, vm, disks, view, network, manifest);
                        return Ok(State::Running(Box::new(instance)));
                    }
                    Err(error) => {
                        vm.kill().await;
                        error
                    }
                }
            }
        };
        let Err(unsaved) = self.salvage(record, disks).await else { return Err(error) };
        let (why, unsaved) = (error_chain(&error), error_chain(&unsaved));
        Err(Error::NotFound(format!("{why}; its volumes may lack its last writes: {unsaved}")))
    }

    async fn resume_adopted(&self, record: &Record, vm: &Vm) -> Result<Attached> {
        self.steps("adopt").fails_at("begin")?;
        let namespace = Namespace::from_fd(vm.network()?);
        let network = self.network()?.attach(namespace, record.egress.policy()?)?;
        // The node may have died while a capture had the VM stopped, or its balloon was full.
        vm.switch().thaw();
        vm.resume().await?;
        vm.give_way(false);
        if record.manifest.machine.balloon {
            // A guest that has unloaded its driver has no balloon to empty.
            let _ = vm.balloon(0).await;
        }
        tracing::info!(sandbox = record.id, "adopted");
        Ok(network)
    }

    /// Keeps what a VM that is gone had flushed to its volumes. One that fails stops no other.
    async fn salvage(&self, record: &Record, mut disks: Vec<Option<Disk>>) -> Result<()> {
        let mut salvaged = Ok(());
        for volume in record.written_volumes().collect::<Vec<_>>() {
            let disk = disks[volume.drive + 1].take();
            let commit = async {
                let mut disk = disk.ok_or("the block daemon has lost it").step("find a disk")?;
                let mut drive = record.manifest.drives[volume.drive].clone();
                disk.seal().await?;
                drive.chain.layers = disk.layers();
                self.commit_volume(record, &volume.id, &drive).await
            };
            salvaged = salvaged.and(commit.await);
        }
        salvaged
    }
}

fn by_name<T>(items: Vec<T>, name: impl Fn(&T) -> &str) -> HashMap<String, T> {
    items.into_iter().map(|item| (name(&item).to_owned(), item)).collect()
}
