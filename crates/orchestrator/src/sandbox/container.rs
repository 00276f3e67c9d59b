//! A container's part of its task: it records what envd says of the main process, pauses the sandbox
//! with only its disk soon after that has ended, and starts it from the disk again.
//!
//! The VM lingers for a moment, because most clients go on to read the logs or remove the container.

use std::sync::Arc;
use std::time::Duration;

use coppice_library::Hold;
use coppice_machine::{Flush, Keep};
use coppice_model::{Error, Page, Record, Result, Selection, State, Transition, clock};
use coppice_protocol::api::VolumeMount;
use coppice_protocol::container::{Phase, Status};
use coppice_protocol::records::EndReason;
use coppice_store::{Exclusive, Snapshot};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::Sandbox;
use crate::admission::Grant;
use crate::request::Resume;
use crate::services::{Launch, Services};

const LINGER: Duration = Duration::from_secs(2);
/// For one that has been woken for its first start, or that has other commands running.
const LONG_LINGER: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(25);
/// How long a start waits for a container that has ended to let go of a volume.
const VOLUME_PATIENCE: Duration = Duration::from_secs(45);

/// Makes the record of a container that has lost its memory say so. It lets go of its volumes.
pub(super) fn mark_stopped(record: &mut Record) {
    let Some(container) = &mut record.container else { return };
    container.status.lose_process(clock::now());
    if !container.volumes.is_empty() {
        record.volumes.clear();
        record.manifest.drives.clear();
    }
}

impl Sandbox {
    /// Whether it is a container that counts as running, and has no main process.
    pub(super) fn is_lingering(&self) -> bool {
        !self.record.is_paused() && self.record.status().is_some_and(|status| !status.is_alive())
    }

    fn is_spent(&self) -> bool {
        let container = self.record.container.as_ref();
        container.is_some_and(|it| it.config.auto_remove && it.status.exits > 0)
    }

    fn linger(&self) -> Duration {
        match self.record.status() {
            _ if self.is_spent() => Duration::ZERO,
            Some(Status { phase: Phase::Created, exits: 0, .. }) => LONG_LINGER,
            _ => LINGER,
        }
    }

    /// Starts the time for which it may linger anew.
    pub(super) fn reset_linger(&mut self) {
        self.stop_at = Instant::now() + self.linger();
    }

    pub(super) async fn note_status(&mut self, status: Status) -> Result<()> {
        let is_news = self.record.status().is_some_and(|known| status.version > known.version);
        if !is_news || self.record.is_stopped() {
            return Ok(());
        }
        let mut record = Record::clone(&self.record);
        record.container.iter_mut().for_each(|container| container.status = status.clone());
        // The guest is not asked again, so it holds even if the catalog cannot take it now.
        self.replace_record(record);
        self.reset_linger();
        let written = self.confirm().await;
        if !matches!(self.state, State::Gone) {
            self.publish();
        }
        written
    }

    /// Stops or removes a lingering container, unless a client is still reading from it.
    pub(super) async fn end_linger(&mut self) -> Result<()> {
        self.stop_at = Instant::now() + LONG_LINGER;
        let link = self.state.vm().map(|vm| vm.link().clone());
        let closed = link.as_ref().map(|link| link.close_if_unused(self.linger()));
        if let Some(None) = closed {
            self.stop_at = Instant::now() + (self.linger() / 4).max(POLL);
            return Ok(());
        }
        if self.is_spent() {
            return self.end(EndReason::Exited, None).await;
        }
        // Someone has run a command in it as in any sandbox, and left that running.
        if let Some(link) = &link
            && !Self::is_at_rest(link).await
        {
            return Ok(());
        }
        // It may have been started, and a keep-alive is at rest too.
        if let Some(status) = self.watch.next_status().now_or_never() {
            return self.note_status(*status).await;
        }
        self.pause(Keep::Disk, if link.is_some() { Flush::No } else { Flush::Must }).await
    }

    /// Starts a stopped container's disk as an image's is started, with its volumes as they are now.
    pub(super) async fn resume_container(
        &mut self,
        mut record: Record,
        resume: Resume,
        mut grant: Grant,
    ) -> Result<()> {
        let services = self.services.clone();
        let (start, spec) =
            services.library.container_to_start(&record.owner, &record.manifest).await?;
        let (holds, _disks) =
            mount_volumes(&services, &mut record, resume.is_visit, &mut grant.locks).await?;
        let mut manifest = start.manifest.clone();
        manifest.drives.clone_from(&record.manifest.drives);
        let snapshot = services.store.snapshot(manifest, start.state.clone());
        let launch =
            Launch { is_fresh: true, ..Launch::new(&snapshot, spec.mode(), Some(resume.timeout)) };
        let warm = services.take_warm(spec, &launch, &record).await?;
        warm.iter()
            .for_each(|it| tracing::info!(sandbox = record.id, vm = it.id, "takes a warm VM"));
        self.restore(Transition::Resume, record, Launch { warm, ..launch }, grant).await?;
        services.table.keep_holds(&self.record.id, holds);
        Ok(())
    }
}

/// Adds a container's volumes to its record. Hold `locks` and the disks until that is saved.
async fn mount_volumes(
    services: &Services,
    record: &mut Record,
    only_copies: bool,
    locks: &mut Vec<Exclusive>,
) -> Result<(Vec<Hold>, Vec<Arc<Snapshot>>)> {
    let wanted = record.container.as_ref().map(|it| it.volumes.clone()).unwrap_or_default();
    let (volumes, mut holds, mut disks) = (&services.library.volumes, Vec::new(), Vec::new());
    // In one order, so that two containers cannot wait for each other.
    let mut by_name = if only_copies { Vec::new() } else { wanted.clone() };
    by_name.sort_by(|a, b| a.name.cmp(&b.name));
    by_name.dedup_by(|a, b| a.name == b.name);
    for mount in by_name {
        let id = volumes.named(&record.owner, &mount.name).await?.id;
        locks.push(services.store.exclusive(format!("mounts of {id}")).await?);
        await_volume(services, record, &id, &mount).await?;
    }
    for VolumeMount { name, path, read_only } in wanted {
        let read_only = read_only || only_copies;
        let (disk, claim) = volumes.mount(record, &name, !read_only).await?;
        record.manifest.drives.push(disk.manifest.as_drive(path, read_only));
        disks.push(disk);
        if let Some((hold, lock)) = claim {
            holds.push(hold);
            locks.push(lock);
        }
    }
    if only_copies {
        record.volumes.clear();
    }
    Ok((holds, disks))
}

/// Containers expect to see each other's writes at once, which a volume cannot give them. So one
/// that is written has no other container.
async fn await_volume(
    services: &Services,
    own: &Record,
    id: &str,
    mount: &VolumeMount,
) -> Result<()> {
    let wanted = Selection { mounts: Some(id.into()), ..Selection::all_of(&own.owner) };
    let deadline = Instant::now() + VOLUME_PATIENCE;
    loop {
        let mut others = services.select(&wanted, Page::ALL).await?;
        others.retain(|it| !mount.read_only || it.written_volumes().any(|volume| volume.id == id));
        let is_alive = |it: &&Arc<Record>| it.status().is_some_and(Status::is_alive);
        match others.iter().find(is_alive).or(others.first().filter(|_| Instant::now() > deadline))
        {
            None if others.is_empty() => return Ok(()),
            None => sleep(4 * POLL).await,
            Some(other) => {
                return Err(Error::Conflict(format!(
                    "the container {} has the volume `{}`. Containers that run at the same time \
                     can share a volume only if all of them mount it read-only",
                    other.name().unwrap_or(&other.id),
                    mount.name
                )));
            }
        }
    }
}
