//! Template builds: reserving one, starting it, and asking how it goes.
//!
//! A build lives in memory until its template is recorded, so a restart of the node ends it. Its
//! finished steps are in the cache, and are not done again.

mod copy;
mod job;
mod place;
mod run;
mod stage;
mod uploads;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_image::Credentials;
use coppice_model::traffic::{self, Traffic};
use coppice_model::{Context, Defaults, Error, Reference, Result, Wanted, ids};
use coppice_protocol::builds::{
    AsImage, BuildInfo, BuildState, BuildStatus, BuiltConfig, NewBuild, RegistryLogin, Reserved,
    StartBuild,
};
use coppice_protocol::templates;
use coppice_protocol::watching::RecentBuild;
use coppice_recipe::{Base, Directives, Recipe, Startup};
use coppice_store::Store;
use coppice_tasks::Tasks;
use parking_lot::Mutex;
use ring::hmac;

use self::job::Job;
use crate::boot::Booter;
use crate::cache::Cache;
use crate::config::Config;
use crate::images::Images;
use crate::templates::Templates;

/// For each owner, of those that have not ended.
const MAX_OPEN: usize = 1000;

/// A checked request to start a build.
struct Order {
    recipe: Recipe,
    force: bool,
    adds_no_user: bool,
    /// The upload that a Dockerfile copies from.
    context: Option<String>,
    secrets: BTreeMap<String, Vec<u8>>,
    /// By image.
    logins: BTreeMap<String, Credentials>,
    /// It makes one of the owner's named images, and no template.
    image: Option<AsImage>,
    traffic: Arc<Traffic>,
}

impl Order {
    fn new(mut request: StartBuild) -> Result<Self> {
        let login =
            |templates::Credentials { username, password }| Credentials { username, password };
        let (force, metadata) =
            (request.force == Some(true), request.metadata.take().unwrap_or_default());
        let traffic = Arc::new(Traffic::from_labels(&metadata)?);
        if let Some(key) = metadata.keys().find(|key| !traffic::LABELS.contains(&key.as_str())) {
            let known = traffic::LABELS.join(", ");
            return Err(Error::Invalid(format!(
                "a build's metadata has only {known}, and not `{key:.64}`"
            )));
        }
        let Some(file) = request.dockerfile.take() else {
            let recipe = Recipe::from_sdk(&request)?;
            let credentials = match request.from_image_registry {
                None => None,
                Some(RegistryLogin::Registry(given)) => Some(login(given)),
                Some(RegistryLogin::Gcp { service_account_json: password }) => {
                    Some(Credentials { username: "_json_key".into(), password })
                }
                Some(RegistryLogin::Aws {}) => {
                    return Err(Error::Invalid(
                        "AWS keys are not supported in fromImageRegistry: give the user name AWS, \
                         and the output of `aws ecr get-login-password`"
                            .into(),
                    ));
                }
            };
            let logins = match (&recipe.stages[0].base, credentials) {
                (Base::Image(image), Some(credentials)) => [(image.clone(), credentials)].into(),
                _ => BTreeMap::new(),
            };
            let (context, secrets) = (None, BTreeMap::new());
            return Ok(Self {
                recipe,
                force,
                adds_no_user: false,
                context,
                secrets,
                logins,
                image: None,
                traffic,
            });
        };
        let others =
            [&request.from_image, &request.from_template, &request.start_cmd, &request.ready_cmd];
        if others.iter().any(|field| field.is_some())
            || request.steps.is_some()
            || request.from_image_registry.is_some()
        {
            return Err(Error::Invalid(
                "beside dockerfile, a build takes only force and metadata".into(),
            ));
        }
        let decode = |(id, text): (String, String)| match BASE64_STANDARD.decode(text) {
            Ok(secret) => Ok((id, secret)),
            Err(_) => Err(Error::Invalid(format!("the secret `{id:.64}` is not in base64"))),
        };
        let mut recipe = Recipe::from_dockerfile(&file.text, file.args, file.target.as_deref())?;
        recipe.starts_nothing = file.no_start;
        for name in file.image.iter().flat_map(|image| &image.names) {
            coppice_image::full_name(name)?;
        }
        Ok(Self {
            recipe,
            force,
            adds_no_user: file.no_user,
            context: file.context,
            image: file.image,
            traffic,
            secrets: file.secrets.into_iter().map(decode).collect::<Result<_>>()?,
            logins: file.logins.into_iter().map(|(image, given)| (image, login(given))).collect(),
        })
    }
}

/// How a container of a template's image would run.
fn describe(defaults: &Defaults, startup: &Startup) -> BuiltConfig {
    let (user, workdir) = (defaults.user.clone(), defaults.workdir.clone());
    let Directives { entrypoint, healthcheck, .. } = startup.directives.clone();
    BuiltConfig { user, workdir, entrypoint, healthcheck, is_started: !startup.start.is_empty() }
}

pub struct Builds {
    config: Config,
    jobs: Mutex<HashMap<String, Arc<Job>>>,
    uploads: PathBuf,
    /// Signs upload links.
    ticket_key: hmac::Key,
    booter: Arc<Booter>,
    templates: Arc<Templates>,
    images: Arc<Images>,
    cache: Arc<Cache>,
    store: Arc<Store>,
    tasks: Arc<Tasks>,
}

impl Builds {
    pub(crate) fn new(booter: &Arc<Booter>, config: Config, uploads: PathBuf) -> Result<Arc<Self>> {
        std::fs::create_dir_all(&uploads).step("make the folder of uploads")?;
        Ok(Arc::new(Self {
            config,
            jobs: Mutex::default(),
            uploads,
            ticket_key: hmac::Key::new(hmac::HMAC_SHA256, &ids::random_bytes::<32>()),
            booter: booter.clone(),
            templates: booter.templates.clone(),
            images: booter.images.clone(),
            cache: booter.cache.clone(),
            store: booter.store.clone(),
            tasks: booter.tasks.clone(),
        }))
    }

    pub fn is_idle(&self) -> bool {
        !self.jobs.lock().values().any(|job| job.is_building())
    }

    /// Forgets old builds, and removes old uploads.
    pub(crate) async fn expire(&self) -> Result<()> {
        self.jobs.lock().retain(|_, job| !job.is_stale());
        self.expire_uploads().await
    }

    /// Fails if another node has this build, or else the builds of this template.
    pub async fn check_home(&self, owner: &str, template: &str, build: Option<&str>) -> Result<()> {
        let names = build.into_iter().chain([template]).map(str::to_owned);
        let names: Vec<_> = names.chain([ids::id_of(owner, template)]).collect();
        self.store.ownership.check_home(&names).await
    }

    /// Names a build. Nothing by that name can be found or started until the build is ready.
    pub async fn reserve(&self, owner: &str, request: NewBuild) -> Result<Reserved> {
        self.booter.capacity.ensure_disk_room()?;
        let name = request.name.as_ref().or(request.alias.as_ref());
        let name = name.ok_or_else(|| Error::Invalid("name is missing".into()))?;
        let name = Reference::for_new(owner, name)?;
        let mut tags: Vec<_> = name.tag.iter().cloned().collect();
        tags.extend(name.tags(owner, request.tags.as_deref().unwrap_or_default())?);
        if tags.is_empty() {
            tags.push(Reference::DEFAULT_TAG.to_owned());
        }
        // Zero asks for no particular amount.
        let disk_mib = request.min_free_disk_mb.filter(|&mib| mib > 0).map(|mib| mib.max(64));
        let wanted = Wanted { cpus: request.cpu_count, memory_mib: request.memory_mb, disk_mib };
        let size = wanted.or(self.config.size);
        size.check()?;
        let most = (request.max_cpu_count, request.max_memory_mb);
        if most.0.is_some_and(|most| most < size.cpus)
            || most.1.is_some_and(|most| most < size.memory_mib)
        {
            return Err(Error::Invalid(
                "maxCpuCount or maxMemoryMB is below the template's own size".into(),
            ));
        }
        let existing = self.templates.claim(owner, &name.name, true).await?;
        let template_id = existing
            .first()
            .map_or_else(|| ids::id_of(owner, &name.name), |(row, _)| row.key.id.clone());

        let job = Arc::new(Job::new(owner, template_id, name.name, tags, wanted, most));
        // Its files are uploaded under the template's ID, and it is followed under its own.
        self.store.ownership.claim_home(&job.template_id).await?;
        self.store.ownership.claim_home(&job.id).await?;
        let mut jobs = self.jobs.lock();
        let open = jobs.values().filter(|other| other.owner == owner && !other.has_ended()).count();
        if open >= MAX_OPEN {
            let full =
                format!("this key has reached its maximum number of concurrent builds, {MAX_OPEN}");
            return Err(Error::Limited(full));
        }
        jobs.insert(job.id.clone(), job.clone());
        Ok(Reserved {
            template_id: job.template_id.clone(),
            build_id: job.id.clone(),
            public: false,
            names: vec![format!("{owner}/{}", job.name)],
            tags: job.tags.clone(),
            aliases: vec![job.name.clone()],
        })
    }

    pub fn start(self: &Arc<Self>, owner: &str, id: &str, request: StartBuild) -> Result<()> {
        let (job, order) = (self.job(owner, id)?, Order::new(request)?);
        job.begin()?;
        let this = self.clone();
        self.tasks.spawn(Box::pin(async move {
            let work = this.tasks.until_closing(run::build(&this, &job, &order));
            let result = job.cancel.run_until_cancelled(work).await;
            let cancelled = || Err(Error::Conflict("the build was cancelled".into()));
            job.end(result.unwrap_or_else(cancelled));
        }));
        Ok(())
    }

    pub fn job(&self, owner: &str, id: &str) -> Result<Arc<Job>> {
        let job = self.jobs.lock().get(id).filter(|job| job.owner == owner).cloned();
        // Harbor would wait for ever on the words "not found".
        job.ok_or_else(|| {
            Error::NotFound(format!(
                "the node knows no build {id:.64}: a restart ends builds, so start it again"
            ))
        })
    }

    pub async fn status(
        &self,
        owner: &str,
        template: &str,
        id: &str,
        offset: usize,
        limit: usize,
    ) -> Result<BuildStatus> {
        let unknown = match self.job(owner, id) {
            Ok(job) => return Ok(job.status(offset, limit)),
            Err(unknown) => unknown,
        };
        let (template, _) =
            self.templates.get(owner, &format!("{template}:{id}")).await.map_err(|_| unknown)?;
        let defaults = &template.record.manifest.defaults;
        let config = template.record.image.map(|image| describe(defaults, &image.startup));
        Ok(BuildStatus {
            template_id: template.key.id,
            build_id: id.to_owned(),
            status: BuildState::Ready,
            logs: Vec::new(),
            log_entries: Vec::new(),
            reason: None,
            config,
            image_id: None,
        })
    }

    /// Those of the last hour on this node, newest first: one owner's, or all.
    pub fn recent(&self, owner: Option<&str>) -> Vec<RecentBuild> {
        let jobs = self.jobs.lock();
        let wanted = jobs.values().filter(|job| owner.is_none_or(|owner| job.owner == owner));
        let mut builds: Vec<_> = wanted
            .map(|job| RecentBuild {
                owner: job.owner.clone(),
                name: job.name.clone(),
                template_id: job.template_id.clone(),
                info: job.info(self.config.size),
            })
            .collect();
        builds.sort_by_key(|build| std::cmp::Reverse(build.info.created_at));
        builds
    }

    /// Those that have a tag, and those of the last hour, newest first.
    pub async fn list(&self, owner: &str, template: &str) -> Result<Vec<BuildInfo>> {
        let name = Reference::parse(owner, template).map(|parsed| parsed.name).unwrap_or_default();
        let mut builds: Vec<_> = {
            let jobs = self.jobs.lock();
            let own = jobs
                .values()
                .filter(|job| job.owner == owner && [&job.name, &job.template_id].contains(&&name));
            own.map(|job| job.info(self.config.size))
                .filter(|info| info.status != BuildState::Ready)
                .collect()
        };
        let tagged = self.templates.tags(owner, template).await;
        for row in if builds.is_empty() { tagged? } else { tagged.unwrap_or_default() } {
            let (build, tag) = (row.record, row.key.tag);
            match builds.iter_mut().find(|known| known.build_id == build.id) {
                Some(known) => known.tags.push(tag),
                None => builds.push(BuildInfo {
                    build_id: build.id,
                    status: BuildState::Ready,
                    tags: vec![tag],
                    created_at: build.built_at,
                    updated_at: build.built_at,
                    cpu_count: build.manifest.machine.cpus,
                    memory_mb: build.manifest.machine.memory_mib,
                }),
            }
        }
        builds.sort_by_key(|build| std::cmp::Reverse((build.created_at, build.build_id.clone())));
        Ok(builds)
    }
}
