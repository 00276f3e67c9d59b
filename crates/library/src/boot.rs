//! Boots a disk once and captures it, so that every sandbox is a restore.

use std::sync::Arc;
use std::time::Duration;

use coppice_egress::Gateways;
use coppice_machine::{
    Capacity, Command, Flush, Host, Hypervisor, Instance, Keep, Mode, Shell, Start, Then, Ticket,
    guest,
};
use coppice_model::{
    Context, Defaults, Drive, Error, Manifest, OPERATOR, Reference, Result, Runtime, Size, ids,
};
use coppice_protocol::envd::process::Output;
use coppice_protocol::templates::BASE;
use coppice_recipe::Startup;
use coppice_store::{Snapshot, Store};
use coppice_tasks::Tasks;
use coppice_vmm::EngineKind;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::cache::Cache;
use crate::images::Images;
use crate::network::Network;
use crate::templates::{Build, Image, Made, Pinned, Template, Templates};

/// A guest reports its free pages two seconds after it frees them. Captured sooner, every
/// sandbox would do that work again.
const FREE_PAGE_REPORT: Duration = Duration::from_millis(2500);
const WARM_UP_LIMIT: Duration = Duration::from_secs(60);
const READY_INTERVAL: Duration = Duration::from_millis(500);
const READY_LIMIT: Duration = Duration::from_secs(600);
/// What a start command gets if nothing tells when it is ready.
const START_TIME: Duration = Duration::from_secs(20);

/// How long a build waits for memory.
const BUILD_LIMIT: Duration = Duration::from_secs(1800);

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

/// Runs the VMs that the library needs for itself.
pub struct Booter {
    pub(crate) images: Arc<Images>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) cache: Arc<Cache>,
    pub(crate) gateways: Arc<Gateways>,
    pub(crate) hypervisor: Arc<dyn Hypervisor>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) store: Arc<Store>,
    pub(crate) tasks: Arc<Tasks>,
}

impl Booter {
    pub(crate) fn new(
        images: &Arc<Images>,
        templates: &Arc<Templates>,
        gateways: &Arc<Gateways>,
        capacity: Arc<Capacity>,
    ) -> Arc<Self> {
        let (images, templates, cache) = (images.clone(), templates.clone(), images.cache.clone());
        let Cache { hypervisor, store, tasks, .. } = &*cache;
        let (hypervisor, store, tasks) = (hypervisor.clone(), store.clone(), tasks.clone());
        Arc::new(Self {
            images,
            templates,
            cache,
            gateways: gateways.clone(),
            hypervisor,
            capacity,
            store,
            tasks,
        })
    }

    /// Builds take their turns for memory together, as if they were one more owner.
    pub(crate) async fn room_to_build(&self) -> Result<Ticket> {
        self.capacity.ensure_disk_room()?;
        self.capacity.wait_for_memory("", Instant::now() + BUILD_LIMIT).await
    }

    /// A VM of `base` that has `drives` and no network, so that files are read without the host
    /// parsing them or any program on them being run.
    pub(crate) async fn start_helper(
        self: &Arc<Self>,
        purpose: &str,
        drives: Vec<Drive>,
    ) -> Result<(Box<dyn Instance>, Shell)> {
        // The SDKs would take a 404 to mean that a volume's path is missing.
        let (_, base) = self.runnable(OPERATOR, BASE).await.map_err(|error| match error {
            Error::NotFound(_) => Error::Unavailable(format!(
                "a {purpose}'s files are reached through the template base: run coppice setup"
            )),
            error => error,
        })?;
        let base =
            self.store.snapshot(Manifest { drives, ..base.manifest.clone() }, base.state.clone());
        let token = ids::token();
        let identity = base.manifest.identity(purpose, &token);
        let helper = self.hypervisor.start(Start::new(&base, Mode::Shared, identity, None)).await?;
        let link = helper.link().clone();
        Ok((helper, Shell { link, token }))
    }

    /// A template's disk as it was before its boot, with at least `disk_mib` free. The caller
    /// keeps the template pinned.
    pub(crate) async fn unbooted(
        &self,
        template: &Template,
        disk_mib: Option<u64>,
    ) -> Result<Arc<Snapshot>> {
        let mut manifest = Manifest { memory: None, ..template.record.manifest.clone() };
        let mut free_mib = manifest.disk_bytes >> 20;
        if let Some(image) = &template.record.image {
            manifest.disk.layers.truncate(image.layers);
            (manifest.disk.base, free_mib) = (image.layers, image.size.disk_mib);
            if let Some(disk_mib) = disk_mib.filter(|&asked| asked != free_mib && !image.is_built) {
                manifest.disk.layers.pop();
                let size = Size { disk_mib, ..image.size };
                let defaults = Defaults::clone(&manifest.defaults);
                return self
                    .images
                    .grow(manifest.disk.layers, size, defaults, manifest.image_digest)
                    .await;
            }
        }
        if let Some(asked) = disk_mib.filter(|&asked| asked > free_mib) {
            return Err(Error::Invalid(format!(
                "{asked} MiB of disk were asked for, but the template was made with {free_mib}, \
                 and a disk that has been used cannot grow: start from its image"
            )));
        }
        Ok(self.store.snapshot(manifest, Arc::default()))
    }

    /// A template to start from. One that came from an image or a build has no state worth
    /// keeping, so if its memory does not fit this host it is booted again.
    pub async fn runnable(self: &Arc<Self>, owner: &str, reference: &str) -> Result<Pinned> {
        let is_stale: IsStale = |host, saved| {
            host.misfit(saved).is_some() || saved.cpu.baseline != host.runtime.cpu.baseline
        };
        let (template, snapshot) = self.templates.get_to_start(owner, reference).await?;
        let Some(image) = template.record.image_if(self.hypervisor.host(), is_stale) else {
            return Ok((template, snapshot));
        };
        if !self.store.ownership.is_shared() {
            // The boot may take longer than a client waits, and its retry must not start over.
            let (owner, reference) = (owner.to_owned(), reference.to_owned());
            let boot = |this: Arc<Self>| async move {
                this.tasks.until_closing(this.boot_again_if(&owner, &reference, is_stale)).await
            };
            return self.tasks.detached(self, boot).await;
        }
        // Other nodes may be unlike this one, so the template stays as it is.
        let (this, stale) = (self.clone(), template.clone());
        let boot = async move {
            let _pins = snapshot;
            this.boot_anew(&stale, &image).await
        };
        let key = self.cache.boot_key(json!(["again", template.record.id]));
        let booted = self.cache.get_or_make(&template.key.owner, key, Box::pin(boot)).await?;
        Ok((template, booted))
    }

    /// Boots a template from an image again, unless it has today's kernel, guest tools and VMM.
    pub async fn renew(self: &Arc<Self>, owner: &str, reference: &str) -> Result<()> {
        self.boot_again_if(owner, reference, |host, saved| !host.is_current(saved)).await.map(drop)
    }

    async fn boot_again_if(
        self: &Arc<Self>,
        owner: &str,
        reference: &str,
        is_stale: IsStale,
    ) -> Result<Pinned> {
        let stale =
            |template: &Template| template.record.image_if(self.hypervisor.host(), is_stale);
        let found = self.templates.get(owner, reference).await?;
        if stale(&found.0).is_none() {
            return Ok(found);
        }
        // Those who wait here find that the first has done the work.
        let _alone = self.store.exclusive(format!("boot {}", found.0.key.id)).await?;
        let (template, snapshot) = self.templates.get(owner, reference).await?;
        let Some(image) = stale(&template) else { return Ok((template, snapshot)) };
        tracing::info!(template = reference, "booting a template again for this host");
        let booted = self.boot_anew(&template, &image).await?;
        let Template { key, record, .. } = template;
        let name = key.name.map(|name| Reference { name, tag: Some(key.tag) });
        let made = Made::FromImage { image: image.into(), id: record.id, is_again: true };
        Ok((self.templates.keep(&key.owner, name, made, &booted).await?, booted))
    }

    async fn boot_anew(
        self: &Arc<Self>,
        template: &Template,
        image: &Image,
    ) -> Result<Arc<Snapshot>> {
        self.boot_template(template, image, &*self.unbooted(template, None).await?).await
    }

    /// Its start command gets the network that its build had.
    pub(crate) async fn boot_template(
        self: &Arc<Self>,
        template: &Template,
        image: &Image,
        disk: &Snapshot,
    ) -> Result<Arc<Snapshot>> {
        let traffic = image.traffic.clone().unwrap_or_default();
        let network = Network::of(&self.gateways, &template.key.owner, &traffic, |_| {}).await?;
        self.boot(disk, (&image.startup, &network), &|_| {}).await
    }

    /// Starts a disk, and captures it ready for its first command.
    pub(crate) async fn boot(
        self: &Arc<Self>,
        disk: &Snapshot,
        (startup, network): (&Startup, &Network),
        log: Log<'_>,
    ) -> Result<Arc<Snapshot>> {
        let disk = self.under(&*self.generic_guest(&disk.manifest).await?, &disk.manifest);
        let (token, _room) = (ids::token(), self.room_to_build().await?);
        let mut identity = disk.manifest.identity("template", &token);
        identity.adds_no_user = startup.adds_no_user;
        let policy = (!startup.runs_nothing()).then(|| network.policy.clone());
        identity.trust = policy.as_ref().and(network.trust.clone());
        let has_trust = identity.trust.is_some();
        let instance =
            self.hypervisor.start(Start::new(&disk, Mode::Shared, identity, policy)).await?;
        let shell = Shell { link: instance.link().clone(), token };
        tokio::select! {
            started = start_up(&shell, startup, log) => started?,
            reason = instance.lost() => return Err(reason).step("run the start command"),
        }

        if has_trust {
            guest::set_trust(instance.link(), None).await?;
        }

        // What a shell reads and envd touches is then in memory that all sandboxes share. An
        // image whose shell fails still makes a template: its users will see why.
        let _ = timeout(WARM_UP_LIMIT, shell.warm_up()).await;
        guest::prepare_clone(instance.link()).await;
        guest::flush(instance.link(), Flush::Must).await?;
        self.capture_for_sharing(instance).await
    }

    /// Ends a VM, and returns a snapshot of it whose layers are never merged.
    pub(crate) async fn capture_for_sharing(
        &self,
        mut instance: Box<dyn Instance>,
    ) -> Result<Arc<Snapshot>> {
        if self.hypervisor.host().engine() == EngineKind::Firecracker {
            sleep(FREE_PAGE_REPORT).await;
        }
        let (captured, _) = instance.capture(Keep::Everything, Then::StayStopped).await?;
        instance.end().await;

        let mut manifest = captured.manifest.clone();
        (manifest.disk.base, manifest.origin) = (manifest.disk.layers.len(), Vec::new());
        if let Some(memory) = &mut manifest.memory {
            memory.chain.base = memory.chain.layers.len();
            memory.mapped = memory.chain.layers.len();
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
                let status = end.status;
                return Err(Error::Invalid(format!("the start command failed: {status:.100}")));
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
