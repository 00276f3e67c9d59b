//! Pause, resume, snapshot, rollback and kill.

use std::sync::Arc;
use std::time::Duration;

use coppice_library::{Made, Template};
use coppice_machine::{Flush, Keep, Visit};
use coppice_model::{Error, Record, Reference, Result};
use coppice_protocol::error_chain;
use coppice_protocol::records::{EndReason, Event};
use coppice_store::Snapshot;
use tokio::time::Instant;

use super::Sandboxes;
use super::turns::as_turn;
use crate::admission::{Grant, Purpose};
use crate::request::{Command, Reply, Request, Resume, Started};
use crate::sandbox::RESUMED_SECONDS;
use crate::services::Services;
use crate::table::Status;

impl Sandboxes {
    /// Has the task of one of an owner's sandboxes carry out `command`.
    pub async fn command(&self, owner: &str, id: &str, command: Command) -> Result<()> {
        self.run(&*self.info(owner, id)?, command).await
    }

    /// Makes a snapshot of a sandbox, which runs on. Nothing is synced.
    pub async fn capture(
        &self,
        sandbox: &Record,
        (keep, flush): (Keep, Flush),
        is_for_clones: bool,
    ) -> Result<(Arc<Record>, Arc<Snapshot>)> {
        self.ask(sandbox, |reply| Request::Capture { keep, flush, is_for_clones, reply }).await
    }

    /// Keeps a sandbox's present state as a template, durably.
    pub async fn snapshot(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        name: Option<&str>,
        memory: bool,
    ) -> Result<Template> {
        let source = self.info(owner, id)?;
        self.services.capacity.ensure_disk_room()?;
        let name = name.map(|name| Reference::for_new(owner, name)).transpose()?;
        let snapshot = |this: Arc<Self>| async move {
            let mut steps = this.services.tasks.steps("snapshot");
            let (record, snapshot) = this.capture(&source, saving(memory), true).await?;
            steps.lap("capture");
            let mut manifest = snapshot.manifest.clone();
            let defaults = Arc::make_mut(&mut manifest.defaults);
            defaults.env.extend(record.env.clone());
            defaults.extension_params.clone_from(&record.extension_params);
            if record.container.is_some() {
                let identity = record.identity(&snapshot.manifest);
                (defaults.user, defaults.workdir) = (identity.user, identity.workdir);
            }
            let snapshot = this.services.store.snapshot(manifest, snapshot.state.clone());
            let made = Made::FromSandbox(record.id.clone());
            let kept = this.library.templates.keep(&record.owner, name, made, &snapshot).await;
            kept.inspect(|_| steps.lap("keep"))
        };
        self.services.tasks.detached(self, snapshot).await
    }

    /// Puts a sandbox back at a snapshot or a turn, under its own identity.
    pub async fn rollback(
        &self,
        owner: &str,
        id: &str,
        snapshot: &str,
        reboot: bool,
    ) -> Result<Arc<Record>> {
        let mut replayed = None;
        self.info(owner, id)?;
        let (to, turn) = match as_turn(snapshot)? {
            Some((of, number)) => {
                let (then, to) = self.turn(owner, of, number).await?;
                replayed = Some(then.tally.lock().replayed.clone());
                // It may become the checkpoint, which must be in the repository.
                self.services.store.publish(to.manifest.layers()).await?;
                (to, (of == id).then_some(number))
            }
            None => (self.library.booter.runnable(owner, snapshot).await?.1, None),
        };
        let request =
            |grant, reply| Request::RollBack { to: to.clone(), turn, reboot, grant, reply };
        let (record, _) =
            self.ask_to_run((owner, id), Purpose::Resume(Instant::now()), &request).await?;
        if let Some(replayed) = replayed {
            record.tally.lock().replayed = replayed;
        }
        Ok(record)
    }

    /// Resumes a sandbox, or lengthens its life. Says whether it was resumed.
    pub async fn connect(
        &self,
        owner: &str,
        id: &str,
        resume: Resume,
    ) -> Result<(Arc<Record>, bool)> {
        let request = |grant, reply| Request::Connect(resume, grant, reply);
        self.ask_to_run((owner, id), Purpose::Resume(Instant::now()), &request).await
    }

    /// Sends a request that resumes a sandbox if that is paused. Its admission is waited for here,
    /// where it holds up no other request to the sandbox, and ends if the client goes away.
    async fn ask_to_run(
        &self,
        (owner, id): (&str, &str),
        purpose: Purpose,
        request: &(dyn Fn(Option<Grant>, Reply<Started>) -> Request + Sync),
    ) -> Result<(Arc<Record>, bool)> {
        let Services { admission, tasks, .. } = &*self.services;
        loop {
            let (record, mut grant) = (self.info(owner, id)?, None);
            if record.is_paused() {
                let mut steps = tasks.steps("resume");
                // Two resumes at once would count one sandbox twice against its quota.
                let alone = tasks.locks.lock(format!("resume {id}")).await;
                if !self.info(owner, id)?.is_paused() {
                    continue;
                }
                match admission.admit((owner, id), purpose, None).await {
                    // Clients wait for a place in the quota, so one whose request is wrong in any
                    // case is told that instead.
                    Err(refusal @ Error::Limited(_)) => {
                        return self.ask(&record, |it| request(None, it)).await?.ok_or(refusal);
                    }
                    granted => grant.insert(granted?).locks.push(Box::new(alone)),
                }
                steps.lap("queue");
            }
            if let Some(started) = self.ask(&record, |reply| request(grant, reply)).await? {
                self.wake_peers(&started.0).await;
                return Ok(started);
            }
        }
    }

    /// The link for a proxied request. It waits out a change of state, wakes a hibernated sandbox,
    /// and resumes one that asked for that. `None` if the sandbox stays paused.
    pub async fn reach(&self, status: &Status) -> Result<Option<Visit>> {
        if let Some(visit) = status.link.as_ref().and_then(|link| link.visit()) {
            return Ok(Some(visit));
        }
        // Boxed, so that the usual request does not carry the room for a resume.
        Box::pin(self.wake(&status.record)).await
    }

    async fn wake(&self, record: &Record) -> Result<Option<Visit>> {
        let (owner, id) = (&*record.owner, &*record.id);
        // Anyone can send to a public port, and that must not cost a read of the catalog.
        let is_parked = self.services.table.is_parked(id);
        let visit = if is_parked { None } else { self.ask(record, Request::Visit).await? };
        if visit.is_some() || !self.info(owner, id)?.resumes_by_itself() {
            return Ok(visit);
        }
        // If another request has resumed it meanwhile, its lifetime stays as that one set it.
        let request = |grant: Option<Grant>, reply| {
            let timeout = if grant.is_some() { RESUMED_SECONDS } else { 0 };
            Request::Connect(Resume { timeout, is_visit: true, ..Resume::default() }, grant, reply)
        };
        self.ask_to_run((owner, id), Purpose::AutoResume, &request).await?;
        self.ask(record, Request::Visit).await
    }

    /// In a cluster it answers only once the pause would outlive this node.
    pub async fn pause(
        &self,
        owner: &str,
        id: &str,
        memory: bool,
        only_healthy: bool,
    ) -> Result<()> {
        let (record, (keep, flush)) = (self.info(owner, id)?, saving(memory));
        let pause = async {
            if only_healthy {
                self.run(&record, Command::CheckHealth).await?;
            }
            self.run(&record, Command::Pause(keep, flush)).await
        };
        let paused = pause.await;
        // The SDKs repeat a pause after a 503, and take "it is paused already" for success.
        if matches!(paused, Ok(()) | Err(Error::Conflict(_)))
            && let Some(node) = self.services.ownership.node_name()
            && let Some(record) = self.info(owner, id).ok().filter(|record| record.is_paused())
        {
            let only_here = |error: Error| {
                let why = error_chain(&error);
                Error::Unavailable(format!("sandbox {id} is paused on the node {node} only: {why}"))
            };
            if self.upload(&record).await.map_err(only_here)? {
                return Ok(());
            }
        }
        paused
    }

    /// Puts all of a saved sandbox into the repository, and says whether any of its own was missing.
    async fn upload(&self, record: &Record) -> Result<bool> {
        let (store, layers) = (&self.services.store, record.manifest.layers());
        let _pins = store.pin(&layers);
        store.copy_from_registries(&layers).await?;
        if store.catalog.without_copy(&layers).await?.is_empty() {
            return Ok(false);
        }
        store.publish(layers).await.map(|()| true)
    }

    /// Ends a sandbox's VM if it has had no request for `unused` and has no process. Says if it did.
    pub async fn hibernate(&self, sandbox: &Record, unused: Duration) -> Result<bool> {
        self.ask(sandbox, |reply| Request::Hibernate(unused, reply)).await
    }

    /// Puts all of a sandbox in the repository, and lets go of it for another node to take. Says
    /// whether it counts as running.
    pub async fn hand_over(&self, sandbox: &Record, only_paused: bool) -> Result<bool> {
        self.ask(sandbox, |reply| Request::HandOver { only_paused, reply }).await
    }

    pub async fn kill(&self, owner: &str, id: &str) -> Result<()> {
        let missing = match self.info(owner, id) {
            Ok(record) => return self.run(&record, Command::Kill).await,
            Err(missing) => missing,
        };
        let orphan = self.services.ownership.remove_orphan(owner, id).await?.ok_or(missing)?;
        self.services
            .history
            .mark(&orphan, Event::Ended { reason: EndReason::Killed, detail: None });
        Ok(())
    }
}

/// How a pause or a snapshot saves a sandbox. Without memory, unflushed files would be lost.
fn saving(memory: bool) -> (Keep, Flush) {
    (Keep::memory_if(memory), if memory { Flush::Try } else { Flush::Must })
}
