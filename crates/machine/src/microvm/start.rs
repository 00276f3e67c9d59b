//! The one way to start a VM from a snapshot.

use std::sync::Arc;
use std::time::Duration;

use coppice_model::{Context, Error, Memory, Result};
use coppice_protocol::control::Init;
use coppice_store::{Recording, Snapshot};
use coppice_tasks::Steps;
use coppice_vmm::Vm;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;

use super::MicroVm;
use crate::guest;
use crate::instance::{Instance, Mode};
use crate::launcher::Launcher;
use crate::parts::{Parts, VmSlot, Vmm};

/// How long envd may take to answer: less than the SDKs wait, except for a boot under emulation.
const RESTORE_LIMIT: Duration = Duration::from_secs(45);
const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// A restored guest that has not answered after this long no longer holds up other starts.
const RESTORE_TURN: Duration = Duration::from_secs(3);

/// A start that failed.
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// The guest ran, so the cause is in the snapshot and not in the slot that it was given.
    pub(crate) has_run: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, has_run: false }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl MicroVm {
    /// Starts a VM, and returns once envd has taken `identity`.
    pub(crate) async fn start(
        launcher: &Arc<Launcher>,
        snapshot: &Snapshot,
        mode: Mode,
        identity: Init,
        slot: BoxFuture<'_, Result<VmSlot>>,
    ) -> std::result::Result<Self, Failure> {
        let (Launcher { store, tasks, host, .. }, saved) = (&**launcher, mode.memory_of(snapshot));
        if let Some(Memory { runtime, .. }) = saved
            && let Some(reason) = host.misfit(runtime)
        {
            return Err(Error::Misfit { reason, needs: runtime.clone() }.into());
        }
        let mut steps = tasks.steps(mode.operation(snapshot));
        // Before the turn, so that a start that waits for the repository holds up no other.

        let recording = store.prepare(&snapshot.manifest, saved, mode.learning()).await?;
        steps.lap("layers");
        // More starts at once would only make each slower. Boots take seconds, so they have a line
        // of their own.
        let (line, most, limit, longest_turn) = match saved {
            Some(_) => ("restores", tasks.cores * 4, RESTORE_LIMIT, RESTORE_TURN),
            None => ("boots", tasks.cores, BOOT_LIMIT, BOOT_LIMIT),
        };
        let turn = tasks.locks.turn(line.into(), most).await;
        steps.lap("turn");
        let slot = slot.await?;
        steps.done("network")?;
        let parts =
            Parts::gather(launcher, &identity.sandbox_id, snapshot, mode, slot, &mut steps).await?;

        let mut has_run = false;
        let run = async {
            let mut vm = Self::launch(launcher, parts, &mut steps).await?;

            has_run = true;
            let events = {
                let mut greeting = std::pin::pin!(vm.greet(identity, limit));
                let early = tokio::time::timeout(longest_turn, &mut greeting).await;
                drop(turn);
                match early {
                    Ok(answer) => answer?,
                    Err(_) => greeting.await?,
                }
            };
            vm.events = Some(events);
            recording.into_iter().for_each(Recording::finish_later);
            steps.done("envd").map(|()| vm)
        };
        let error = match run.await {
            Ok(vm) => return Ok(vm),
            Err(error) => error,
        };
        // A VM that reads a damaged block only sees an I/O error, so look for that cause. A layer
        // is read for this once, and again only if its file changes.
        if !matches!(error, Error::Invalid(_)) {
            let _turn = store.turn_to_read_all().await;
            let verified = store.verify(snapshot.manifest.layers()).await;
            verified.map_err(|error| Failure { error, has_run: true })?;
        }
        Err(Failure { error, has_run })
    }

    pub(super) async fn launch(
        launcher: &Arc<Launcher>,
        parts: Parts,
        steps: &mut Steps,
    ) -> Result<Self> {
        let Parts { vmm, start, disks, view, network, manifest } = parts;
        let vm = match vmm {
            Vmm::Waiting(vmm) => vmm.start(start, || steps.lap("jail")).await?,
            Vmm::New(launch) => Vm::launch(launch, start, || steps.lap("jail")).await?,
        };
        if view.is_some() {
            let sizes: Vec<_> = manifest.drives.iter().map(|drive| drive.bytes).collect();
            vm.announce(sizes.into_iter()).await?;
        }
        steps.done("vm")?;
        Ok(Self::new(launcher, vm, disks, view, network, manifest))
    }

    /// Gives a guest that runs another identity.
    pub async fn rename(&mut self, identity: Init) -> Result<()> {
        self.events = Some(self.greet(identity, RESTORE_LIMIT).await?);
        Ok(())
    }

    async fn greet(&self, identity: Init, limit: Duration) -> Result<Incoming> {
        let init = tokio::time::timeout(limit, guest::init(&*self.network.namespace, identity));
        tokio::select! {
            answer = init => match answer {
                Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidInput => {
                    Err(Error::Invalid(error.to_string()))
                }
                Ok(answer) => answer.step("initialise the guest"),
                Err(_) if self.view.is_some() => Err(Error::Unresponsive),
                Err(late) => Err(late).step("reach envd in the booting guest"),
            },
            reason = self.lost() => Err(reason).step("start the guest"),
        }
    }
}
