//! From a request for a sandbox to its task.

use std::path::Path;
use std::sync::Arc;

use coppice_image::Credentials;
use coppice_library::{Differences, Hold, Origin, StartFrom};
use coppice_machine::{Mode, WarmSpec};
use coppice_model::labels::Carry;
use coppice_model::traffic::Traffic;
use coppice_model::{
    Drive, Egress, Error, Idempotency, Ingress, Lifecycle, Page, Phase, Record, Result, Selection,
    Size, State, Version, Wanted, clock, ids,
};
use coppice_protocol::api::{Container, JsonMap, NewContainer, StringMap, VolumeMount};
use coppice_protocol::networks::Join;
use coppice_protocol::records::Event;
use coppice_store::{Exclusive, Snapshot};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use tracing::Span;

use super::{Sandboxes, networks};
use crate::admission::{Grant, Purpose};
use crate::history::Watch;
use crate::hooks::check_params;
use crate::sandbox::Sandbox;
use crate::services::{Launch, Services};

pub struct Create {
    pub from: StartFrom,
    pub size: Wanted,
    pub mounts: Vec<Mount>,
    pub timeout: u32,
    pub metadata: StringMap,
    pub env: StringMap,
    pub policy: Lifecycle,
    pub egress: Egress,
    pub ingress: Ingress,
    pub idempotency: Option<Idempotency>,
    /// Boot from the template's disk instead of restoring its memory.
    pub reboot: bool,
    pub networks: Vec<Join>,
    /// It is then made stopped, and `from` is one of the owner's named images.
    pub container: Option<NewContainer>,
    pub defaults: OwnDefaults,
    pub carry: Option<Carry>,
}

/// What a sandbox passes on to its snapshots. What is absent stays as its template has it.
#[derive(Default)]
pub struct OwnDefaults {
    pub init: Option<String>,
    pub boot_args: Option<String>,
    pub extension_params: Option<JsonMap>,
}

pub struct Mount {
    pub path: String,
    pub read_only: bool,
    pub of: Content,
}

pub enum Content {
    Volume(String),
    Image {
        label: String,
        credentials: Option<Credentials>,
        disk_mib: Option<u64>,
    },
    /// The root disk of a snapshot, a template or a turn.
    Snapshot(String),
}

/// A sandbox that is yet to start.
struct Draft {
    record: Record,
    snapshot: Arc<Snapshot>,
    warm: WarmSpec,
    /// The volumes that it writes, each locked until it is recorded.
    writes: Vec<(Hold, Exclusive)>,
    networks: Vec<networks::Wanted>,
    carried: Option<Differences>,
}

impl Sandboxes {
    pub async fn create(self: &Arc<Self>, owner: &str, mut create: Create) -> Result<Arc<Record>> {
        let Services { admission, ownership, store, tasks, .. } = &*self.services;
        let writes = |it: &Mount| !it.read_only && matches!(it.of, Content::Volume(_));
        let can_fail_over = ownership.is_shared() && !create.mounts.iter().any(writes);
        create.policy.checkpoints_turns = can_fail_over && create.policy.turn_seconds.is_some();
        if create.policy.checkpoint_seconds.is_some() && !can_fail_over {
            let why = "checkpointSeconds needs a cluster, and a sandbox that writes no volume";
            return Err(Error::Invalid(why.into()));
        }
        let (mut alone, purpose, mut steps) =
            (None, Purpose::New(Instant::now()), tasks.steps("create"));
        if let Some(asked) = &create.idempotency {
            alone = Some(store.exclusive(format!("create {owner} {}", asked.key)).await?);
            let idempotency_key = Some(asked.key.clone());
            let has_key = Selection { idempotency_key, ..Selection::all_of(owner) };
            if let Some(record) = self.select(&has_key, Page::NEWEST).await?.pop() {
                return (record.idempotency == create.idempotency)
                    .then_some(record)
                    .ok_or(Error::Mismatch);
            }
        }
        let (id, timeout, reboot, mut draft) =
            (ids::id(), Some(create.timeout), create.reboot, None);
        let is_image = !matches!(create.from, StartFrom::Template(_));
        if create.container.is_some() {
            let end_at = clock::after(create.timeout);
            let draft = Box::pin(self.draft(owner, &id, create)).await?;
            let (networks, joined) = self.join(&draft.record, draft.networks).await?;
            let add = |this: Arc<Self>| async move {
                let (_alone, _pins, _joined) = (alone, draft.snapshot, joined);
                this.add_stopped(Record { end_at, networks, ..draft.record }).await
            };
            return tasks.detached(self, add).await;
        }
        // All that is slow comes before the start. A client that gives up on it gets no sandbox.
        let prepare = Box::pin(async {
            draft = Some(self.draft(owner, &id, create).await?);
            steps.lap("template");
            Ok(())
        });
        let mut grant = admission.admit((owner, &id), purpose, Some(prepare)).await?;
        steps.lap("queue");
        let Draft { mut record, snapshot, warm, writes, networks, carried } =
            draft.ok_or_else(Error::panicked)?;
        // Only now, since a fork's children hold their memory while they wait for these locks.
        let joined;
        (record.networks, joined) = self.join(&record, networks).await?;
        let mode = if reboot { Mode::Boot } else { warm.mode() };
        let warm =
            self.services.take_warm(warm, &Launch::new(&snapshot, mode, timeout), &record).await?;
        record.id = warm.as_ref().map_or(record.id, |warm| warm.id.clone());
        Span::current().record("sandbox", &record.id);
        let holds;
        (holds, grant.locks) = writes.into_iter().unzip();
        grant.locks.extend(joined);
        let add = |this: Arc<Self>| async move {
            let _alone = alone;
            let launch = Launch::new(&snapshot, mode, timeout);
            let launch = Launch { warm, carried, is_fresh: launch.is_fresh || is_image, ..launch };
            this.add(record, launch, grant, holds).await
        };
        tasks.detached(self, add).await
    }

    /// Finds or makes all that a new sandbox starts from.
    async fn draft(&self, owner: &str, id: &str, mut create: Create) -> Result<Draft> {
        let library = &self.library;
        let egress = Box::pin(library.gateways.accept(owner, create.egress)).await?;
        let traffic = Box::pin(self.traffic(owner, &create.metadata)).await?;
        let networks = self.find_networks(owner, create.networks).await?;
        self.check_home(
            owner,
            networks.iter().map(|(it, _)| (&it.network_id, &it.group)).collect(),
        )
        .await?;
        if let Some(container) = &create.container {
            let usual = library.config.size.for_container(container.main.memory_bytes);
            let Size { cpus, memory_mib, .. } = create.size.or(usual);
            (create.size.cpus, create.size.memory_mib) = (Some(cpus), Some(memory_mib));
        }
        let OwnDefaults { init, boot_args, extension_params } = create.defaults;
        let origin =
            library.origin(owner, &create.from, create.size, create.mounts.len(), create.reboot);
        let Origin { template_id, template_name, snapshot, warm } = origin.await?;
        let mut record = Record {
            version: Version,
            id: id.to_owned(),
            owner: owner.to_owned(),
            template_id,
            template_name,
            parent: None,
            parent_turn: None,
            ancestors: Vec::new(),
            access_token: ids::token(),
            metadata: create.metadata,
            env: create.env,
            policy: create.policy,
            egress,
            traffic,
            tally: Default::default(),
            ingress: create.ingress.with_new_token(),
            volumes: Vec::new(),
            idempotency: create.idempotency,
            started_at: clock::now(),
            end_at: clock::now(),
            phase: Phase::Paused { at: clock::now() },
            manifest: snapshot.manifest.clone(),
            checkpoint: None,
            recovered_from: None,
            recovered_turn: None,
            turn: None,
            failure: None,
            storage_error: None,
            container: None,
            networks: Vec::new(),
            extension_params: (extension_params.map(check_params).transpose()?)
                .or_else(|| snapshot.manifest.defaults.extension_params.clone()),
            instance: None,
            node: None,
            tenure: 0,
        };
        if init.is_some() || boot_args.is_some() {
            let defaults = Arc::make_mut(&mut record.manifest.defaults);
            defaults.init = init.or(defaults.init.take());
            defaults.boot_args = boot_args.unwrap_or_else(|| defaults.boot_args.clone());
        }
        let (mut disks, mut writes) = (Vec::new(), Vec::new());
        create.mounts.sort_by_key(|mount| mount.path.len());
        if let Some(config) = create.container {
            let mut volumes = Vec::new();
            for Mount { path, read_only, of } in std::mem::take(&mut create.mounts) {
                let Content::Volume(name) = of else {
                    return Err(Error::Invalid("a container cannot have attachedDrives".into()));
                };
                library.volumes.named(owner, &name).await?;
                volumes.push(VolumeMount { name, path, read_only });
            }
            let (config, status) = (config.into(), Default::default());
            record.container = Some(Container { config, volumes, status }.into());
        }
        for Mount { path, read_only, of } in create.mounts {
            let is_hidden = |drive: &Drive| Path::new(&drive.path).starts_with(&path);
            if record.manifest.drives.iter().any(is_hidden) {
                return Err(Error::Invalid(format!(
                    "two drives would be at {path}; a snapshot keeps a copy of each that its sandbox had"
                )));
            }
            let disk = match of {
                Content::Volume(name) => {
                    let (disk, claim) =
                        library.volumes.mount(&mut record, &name, !read_only).await?;
                    writes.extend(claim);
                    disk
                }
                Content::Image { label, credentials, disk_mib } => {
                    let usual = if read_only { 64 } else { library.config.size.disk_mib };
                    library
                        .images
                        .cached_disk(owner, &label, credentials, disk_mib.unwrap_or(usual))
                        .await?
                }
                Content::Snapshot(id) if self.info(owner, &id).is_ok() => {
                    return Err(Error::Invalid(format!(
                        "{id} is a sandbox: attach a snapshot of it"
                    )));
                }
                Content::Snapshot(reference) => self.disk_of(owner, &reference).await?,
            };
            record.manifest.drives.push(disk.manifest.as_drive(path, read_only));
            disks.push(disk);
        }
        let snapshot =
            self.services.store.snapshot(record.manifest.clone(), snapshot.state.clone());
        let carried = match create.carry {
            Some(carry) => Some(Box::pin(self.to_carry(owner, carry, &record.manifest)).await?),
            None => None,
        };
        Ok(Draft { record, snapshot, warm, writes, networks, carried })
    }

    /// What `metadata` asks of the egress gateway, once that is ready for it.
    pub(super) async fn traffic(
        &self,
        owner: &str,
        metadata: &StringMap,
    ) -> Result<Option<Arc<Traffic>>> {
        let traffic = Traffic::from_labels(metadata)?;
        self.library.gateways.prepare(owner, &traffic).await?;
        Ok((!traffic.is_empty()).then(|| traffic.into()))
    }

    /// Starts a new sandbox that has been admitted, and its task.
    pub(super) async fn add(
        &self,
        record: Record,
        launch: Launch<'_>,
        mut grant: Grant,
        holds: Vec<Hold>,
    ) -> Result<Arc<Record>> {
        let services = &self.services;
        let _settling = self.settling(&record.id).await;
        let (record, vm) = services.start(record, launch, &grant).await?;
        for lock in &grant.locks {
            if let Err(error) = lock.check().await {
                services.report_stop(&record).await;
                vm.end().await;
                services.ownership.remove_later(&record);
                return Err(error);
            }
        }
        let (watch, record) = (Watch::new(&record.id, &services.history), Arc::new(record));
        services.history.mark(&record, Event::Created);
        services.table.keep_holds(&record.id, holds);
        Sandbox::new(services, (record.clone(), watch), State::Running(vm), grant.slot.take())
            .just_started()
            .spawn(None);
        self.wake_peers(&record).await;
        Ok(record)
    }

    /// Held while the catalog may give this node a sandbox that is not in its table yet.
    pub async fn settling(&self, id: &str) -> OwnedSemaphorePermit {
        self.services.tasks.locks.lock(format!("settle {id}")).await
    }
}
