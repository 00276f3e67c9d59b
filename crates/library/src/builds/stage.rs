//! One stage of a build: its disk so far, and a VM on it once a step needs one.

use std::sync::Arc;

use coppice_machine::{Command, Flush, Instance, Mode, Shell, Start, guest};
use coppice_model::{Context, Manifest, Result, ids};
use coppice_protocol::control::Init;
use coppice_recipe::State;
use coppice_store::Snapshot;
use serde_json::json;

use super::Builds;
use crate::cache;
use crate::network::Network;

const PREPARE: &str = include_str!("scripts/prepare.sh");
/// Where a VM shows its root disk, without what is mounted on it.
const ROOT: &str = "/dev/.coppice/root";
/// Where it has that disk as it was before the boot, as a read-only drive.
const UNBOOTED: &str = "/dev/.coppice/unbooted";
/// Changes when a step comes to give another result, so that earlier results are not used.
const STEP_FORMAT: u32 = 2;

pub(super) struct Stage {
    /// Without memory. So a step's result serves builds of any size, and holds no secret.
    pub(super) disk: Arc<Snapshot>,
    pub(super) state: State,
    /// What it began as, and the free space that it had then.
    pub(super) label: String,
    pub(super) disk_mib: u64,
    /// Of the image that it began as, if that is known.
    pub(super) image_digest: Option<String>,
    /// No step comes from the cache any more.
    pub(super) is_forced: bool,
    pub(super) network: Network,
    pub(super) vm: Option<(Box<dyn Instance>, Shell)>,
    /// Steps have run since the VM booted.
    pub(super) has_run: bool,
}

impl Stage {
    /// A stage that begins where this one has ended.
    pub(super) fn successor(&self) -> Self {
        Self {
            disk: self.disk.clone(),
            state: self.state.for_next_stage(),
            label: self.label.clone(),
            image_digest: self.image_digest.clone(),
            network: self.network.clone(),
            vm: None,
            has_run: false,
            ..*self
        }
    }

    /// A step's key holds the layers that it starts from, so redoing one outdates all later ones.
    pub(super) fn key(&self, work: serde_json::Value) -> String {
        cache::key(json!(["step", STEP_FORMAT, self.disk.manifest.disk.layers, work]))
    }

    /// Goes on from the result of an earlier build, if there is one.
    pub(super) async fn recall(&mut self, builds: &Builds, owner: &str, key: &str) -> Result<bool> {
        let found = if self.is_forced { None } else { builds.cache.recall(owner, key).await? };
        let Some(found) = found else { return Ok(false) };
        if found.manifest.disk.layers != self.disk.manifest.disk.layers {
            self.stop().await;
            self.disk = builds.store.to_boot(&found, self.disk.manifest.machine);
        }
        Ok(true)
    }

    pub(super) async fn shell(&mut self, builds: &Builds) -> Result<Shell> {
        if let Some((_, shell)) = &self.vm {
            return Ok(shell.clone());
        }
        let generic = builds.booter.generic_guest(&self.disk.manifest).await?;
        let (token, _room) = (ids::token(), builds.booter.room_to_build().await?);
        let mut drive = self.disk.manifest.as_drive(UNBOOTED.into(), true);
        // It is thrown away, so none of its layers is worth merging.
        drive.chain.base = drive.chain.layers.len();
        let manifest = Manifest { drives: vec![drive], ..self.disk.manifest.clone() };
        let identity = Init {
            sandbox_id: "build".into(),
            access_token: token.clone(),
            mounts: manifest.identity("", "").mounts,
            building: true,
            adds_no_user: !self.state.is_sdk,
            ..Init::default()
        };
        let disk = builds.booter.under(&generic, &manifest);
        let start = Start::new(&disk, Mode::Shared, identity, Some(self.network.policy.clone()));
        let instance = builds.booter.hypervisor.start(start).await?;
        let shell = Shell { link: instance.link().clone(), token };
        (self.vm, self.has_run) = (Some((instance, shell.clone())), false);
        let prepare = shell.output(Command::script(PREPARE, &[ROOT, UNBOOTED]));
        self.watch(async { prepare.await.step("prepare the build's VM") }).await?;
        Ok(shell)
    }

    /// Where its VM has the stage's files.
    pub(super) fn files(&self) -> &'static str {
        if self.has_run { ROOT } else { UNBOOTED }
    }

    /// Does `work` in the VM, unless that ends first.
    pub(super) async fn watch<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some((instance, _)) = &self.vm else { return work.await };
        tokio::select! {
            result = work => result,
            reason = instance.lost() => Err(reason).step("finish the step"),
        }
    }

    /// Seals what the VM has written, and caches the disk as the result of the step `key`.
    pub(super) async fn save(&mut self, builds: &Builds, owner: &str, key: &str) -> Result<()> {
        if let Some((instance, _)) = &mut self.vm {
            guest::flush(instance.link(), Flush::Must).await?;
            instance.seal().await?;
            if builds.store.must_merge(instance.manifest())
                && let Some(merge) = builds.store.merge(instance.manifest(), false)
            {
                let (merged, mut manifest) = (merge.await?, instance.manifest().clone());
                merged.apply(&mut manifest);
                instance.restack(&manifest).await?;
            }
            let disk = Manifest { memory: None, drives: Vec::new(), ..instance.manifest().clone() };
            (self.disk, self.has_run) = (builds.store.snapshot(disk, Arc::default()), true);
        }
        builds.cache.remember(owner, key, &self.disk).await
    }

    pub(super) async fn stop(&mut self) {
        if let Some((instance, _)) = self.vm.take() {
            instance.end().await;
        }
    }
}
