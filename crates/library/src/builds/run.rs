//! Carries out a recipe: stage by stage, step by step, and then boots the result.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Command, Shell, guest, in_memory};
use coppice_model::{Context, Defaults, Error, Manifest, Reference, Result, Size};
use coppice_protocol::builds::AsImage;
use coppice_protocol::envd::process::Output;
use coppice_protocol::templates::BASE;
use coppice_recipe::{
    Archive, Base, Config, Copy, Mount, Mounted, Run, Startup, State, Step, Work,
};
use coppice_store::Snapshot;
use coppice_vmm::Machine;
use serde_json::json;

use super::copy::Files;
use super::job::Job;
use super::stage::Stage;
use super::{Builds, Order, describe, place};
use crate::cache;
use crate::images::{self, Fallback, Named, Progress, Source};
use crate::network::Network;
use crate::templates::{Image, Made};

const TIME_LIMIT: Duration = Duration::from_secs(6 * 3600);
const PROVISION: &str = include_str!("scripts/provision.sh");
const LACKS_TOOLS: &str = include_str!("scripts/lacks.sh");
const ACCOUNT: &str = include_str!("scripts/account.sh");
const MOUNT: &str = include_str!("scripts/mount.sh");
const TIDY: &str = include_str!("scripts/tidy.sh");
/// Stores its input at a path, with a mode, a uid and a gid.
const WRITE_SECRET: &str = r#"cat >"$1"; chown "$3:$4" "$1"; chmod "$2" "$1""#;

pub(super) struct Build<'a> {
    pub(super) builds: &'a Arc<Builds>,
    pub(super) job: &'a Arc<Job>,
    pub(super) order: &'a Order,
    network: Network,
    /// The finished ones, by index.
    pub(super) stages: HashMap<usize, Stage>,
    /// The upload that was read last.
    pub(super) upload: Option<(String, Arc<Archive>)>,
}

pub(super) async fn build(builds: &Arc<Builds>, job: &Arc<Job>, order: &Order) -> Result<()> {
    let log = job.clone();
    let network =
        Network::of(&builds.booter.gateways, &job.owner, &order.traffic, move |it| log.output(it))
            .await?;
    job.say("Waiting for a turn".into());
    // A second build of a name waits for the first, and then finds its steps in the cache.
    let _alone = builds.tasks.locks.lock(format!("build {} {}", job.owner, job.name)).await;
    let most = builds.config.builds.map_or(builds.tasks.cores.max(2), |most| most.get().into());
    let _turn = builds.tasks.locks.turn(format!("builds of {}", job.owner), most).await;
    let build = Build { builds, job, order, network, stages: HashMap::new(), upload: None };
    let late = |_| Error::Invalid("the build took more than six hours".into());
    tokio::time::timeout(TIME_LIMIT, Box::pin(build.run())).await.map_err(late)?
}

impl Build<'_> {
    fn size(&self) -> Size {
        let (wanted, usual) = (self.job.wanted, self.builds.config.size);
        let default = if self.order.image.is_some() { usual.for_container(None) } else { usual };
        // An SDK asks for what is to be free after the steps, so they get the usual on top.
        let extra = wanted.disk_mib.filter(|_| self.order.recipe.is_sdk());
        let size = wanted.or(default);
        Size {
            disk_mib: extra.map_or(size.disk_mib, |mib| (mib + default.disk_mib).min(1 << 20)),
            ..size
        }
    }

    async fn run(mut self) -> Result<()> {
        // `ONBUILD` instructions can add stages, and make the result depend on others.
        let mut recipe = self.order.recipe.clone();
        let (mut wanted, mut begun) = (vec![recipe.target], HashMap::new());
        while let Some(&index) = wanted.last() {
            let is_missing = |index: &usize| !self.stages.contains_key(index);
            if let Some(needed) = recipe.stages[index].needs().find(is_missing) {
                wanted.push(needed);
                continue;
            }
            let Some(mut stage) = begun.remove(&index) else {
                let mut stage = self.begin(&recipe.stages[index].base).await?;
                let triggers = std::mem::take(&mut stage.state.config.directives.on_build);
                let first = recipe.triggered(index, &triggers)?;
                recipe.stages[index].steps.splice(..0, first);
                begun.insert(index, stage);
                continue;
            };
            // Keeping more VMs would save boots for a later `COPY --from`, and cost their memory.
            if wanted.len() > 1 {
                self.stop_all().await;
            }
            self.run_steps(&mut stage, &recipe.stages[index].steps).await?;
            self.stages.insert(index, stage);
            wanted.pop();
        }
        self.stop_all().await;
        let last = self.stages.remove(&recipe.target);
        let last = last.ok_or("it has no stage").step("finish the build")?;
        match &self.order.image {
            Some(wanted) => self.finish_image(last, wanted).await,
            None => self.finish(last).await,
        }
    }

    async fn stop_all(&mut self) {
        for stage in self.stages.values_mut() {
            stage.stop().await;
        }
    }

    async fn run_steps(&mut self, stage: &mut Stage, steps: &[Step]) -> Result<()> {
        let recipe = &self.order.recipe;
        if recipe.is_sdk() {
            self.provision(stage).await?;
        }
        for step in steps {
            let place = if recipe.is_sdk() { "step" } else { "line" };
            if step.number > 0 {
                self.job.enter(step.number, format!("[{place} {}] {}", step.number, step.text));
            }
            stage.is_forced |= step.force;
            let done = async {
                let Some(work) = stage.state.apply(recipe, step)? else { return Ok(()) };
                self.step(stage, work).await
            };
            done.await.step(format!("build {place} {}", step.number))?;
        }
        Ok(())
    }

    async fn begin(&self, base: &Base) -> Result<Stage> {
        let (builds, owner, recipe, size) =
            (self.builds, &self.job.owner, &self.order.recipe, self.size());
        let template = match base {
            Base::Template(name) => Some(builds.templates.get(owner, name).await?),
            Base::Named(name) if self.order.image.is_none() => {
                match builds.templates.get(owner, name).await {
                    Err(Error::NotFound(_)) if name != BASE => None,
                    found => Some(found?),
                }
            }
            _ => None,
        };
        let label = match base {
            Base::Image(name) | Base::Template(name) | Base::Named(name) => name.clone(),
            Base::Scratch => "scratch".into(),
            Base::Stage(index) => return Ok(self.stages[index].successor()),
        };
        self.job.enter("base", format!("FROM {label}"));

        // The disk is cached so that its top layer, which the steps' keys hold, stays the same.
        let (mut disk_mib, mut startup) = (size.disk_mib, Startup::default());
        let image_digest;
        let (disk, config) = if let Some(image) = self.own_image(base).await? {
            let asked = self.job.wanted.disk_mib.filter(|_| image.source.is_some());
            let disk = builds.images.named_disk(owner, &image.id, asked).await?;
            (image_digest, disk_mib) =
                (image.manifest.image_digest, image.disk_mib.max(asked.unwrap_or(0)));
            (disk, images::inherited(image.config))
        } else if let Some((template, pins)) = template {
            image_digest = template.record.manifest.image_digest.clone();
            let Defaults { env, user, workdir, .. } =
                Defaults::clone(&template.record.manifest.defaults);
            let mut asked = self.job.wanted.disk_mib.map(|_| size.disk_mib);
            if recipe.is_sdk() && template.record.image.as_ref().is_none_or(|image| image.is_built)
            {
                asked.take().inspect(|_| self.job.say("That template's disk cannot grow".into()));
            }
            if let Some(image) = &template.record.image {
                disk_mib = asked.filter(|_| !image.is_built).unwrap_or(image.size.disk_mib);
                startup = image.startup.clone();
            }
            let (key, this) =
                (cache::key(json!(["template", template.record.id, asked])), builds.clone());
            let make = async move {
                let (disk, _pins) = (this.booter.unbooted(&template, asked).await?, pins);
                let manifest = Manifest { drives: Vec::new(), ..disk.manifest.clone() };
                Ok(this.store.snapshot(manifest, Arc::default()))
            };
            let disk = builds.cache.get_or_make(owner, key, Box::pin(make)).await?;
            (disk, Config { env, user, workdir, directives: startup.directives.clone() })
        } else {
            let job = self.job.clone();
            let progress: Progress = Arc::new(move |step, done, total| {
                if done == 0 {
                    job.say(format!("Pulling {step}: {} MiB", total.div_ceil(1 << 20)));
                }
            });
            let (image, pins) = if *base == Base::Scratch {
                let (image, conversion) =
                    builds.images.convert(owner, &label, Source::Empty(0o755), None).await?;
                (image, (Some(conversion), None))
            } else {
                let login = self.order.logins.get(&label).cloned();
                let fallback = if self.order.force { Fallback::Never } else { Fallback::LastSeen };
                let found =
                    builds.images.resolve(owner, &label, login, fallback, Some(progress)).await?;
                if let Some(why) = found.unverified {
                    self.job.say(format!(
                        "Using {label} as it was last seen, since its registry failed: {why}"
                    ));
                }
                (found.image, (None, Some(found.pins)))
            };
            image_digest = image.digest;
            let (key, this) = (cache::key(json!(["grow", image.layers, disk_mib])), builds.clone());
            let make = async move {
                (this.images.grow(image.layers, size, Defaults::default(), None).await, pins).0
            };
            let disk = builds.cache.get_or_make(owner, key, Box::pin(make)).await?;
            (disk, images::inherited(image.config))
        };
        let disk = builds.store.to_boot(&disk, Machine::new(size.cpus, size.memory_mib));
        let state = State::new(recipe, config, startup);
        Ok(Stage {
            disk,
            state,
            label,
            disk_mib,
            is_forced: self.order.force,
            image_digest,
            network: self.network.clone(),
            vm: None,
            has_run: false,
        })
    }

    /// The owner's image of that name, if the build is of an image and is to use it.
    async fn own_image(&self, base: &Base) -> Result<Option<Named>> {
        let (Base::Named(name), Some(wanted)) = (base, &self.order.image) else { return Ok(None) };
        match self.builds.images.named(&self.job.owner, name).await {
            Err(Error::NotFound(_)) => Ok(None),
            found => Ok(Some(found?.0).filter(|image| !wanted.pull || image.source.is_none())),
        }
    }

    async fn provision(&self, stage: &mut Stage) -> Result<()> {
        let (builds, owner) = (self.builds, &self.job.owner);
        let toolkit = builds.booter.hypervisor.host().assets.toolkit()?;
        let key =
            stage.key(json!([PROVISION, toolkit.file_name().map(|name| name.to_string_lossy())]));
        // It depends on nothing outside, so there is no reason to force it. Builds from one
        // image wait here for the first.
        let _alone = builds.tasks.locks.lock(format!("provision {owner} {key}")).await;
        let is_forced = std::mem::take(&mut stage.is_forced);
        if !stage.recall(builds, owner, &key).await? {
            self.job.say("Adding the account `user`, and the tools that the image lacks".into());
            let shell = stage.shell(builds).await?;
            let work = async {
                if !shell.output(Command::script(LACKS_TOOLS, &[])).await?.is_empty() {
                    let input = Some(File::open(toolkit)?);
                    shell.output(Command { input, ..Command::script("tar -x", &[]) }).await?;
                }
                shell.output(Command::script(PROVISION, &[])).await
            };
            stage.watch(async { work.await.step("add the tools") }).await?;
            stage.save(builds, owner, &key).await?;
        }
        stage.is_forced = is_forced;
        Ok(())
    }

    async fn step(&mut self, stage: &mut Stage, work: Work) -> Result<()> {
        let (builds, job) = (self.builds, self.job);
        let copies: Vec<&Copy> = match &work {
            Work::Copy(copy) => vec![copy],
            Work::Run(run) => run.mounts.iter().filter_map(|mount| mount.what.files()).collect(),
            Work::Folder { .. } | Work::Account(_) => Vec::new(),
        };
        let mut files = Vec::new();
        for copy in copies {
            files.push(self.find(copy).await?);
        }
        let mut inputs =
            vec![json!(work), json!(files.iter().map(|files| &files.digest).collect::<Vec<_>>())];
        inputs.extend(self.network.key.clone().filter(|_| matches!(work, Work::Run(_))));
        let key = stage.key(inputs.into());
        if stage.recall(builds, &job.owner, &key).await? {
            job.say("CACHED".into());
            return Ok(());
        }
        for files in &mut files {
            self.fetch(files).await?;
        }
        let shell = stage.shell(builds).await?;
        let done = async {
            match work {
                Work::Folder { path, owner } => place::make_folder(&shell, &path, &owner).await,
                Work::Account(name) => {
                    let make = shell.output(Command::script(ACCOUNT, &[&name]));
                    make.await.step(format!("make the account {name}")).map(drop)
                }
                Work::Copy(_) => place::place(builds, &shell, files.remove(0)).await,
                Work::Run(run) => self.run_command(&shell, run, files).await,
            }
        };
        stage.watch(done).await?;
        stage.save(builds, &job.owner, &key).await
    }

    async fn run_command(&self, shell: &Shell, run: Run, mut files: Vec<Files>) -> Result<()> {
        let Run { argv, mut env, user, cwd, mounts } = run;
        for (index, Mount { target, what }) in mounts.iter().enumerate() {
            let mut source = format!("/.coppice-mounts/{index}");
            match what {
                Mounted::Scratch => {}
                Mounted::Memory => source = format!("/dev/.coppice/memory-{index}"),
                Mounted::Files(_) => {
                    place::place(self.builds, shell, files.remove(0).to(&source)).await?
                }
                Mounted::Secret { id, variable, is_required, access: [mode, uid, gid] } => {
                    let Some(secret) = self.order.secrets.get(id) else {
                        if *is_required {
                            return Err(Error::Invalid(format!("the secret `{id}` was not given")));
                        }
                        continue;
                    };
                    env.extend(
                        variable.clone().map(|name| (name, String::from_utf8_lossy(secret).into())),
                    );
                    // That is in memory, and only the disk is kept.
                    source = format!("/dev/.coppice/memory-{index}");
                    let input = Some(in_memory(secret).step("pass a secret")?);
                    let write = Command::script(WRITE_SECRET, &[&source, mode, uid, gid]);
                    shell.output(Command { input, ..write }).await.step("pass a secret")?;
                }
            }
            if !target.is_empty() {
                let mount = Command::script(MOUNT, &[&source, target]);
                shell.output(mount).await.step(format!("mount {target}"))?;
            }
        }

        let text = match argv.last() {
            Some(script) if argv.iter().any(|arg| arg == "-c") => script.clone(),
            _ => argv.join(" "),
        };
        let show = |(Output::Stdout(bytes) | Output::Stderr(bytes) | Output::Pty(bytes))| {
            self.job.output(&bytes);
            Ok(())
        };
        if let Some(trust) = &self.network.trust {
            guest::set_trust(&shell.link, Some(trust)).await?;
        }
        let failure = match shell.run(Command { argv, env, user, cwd, input: None }, show).await {
            Ok(end) => (end.exit_code != 0).then_some(end.status),
            Err(error) => Some(error.to_string()),
        };
        if let Some(why) = failure {
            // E2B's words, which its clients' tests match.
            return Err(Error::Invalid(format!(
                "failed to run command '{text:.300}': command failed: {why:.400}"
            )));
        }
        if self.network.trust.is_some() {
            guest::set_trust(&shell.link, None).await?;
        }
        shell.output(Command::script(TIDY, &[])).await.step("tidy up after the command").map(drop)
    }

    /// The template that this build replaces, if booting `disk` would give the same again.
    async fn unchanged(&self, disk: &Snapshot, startup: &Startup) -> Option<Arc<Snapshot>> {
        let name = format!("{}:{}", self.job.name, self.job.tags.first()?);
        let (template, booted) = self.builds.templates.get(&self.job.owner, &name).await.ok()?;
        let (image, old, new) = (template.record.image?, &booted.manifest, &disk.manifest);
        let is_same = template.key.owner == self.job.owner
            && startup.runs_nothing()
            && image.startup == *startup
            && old.disk.layers.get(..image.layers) == Some(&new.disk.layers)
            && old.image_digest == new.image_digest
            && old.machine == new.machine
            && old.defaults == new.defaults
            && self.builds.booter.hypervisor.host().is_current(&old.memory.as_ref()?.runtime);
        (is_same && !self.order.force).then_some(booted)
    }

    async fn finish_image(
        &self,
        stage: Stage,
        AsImage { names, labels, .. }: &AsImage,
    ) -> Result<()> {
        let mut config = images::built(stage.state.config);
        config.details.labels.extend(labels.clone());
        let manifest = Manifest { image_digest: stage.image_digest, ..stage.disk.manifest.clone() };
        let disk = self.builds.store.snapshot(manifest, Arc::default());
        let kept =
            self.builds.images.keep(&self.job.owner, names, config, None, (&disk, stage.disk_mib));
        kept.await.map(|image| self.job.note_image(image.image_id))
    }

    async fn finish(&self, stage: Stage) -> Result<()> {
        let (builds, job) = (self.builds, self.job);
        job.enter("finalize", "Booting the template".into());
        if let names @ [_, ..] = &stage.state.dropped()[..] {
            let names = names.join(", ");
            job.say(format!("Set for the build only, and not for a sandbox's commands: {names}"));
        }
        let (Config { env, mut user, workdir, .. }, mut startup) = stage.state.finish();
        if self.order.adds_no_user {
            user.get_or_insert_with(|| "root".into());
        }
        let is_default = |user: &String| user.split(':').next() == Some("user");
        startup.adds_no_user = self.order.adds_no_user && !user.as_ref().is_some_and(is_default);
        let manifest = Manifest {
            defaults: Defaults { env, user, workdir, ..Defaults::default() }.into(),
            image_digest: stage.image_digest,
            ..stage.disk.manifest.clone()
        };
        let disk = builds.store.snapshot(manifest, Arc::default());
        let booted = match self.unchanged(&disk, &startup).await {
            Some(booted) => booted,
            None => {
                builds
                    .booter
                    .boot(&disk, (&startup, &self.network), &|bytes| job.output(bytes))
                    .await?
            }
        };
        job.describe(describe(&disk.manifest.defaults, &startup));
        let image = Image {
            label: stage.label,
            size: Size { disk_mib: stage.disk_mib, ..self.size() },
            layers: disk.manifest.disk.layers.len(),
            is_built: true,
            traffic: Some(self.order.traffic.clone())
                .filter(|it| !it.is_empty() && !startup.runs_nothing()),
            startup,
            most_cpus: job.most.0,
            most_memory_mib: job.most.1,
        };
        for tag in &job.tags {
            let name = Reference { name: job.name.clone(), tag: Some(tag.clone()) };
            let image = Box::new(image.clone());
            let made = Made::FromImage { image, id: job.id.clone(), is_again: false };
            builds.templates.keep(&job.owner, Some(name), made, &booted).await?;
        }
        job.say(format!("{} is ready", job.name));
        Ok(())
    }
}
