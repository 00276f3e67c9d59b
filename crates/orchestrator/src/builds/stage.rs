//! One stage of a build: its disk so far, and a VM on it once a step needs one.

use std::sync::Arc;

use coppice_protocol::control::Init;
use coppice_recipe::State;
use serde_json::json;

use crate::capture::Flush;
use crate::error::{Context, Result};
use crate::exec::Shell;
use crate::instance::Instance;
use crate::manifest::Manifest;
use crate::merge::Merged;
use crate::node::Node;
use crate::parts::Mode;
use crate::store::Snapshot;
use crate::{cache, ids};

pub(super) struct Stage {
    /// Without memory. So a step's result serves builds of any size, and holds no secret.
    pub(super) disk: Arc<Snapshot>,
    pub(super) state: State,
    /// What it began as, and the free space that it had then.
    pub(super) label: String,
    pub(super) disk_mib: u64,
    /// No step comes from the cache any more.
    pub(super) is_forced: bool,
    pub(super) vm: Option<(Instance, Shell)>,
}

impl Stage {
    /// A step's key holds the layers that it starts from, so redoing one outdates all later ones.
    pub(super) fn key(&self, work: serde_json::Value) -> String {
        cache::key(json!(["step", self.disk.manifest.disk.layers, work]))
    }

    /// Goes on from the result of an earlier build, if there is one.
    pub(super) async fn recall(&mut self, node: &Node, owner: &str, key: &str) -> Result<bool> {
        let found = if self.is_forced { None } else { node.recall(owner, key).await? };
        let Some(found) = found else { return Ok(false) };
        if found.manifest.disk.layers != self.disk.manifest.disk.layers {
            self.stop(node).await;
            self.disk = node.sized(&found, self.disk.manifest.machine);
        }
        Ok(true)
    }

    pub(super) async fn shell(&mut self, node: &Node) -> Result<Shell> {
        if let Some((_, shell)) = &self.vm {
            return Ok(shell.clone());
        }
        let (token, _room) = (ids::token(), node.room_to_build().await?);
        let identity = Init {
            sandbox_id: "build".into(),
            access_token: token.clone(),
            building: true,
            adds_no_user: !self.state.is_sdk,
            ..Init::default()
        };
        let network = node.namespace(Default::default());
        let instance = Instance::start(node, &self.disk, Mode::Boot, identity, network).await?;
        let shell = Shell { link: instance.link.clone(), token };
        self.vm = Some((instance, shell.clone()));
        Ok(shell)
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
    pub(super) async fn save(&mut self, node: &Arc<Node>, owner: &str, key: &str) -> Result<()> {
        if let Some((instance, _)) = &mut self.vm {
            instance.flush(Flush::Must).await?;
            instance.seal(node).await?;
            if instance.manifest.must_merge(node)
                && let Some(merge) = Merged::start(node, &instance.manifest, false)
            {
                let (merged, mut manifest) = (merge.await?, instance.manifest.clone());
                merged.apply(&mut manifest);
                instance.restack(node, &manifest).await?;
            }
            self.disk = node
                .store
                .snapshot(Manifest { memory: None, ..instance.manifest.clone() }, Arc::default());
        }
        node.remember(owner, key, &self.disk).await
    }

    pub(super) async fn stop(&mut self, node: &Node) {
        if let Some((instance, _)) = self.vm.take() {
            instance.end(node).await;
        }
    }
}
