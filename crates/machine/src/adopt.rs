//! Takes over the VMs that an earlier run of the node left.
//!
//! A VM is adopted if its process, its disks and its memory view are all there. Whatever no record
//! names was part of a transition that never took effect, and is released.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use coppice_blockd::{Disk, View};
use coppice_model::{Context, Error, Record, Result};
use coppice_net::{Attached, Namespace};
use coppice_vmm::Vm;

use crate::hypervisor::{Adopted, Lost, PolicyOf};
use crate::launcher::Launcher;
use crate::microvm::MicroVm;
use crate::parts::disk_name;

pub(crate) async fn adopt_all(
    launcher: &Arc<Launcher>,
    running: &[Record],
    policy: PolicyOf<'_>,
) -> Result<Vec<Adopted>> {
    // Dropping a VM ends it and dropping a disk discards it, so an error must do neither.
    let vms = ManuallyDrop::new(Vm::adopt(&launcher.jailer)?);
    let (disks, views) = launcher.blockd.adopt().await?;
    let (mut disks, mut views) = (by_name(disks, Disk::name), by_name(views, View::name));
    let mut vms = by_name(ManuallyDrop::into_inner(vms), Vm::id);
    let mut adopted = Vec::new();
    for record in running {
        let name = record.vm().unwrap_or_default();
        let own = (0..=record.manifest.drives.len()).map(|n| disks.remove(&disk_name(name, n)));
        let (vm, view) = (vms.remove(name), views.remove(name));
        adopted.push(adopt(launcher, (record, policy), vm, own.collect(), view).await);
    }
    for vm in vms.into_values() {
        tracing::info!(vm = vm.id(), "ending a VM that no sandbox has");
        vm.kill().await;
    }
    Ok(adopted)
}

fn by_name<T>(items: Vec<T>, name: impl Fn(&T) -> &str) -> HashMap<String, T> {
    items.into_iter().map(|item| (name(&item).to_owned(), item)).collect()
}

async fn adopt(
    launcher: &Arc<Launcher>,
    (record, policy): (&Record, PolicyOf<'_>),
    vm: Option<Vm>,
    mut disks: Vec<Option<Disk>>,
    view: Option<View>,
) -> Adopted {
    let gone = |what: &str| Error::NotFound(format!("its {what} ended while the node was down"));
    let needs_view = record.manifest.memory.iter().any(|memory| memory.mapped > 0);
    let mut error = gone("VM");
    if let Some(vm) = vm {
        let resumed = if disks.iter().any(Option::is_none) {
            Err(gone("block daemon"))
        } else if needs_view && view.is_none() {
            Err(gone("memory view"))
        } else {
            resume(launcher, record, policy, &vm).await
        };
        match resumed {
            Ok(network) => {
                let disks = disks.into_iter().flatten().collect();
                let manifest = record.manifest.clone();
                return Ok(Box::new(MicroVm::new(launcher, vm, disks, view, network, manifest)));
            }
            Err(failure) => error = failure,
        }
        vm.kill().await;
    }
    let mut volumes = Vec::new();
    for index in record.written_volumes().map(|volume| volume.drive).collect::<Vec<_>>() {
        let (disk, mut drive) = (disks[index + 1].take(), record.manifest.drives[index].clone());
        let seal = async {
            let mut disk = disk.ok_or("the block daemon has lost it").step("find a disk")?;
            disk.seal().await?;
            drive.chain.layers = disk.layers();
            let pins = launcher.store.pin(&drive.chain.layers);
            Ok((drive, pins))
        };
        volumes.push(seal.await);
    }
    Err(Lost { error, volumes })
}

async fn resume(
    launcher: &Launcher,
    record: &Record,
    policy: PolicyOf<'_>,
    vm: &Vm,
) -> Result<Attached> {
    launcher.tasks.steps("adopt").fails_at("begin")?;
    let namespace = Namespace::from_fd(vm.network()?);
    let network = launcher.network()?.attach(namespace, policy(record)?)?;
    // The node may have died while a capture had the VM stopped, or its balloon was full.
    vm.switch().thaw();
    vm.resume().await?;
    vm.set_low_priority(false);
    if record.manifest.machine.balloon {
        // A guest that has unloaded its driver has no balloon to empty.
        let _ = vm.balloon(0).await;
    }
    tracing::info!(sandbox = record.id, "adopted");
    Ok(network)
}
