//! What a sandbox has changed on its disk, and the part of that which another is to get.

use std::path::Path;
use std::sync::Arc;

use coppice_library::Differences;
use coppice_model::labels::Carry;
use coppice_model::{Error, Manifest, Result};
use coppice_protocol::diff::{Detail, Scope};
use coppice_store::Snapshot;

use super::Sandboxes;
use super::turns::as_turn;
use crate::request::{Command, Request};
use crate::services::Services;

impl Sandboxes {
    /// The disks of a sandbox of this node, a turn, a snapshot or a template.
    pub(super) async fn disk_of(&self, owner: &str, reference: &str) -> Result<Arc<Snapshot>> {
        if let Ok(record) = self.info(owner, reference) {
            let disk = self.ask(&record, Request::Disk).await;
            // If its VM ended meanwhile, that is the answer, with whose fault it was.
            if disk.is_err() {
                self.run(&record, Command::Wait).await?;
            }
            return disk;
        } else if let Some((id, number)) = as_turn(reference)? {
            return Ok(self.turn(owner, id, number).await?.1);
        }
        match self.library.templates.get(owner, reference).await {
            Err(Error::NotFound(_)) => Err(self.no_disk(owner, reference).await),
            found => Ok(found?.1),
        }
    }

    async fn no_disk(&self, owner: &str, reference: &str) -> Error {
        let Services { table, history, .. } = &*self.services;
        let has_ended =
            history.events(owner, reference, None).await.is_ok_and(|(it, _)| it.ended_at.is_some());
        match table.missing(owner, reference) {
            lost if table.verdict_on_lost(reference).is_some() => lost,
            Error::NotFound(_) if has_ended => Error::NotFound(format!(
                "sandbox {reference} has ended, and only its turns are left, if it kept any: name one as {reference}@N"
            )),
            Error::NotFound(why) => {
                Error::NotFound(format!("{why:.600}, and no snapshot or template has that name"))
            }
            moved => moved,
        }
    }

    /// How the root disk of `reference` differs from that of `from`, or else from what it started with.
    pub async fn changes(
        &self,
        owner: &str,
        (reference, from): (&str, Option<&str>),
        scope: Scope,
        detail: Detail,
    ) -> Result<Differences> {
        let mut steps = self.services.tasks.steps("changes");
        let from = match from {
            // It may be on another node of a cluster, which would not always be so.
            Some(from) if self.services.ownership.is_shared() && self.info(owner, from).is_ok() => {
                return Err(Error::Invalid(format!("compare with a snapshot or a turn of {from}")));
            }
            Some(from) => Some(self.disk_of(owner, from).await?),
            None => None,
        };
        let new = self.disk_of(owner, reference).await?;
        steps.lap("disk");
        let old = from.as_ref().map_or(new.manifest.origin(), |it| &it.manifest.disk.layers);
        self.library.diff(owner, [old, &new.manifest.disk.layers], scope, detail).await
    }

    /// What makes a sandbox that starts from `target` have the paths of `carry` as its source does.
    pub(super) async fn to_carry(
        &self,
        owner: &str,
        Carry { source, scope }: Carry,
        target: &Manifest,
    ) -> Result<Differences> {
        let mut steps = self.services.tasks.steps("carry");
        let source = self.disk_of(owner, &source).await?;
        steps.lap("disk");
        let exclusions = scope.exclusions().map_err(|error| Error::Invalid(error.to_string()))?;
        for mount in
            source.manifest.drives.iter().chain(&target.drives).map(|it| Path::new(&it.path))
        {
            if scope.contains(&exclusions, mount)
                || scope.paths.iter().any(|it| Path::new(it).starts_with(mount))
            {
                let mount = mount.display();
                return Err(Error::Invalid(format!(
                    "only files of the root disk are carried, and {mount} is a volume or a drive: \
                     exclude it, and mount it in the new sandbox"
                )));
            }
        }
        let disks = [&target.disk.layers[..], &source.manifest.disk.layers];
        self.library.diff(owner, disks, scope, Detail::Replica).await
    }
}
