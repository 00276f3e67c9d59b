//! Boots a disk once and captures it, so that every sandbox is a restore.

use std::sync::Arc;
use std::time::Duration;

use coppice_net::{Attached, Policy};
use coppice_protocol::envd::process::Output;
use coppice_recipe::Startup;
use coppice_vmm::EngineKind;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Build, Image, Origin, Pinned, Reference, Template};
use crate::capture::{Flush, Keep, Then};
use crate::error::{Context, Error, Result};
use crate::exec::{Command, Shell};
use crate::host::Host;
use crate::instance::Instance;
use crate::manifest::Runtime;
use crate::node::Node;
use crate::parts::Mode;
use crate::store::Snapshot;
use crate::{guest, ids};

/// A guest reports its free pages two seconds after it frees them. Captured sooner, every
/// sandbox would do that work again.
const FREE_PAGE_REPORT: Duration = Duration::from_millis(2500);
const WARM_UP_LIMIT: Duration = Duration::from_secs(60);
const READY_INTERVAL: Duration = Duration::from_millis(500);
const READY_LIMIT: Duration = Duration::from_secs(600);
/// What a start command gets if nothing tells when it is ready.
const START_TIME: Duration = Duration::from_secs(20);

/// Takes the output of a start command.
pub(crate) type Log<'a> = &'a (dyn Fn(&[u8]) + Sync);

type IsStale = fn(&Host, &Runtime) -> bool;

impl Build {
    /// What to boot again, if there is that and the saved memory will not do.
    fn image_if(&self, host: &Host, is_stale: IsStale) -> Option<Image> {
        let memory = self.manifest.memory.as_ref()?;
        self.image.as_ref().filter(|_| is_stale(host, &memory.runtime)).cloned()
    }
}

impl Node {
    /// A template to start from. One that came from an image or a build has no state worth
    /// keeping, so if its memory does not fit this host it is booted again.
    pub async fn runnable(self: &Arc<Self>, owner: &str, reference: &str) -> Result<Pinned> {
        let is_stale: IsStale = |host, saved| {
            host.misfit(saved).is_some() || saved.cpu.baseline != host.runtime.cpu.baseline
        };
        let (template, snapshot) = self.template_to_start(owner, reference).await?;
        let Some(image) = template.record.image_if(&self.host, is_stale) else {
            return Ok((template, snapshot));
        };
        if self.store.member.is_none() {
            // The boot may take longer than a client waits, and its retry must not start over.
            let (owner, reference) = (owner.to_owned(), reference.to_owned());
            let boot = |node: Arc<Self>| async move {
                node.until_closing(node.boot_again_if(&owner, &reference, is_stale)).await
            };
            return self.detached(boot).await;
        }
        // Other nodes may be unlike this one, so the template stays as it is.
        let (node, stale) = (self.clone(), template.clone());
        let boot = async move {
            let _pins = snapshot;
            node.boot(&*node.unbooted(&stale, None).await?, &image.startup, &|_| {}).await
        };
        let key = self.boot_key(json!(["again", template.record.id]));
        let booted = self.cached(&template.key.owner, key, boot).await?;
        Ok((template, booted))
    }

    /// Boots a template from an image again, unless it has today's kernel, guest tools and VMM.
    pub async fn renew(&self, owner: &str, reference: &str) -> Result<()> {
        self.boot_again_if(owner, reference, |host, saved| !host.is_current(saved)).await.map(drop)
    }

    async fn boot_again_if(
        &self,
        owner: &str,
        reference: &str,
        is_stale: IsStale,
    ) -> Result<Pinned> {
        let stale = |template: &Template| template.record.image_if(&self.host, is_stale);
        let found = self.template(owner, reference).await?;
        if stale(&found.0).is_none() {
            return Ok(found);
        }
        // Those who wait here find that the first has done the work.
        let _alone = self.store.exclusive(format!("boot {}", found.0.key.id)).await?;
        let (template, snapshot) = self.template(owner, reference).await?;
        let Some(image) = stale(&template) else { return Ok((template, snapshot)) };
        tracing::info!(template = reference, "booting a template again for this host");
        let disk = self.unbooted(&template, None).await?;
        let booted = self.boot(&disk, &image.startup, &|_| {}).await?;
        let Template { key, record, .. } = template;
        let name = key.name.map(|name| Reference { name, tag: Some(key.tag) });
        let origin = Origin::Image { image: image.into(), id: record.id, is_again: true };
        Ok((self.keep(&key.owner, name, origin, &booted).await?, booted))
    }

    /// Boots a disk, and captures it ready for its first command.
    pub(crate) async fn boot(
        &self,
        disk: &Snapshot,
        startup: &Startup,
        log: Log<'_>,
    ) -> Result<Arc<Snapshot>> {
        let (token, _room) = (ids::token(), self.room_to_build().await?);
        let mut identity = guest::identity("template", &token, &disk.manifest);
        identity.adds_no_user = startup.adds_no_user;
        let network = async {
            match self.network.is_some() && !startup.runs_nothing() {
                true => self.namespace(Policy::default()).await,
                false => Ok(Attached::isolated().await?),
            }
        };
        let mut instance = Instance::start(self, disk, Mode::Boot, identity, network).await?;
        let shell = Shell { link: instance.link.clone(), token };
        tokio::select! {
            started = start_up(&shell, startup, log) => started?,
            reason = instance.lost() => return Err(reason).step("run the start command"),
        }

        // What a shell reads and envd touches is then in memory that all sandboxes share. An
        // image whose shell fails still makes a template: its users will see why.
        let _ = timeout(WARM_UP_LIMIT, shell.warm_up()).await;
        guest::prepare_clone(&instance.link).await;
        instance.flush(Flush::Must).await?;
        if self.host.engine() == EngineKind::Firecracker {
            sleep(FREE_PAGE_REPORT).await;
        }
        let captured = instance.capture(self, Keep::Everything, Then::StayStopped).await?;
        instance.end(self).await;

        let mut manifest = captured.manifest.clone();
        manifest.disk.base = manifest.disk.layers.len();
        if let Some(memory) = &mut manifest.memory {
            (memory.chain.base, memory.mapped) =
                (memory.chain.layers.len(), memory.chain.layers.len());
        }
        Ok(self.store.snapshot(manifest, captured.state.clone()))
    }
}

/// Returns when the start command is ready. It may have ended, if it did so with status 0.
async fn start_up(
    shell: &Shell,
    Startup { start, ready, user, cwd, env, .. }: &Startup,
    log: Log<'_>,
) -> Result<()> {
    let command = |argv: &[String]| Command {
        argv: argv.into(),
        user: user.clone().unwrap_or_default(),
        cwd: cwd.clone(),
        env: env.clone(),
        ..Command::default()
    };
    let started = async {
        if !start.is_empty() {
            let show = |(Output::Stdout(bytes) | Output::Stderr(bytes) | Output::Pty(bytes))| {
                log(&bytes);
                Ok(())
            };
            let unlisted = command(start).with_unlisted_env().step("pass the variables")?;
            let end = shell.run(unlisted, show).await.step("run the start command")?;
            if end.exit_code != 0 {
                return Err(Error::Invalid(format!(
                    "the start command failed: {:.100}",
                    end.status
                )));
            }
        }
        if ready.is_empty() { Ok(()) } else { std::future::pending().await }
    };
    let mut why = String::from("it did not end");
    let poll = async {
        if ready.is_empty() {
            return sleep(START_TIME).await;
        }
        while let Err(error) = shell.output(command(ready)).await {
            why = error.to_string();
            sleep(READY_INTERVAL).await;
        }
    };
    let is_ready = tokio::select! {
        biased;
        result = started => return result,
        waited = timeout(READY_LIMIT, poll) => waited.is_ok(),
    };
    let late =
        || Error::Invalid(format!("the ready command did not succeed in ten minutes: {why}"));
    is_ready.then_some(()).ok_or_else(late)
}
