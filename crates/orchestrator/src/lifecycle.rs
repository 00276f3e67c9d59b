//! The operations on sandboxes that a node offers.

use std::sync::Arc;

use coppice_protocol::error_chain;
use coppice_protocol::records::EndReason;

use crate::capture::{Flush, Keep};
use crate::create::Wanted;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::record::{Egress, Record};
use crate::table::Status;
use crate::templates::{Reference, Template};
use crate::usage::Visit;

#[derive(Default)]
pub struct Resume {
    pub size: Wanted,
    pub timeout: u32,
    pub reboot: bool,
    pub auto_pause: Option<bool>,
}

impl Node {
    /// Keeps a sandbox's present state as a template, durably.
    pub async fn snapshot(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        name: Option<&str>,
        memory: bool,
    ) -> Result<Template> {
        let source = self.table.owned(owner, id)?;
        self.ensure_disk_room()?;
        let name = name.map(|name| Reference::for_new(owner, name)).transpose()?;
        self.detached(|node| async move {
            let (keep, flush) =
                (Keep::memory_if(memory), if memory { Flush::Try } else { Flush::Must });
            let mut steps = node.steps("snapshot");
            let (record, snapshot) =
                source.ask(&node, move |s| Box::pin(s.checkpoint(keep, flush))).await?;
            steps.lap("capture");
            let mut manifest = snapshot.manifest.clone();
            manifest.defaults.env.extend(record.env.clone());
            let snapshot = node.store.snapshot(manifest, snapshot.state.clone());
            node.keep_snapshot(&record, name, &snapshot).await.inspect(|_| steps.lap("keep"))
        })
        .await
    }

    /// Puts a sandbox back at a snapshot, under its own identity.
    pub async fn rollback(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        snapshot: &str,
        reboot: bool,
    ) -> Result<Arc<Record>> {
        let status = self.table.owned(owner, id)?;
        let (_, snapshot) = self.runnable(owner, snapshot).await?;
        let _room = match status.record.is_paused() {
            true => Some(self.room_to_resume(owner).await?),
            false => None,
        };
        status.ask(self, move |s| Box::pin(s.rollback(snapshot, reboot))).await
    }

    /// Resumes a sandbox, or lengthens its life. Says whether it was resumed.
    pub async fn connect(
        &self,
        owner: &str,
        id: &str,
        resume: Resume,
    ) -> Result<(Arc<Record>, bool)> {
        let status = self.table.owned(owner, id)?;
        let mut steps = self.steps("resume");
        let _room = match status.record.is_paused() {
            true => Some(self.room_to_resume(owner).await.inspect(|_| steps.lap("queue"))?),
            false => None,
        };
        status.ask(self, |s| Box::pin(s.connect(resume))).await
    }

    /// In a cluster it answers only once the pause would outlive this node.
    pub async fn pause(
        &self,
        owner: &str,
        id: &str,
        memory: bool,
        only_healthy: bool,
    ) -> Result<()> {
        let status = self.table.owned(owner, id)?;
        let pause = async {
            if only_healthy {
                status.ask(self, |s| Box::pin(s.check_health())).await?;
            }
            let flush = if memory { Flush::Try } else { Flush::Must };
            status.ask(self, move |s| Box::pin(s.pause(Keep::memory_if(memory), flush))).await
        };
        let paused = pause.await;
        // The SDKs repeat a pause after a 503, and take "it is paused already" for success.
        if matches!(paused, Ok(()) | Err(Error::Conflict(_)))
            && let Some((node, _)) = self.cluster()
            && let Some(status) = self.table.get(id).filter(|it| it.record.is_paused())
        {
            let only_here = |error: Error| {
                let why = error_chain(&error);
                Error::Unavailable(format!("sandbox {id} is paused on the node {node} only: {why}"))
            };
            let layers = status.record.manifest.layers();
            let _pins = self.store.pin(&layers);
            self.store.copy_from_registries(&layers).await.map_err(only_here)?;
            let unsent = self.store.catalog.without_copy(&layers).await;
            if !unsent.map_err(|error| only_here(error.into()))?.is_empty() {
                return self.store.publish(layers).await.map_err(only_here);
            }
        }
        paused
    }

    pub async fn set_timeout(&self, owner: &str, id: &str, seconds: u32) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, move |s| Box::pin(s.set_timeout(seconds))).await
    }

    pub async fn set_retention(&self, owner: &str, id: &str, seconds: Option<u64>) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, move |s| Box::pin(s.set_retention(seconds))).await
    }

    pub async fn set_egress(&self, owner: &str, id: &str, egress: Egress) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, |s| Box::pin(s.set_egress(egress))).await
    }

    /// Lengthens a running sandbox's life.
    pub async fn refresh(&self, owner: &str, id: &str, seconds: u32) -> Result<()> {
        self.table.owned(owner, id)?.ask(self, move |s| Box::pin(s.refresh(seconds))).await
    }

    pub async fn kill(&self, owner: &str, id: &str) -> Result<()> {
        match self.table.owned(owner, id) {
            Ok(status) => status.ask(self, |s| Box::pin(s.end(EndReason::Killed, None))).await,
            Err(missing) => self.kill_forsaken(owner, id).await?.then_some(()).ok_or(missing),
        }
    }

    pub fn info(&self, owner: &str, id: &str) -> Result<Arc<Record>> {
        Ok(self.table.owned(owner, id)?.record)
    }

    /// Every sandbox of this node, newest first.
    pub fn records(&self) -> Vec<Arc<Record>> {
        self.table.list(false, None, usize::MAX, |_| true)
    }

    /// How many sandboxes this node has recorded as lost since it started.
    pub fn lost_sandboxes(&self) -> u64 {
        self.table.lost_count()
    }

    /// Why there is no [`Self::status`] of a sandbox.
    pub fn absence(&self, id: &str) -> crate::Error {
        self.table.missing("", id)
    }

    /// Any owner's sandbox, for the proxy, which goes by tokens.
    pub fn status(&self, id: &str) -> Option<Status> {
        self.table.get(id)
    }

    /// The link for a proxied request. It waits out a change of state, wakes a hibernated sandbox,
    /// and resumes one that asked for that. `None` if the sandbox stays paused.
    pub async fn reach(&self, status: &Status) -> Result<Option<Visit>> {
        match status.link.as_ref().and_then(|link| link.visit()) {
            Some(visit) => Ok(Some(visit)),
            None => status.ask(self, |s| Box::pin(s.wake())).await,
        }
    }
}
