//! From a request for a sandbox to the snapshot that it starts from.

use std::sync::Arc;

use coppice_image::Credentials;
use coppice_protocol::api::StringMap;
use coppice_vmm::{MAX_DRIVES, Machine};
use serde_json::json;

use crate::error::{Error, Result};
use crate::manifest::{Drive, Manifest, Version};
use crate::node::Node;
use crate::parts::Mode;
use crate::record::{self, Egress, Idempotency, Ingress, Phase, Policy, Record};
use crate::sandbox::Claims;
use crate::selection::Selection;
use crate::store::Snapshot;
use crate::templates::{Resolved, Size, Template};
use crate::{cache, ids};

pub struct Create {
    pub from: From,
    pub size: Wanted,
    pub mounts: Vec<Mount>,
    pub timeout: u32,
    pub metadata: StringMap,
    pub env: StringMap,
    pub policy: Policy,
    pub egress: Egress,
    pub ingress: Ingress,
    pub idempotency: Option<Idempotency>,
    /// Boot from the template's disk instead of restoring its memory.
    pub reboot: bool,
}

pub enum From {
    Template(String),
    Image(String, Option<Credentials>),
}

/// What is absent stays as the template has it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u64>,
}

impl Wanted {
    pub fn or(self, other: Size) -> Size {
        Size {
            cpus: self.cpus.unwrap_or(other.cpus),
            memory_mib: self.memory_mib.unwrap_or(other.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(other.disk_mib),
        }
    }

    /// `machine` with these CPUs and this memory, if the host can have that.
    pub(crate) fn machine(self, machine: Machine) -> Result<Machine> {
        let Machine { cpus, memory_mib, .. } = machine;
        let size = self.or(Size { cpus, memory_mib, ..Size::DEFAULT });
        if self.cpus.is_some() || self.memory_mib.is_some() || self.disk_mib.is_some() {
            size.check()?;
        }
        Ok(Machine { cpus: size.cpus, memory_mib: size.memory_mib, ..machine })
    }
}

pub struct Mount {
    pub path: String,
    pub read_only: bool,
    pub of: Content,
}

pub enum Content {
    Volume(String),
    Image { label: String, credentials: Option<Credentials>, disk_mib: Option<u64> },
}

/// What a sandbox starts from.
struct Origin {
    template_id: String,
    template_name: Option<String>,
    /// In the size that was asked for.
    snapshot: Arc<Snapshot>,
    /// It is no snapshot of a sandbox, whose processes would go on with their work in a warm VM.
    is_pristine: bool,
}

impl Node {
    pub async fn create(self: &Arc<Self>, owner: &str, mut create: Create) -> Result<Arc<Record>> {
        if create.policy.checkpoint_seconds.is_some() {
            let writes = |it: &Mount| !it.read_only && matches!(it.of, Content::Volume(_));
            if self.store.member.is_none() || create.mounts.iter().any(writes) {
                let why = "checkpointSeconds needs a cluster, and a sandbox that writes no volume";
                return Err(Error::Invalid(why.into()));
            }
        }
        let (mut alone, asked) = (None, std::time::Instant::now());
        let mut steps = self.steps("create");
        if let Some(asked) = &create.idempotency {
            alone = Some(self.store.exclusive(format!("create {owner} {}", asked.key)).await?);
            let idempotency_key = Some(asked.key.clone());
            let has_key = Selection { idempotency_key, ..Selection::all_of(owner) };
            if let Some(record) = self.select_one(&has_key).await? {
                return (record.idempotency == create.idempotency)
                    .then_some(record)
                    .ok_or(Error::Mismatch);
            }
        }
        // All that is slow comes first. A client that gives up on it gets no sandbox.
        let mut claims = Claims::of(self.keys.take_slot(owner)?);
        let Origin { template_id, template_name, snapshot, is_pristine } =
            self.origin(owner, &create).await?;
        let mut record = Record {
            version: Version,
            id: ids::id(),
            owner: owner.to_owned(),
            template_id,
            template_name,
            parent: None,
            access_token: ids::token(),
            metadata: create.metadata,
            env: create.env,
            policy: create.policy,
            egress: create.egress,
            ingress: create.ingress.with_new_token(),
            volumes: Vec::new(),
            idempotency: create.idempotency,
            started_at: record::now(),
            end_at: record::now(),
            phase: Phase::Paused { at: record::now() },
            manifest: snapshot.manifest.clone(),
            checkpoint: None,
            recovered_from: None,
            node: None,
            tenure: 0,
        };
        let mut disks = Vec::new();
        create.mounts.sort_by_key(|mount| mount.path.len());
        for Mount { path, read_only, of } in create.mounts {
            let is_hidden = |drive: &Drive| std::path::Path::new(&drive.path).starts_with(&path);
            if record.manifest.drives.iter().any(is_hidden) {
                return Err(Error::Invalid(format!(
                    "two drives would be at {path}; a snapshot keeps a copy of each that its sandbox had"
                )));
            }
            let disk = match of {
                Content::Volume(name) => {
                    self.mount_volume(&mut record, &mut claims, &name, !read_only).await?
                }
                Content::Image { label, credentials, disk_mib } => {
                    let disk_mib =
                        disk_mib.unwrap_or(if read_only { 64 } else { self.config.size.disk_mib });
                    self.cached_image(owner, &label, credentials, disk_mib).await?
                }
            };
            record.manifest.drives.push(disk.manifest.as_drive(path, read_only));
            disks.push(disk);
        }
        let snapshot = self.store.snapshot(record.manifest.clone(), snapshot.state.clone());
        let mode = if create.reboot { Mode::Boot } else { Mode::Shared };
        steps.lap("template");
        let room = self.room(owner, asked).await?;
        steps.lap("queue");
        let has_memory = mode.memory_of(&snapshot).is_some();
        let is_usual = is_pristine && has_memory && record.manifest.drives.is_empty();
        // A create that is refused must not use up a warm VM.
        if let Some(most) = self.keys.quota(owner).filter(|_| self.store.member.is_some()) {
            self.check_shared_quota(&record, most).await?;
        }
        let warm = is_usual.then(|| self.pool.warm.take(&snapshot)).flatten();
        record.id = warm.as_ref().map_or(record.id, |warm| warm.id.clone());
        tracing::Span::current().record("sandbox", &record.id);
        self.detached(|node| async move {
            let _held = (alone, room);
            node.add(record, &snapshot, mode, warm, create.timeout, claims).await
        })
        .await
    }

    async fn origin(self: &Arc<Self>, owner: &str, create: &Create) -> Result<Origin> {
        let machine = |manifest: &Manifest| {
            let drives = u8::try_from(manifest.drives.len() + create.mounts.len()).ok();
            let many =
                || Error::Invalid(format!("a sandbox may have {MAX_DRIVES} volumes and drives"));
            let drives = drives.filter(|&count| count <= MAX_DRIVES).ok_or_else(many)?;
            let spare_drives = manifest.machine.spare_drives.max(drives);
            create.size.machine(Machine { spare_drives, ..manifest.machine })
        };
        match &create.from {
            From::Image(label, credentials) => {
                let size = create.size.or(self.config.size);
                size.check()?;
                let disk =
                    self.cached_image(owner, label, credentials.clone(), size.disk_mib).await?;
                let machine = Machine {
                    cpus: size.cpus,
                    memory_mib: size.memory_mib,
                    ..machine(&disk.manifest)?
                };
                let (node, key) = (
                    self.clone(),
                    self.boot_key(json!(["boot", disk.manifest.disk.layers, machine])),
                );
                let boot = async move {
                    node.boot(&node.sized(&disk, machine), &Default::default(), &|_| {}).await
                };
                Ok(Origin {
                    template_id: format!("image{:.16}", ids::digest(label)),
                    template_name: Some(label.clone()),
                    snapshot: self.cached(owner, key, boot).await?,
                    is_pristine: true,
                })
            }
            From::Template(reference) => {
                let (template, snapshot) = self.runnable(owner, reference).await?;
                let (key, machine) = (template.key.clone(), machine(&snapshot.manifest)?);
                Ok(Origin {
                    template_id: key.id,
                    template_name: key.name,
                    is_pristine: template.record.image.is_some(),
                    snapshot: self.resize(owner, template, snapshot, machine, create).await?,
                })
            }
        }
    }

    async fn resize(
        self: &Arc<Self>,
        owner: &str,
        template: Template,
        snapshot: Arc<Snapshot>,
        machine: Machine,
        create: &Create,
    ) -> Result<Arc<Snapshot>> {
        let Some(image) = template.record.image.clone() else {
            if create.size.disk_mib.is_some() {
                self.unbooted(&template, create.size.disk_mib).await?;
            }
            return self.resize_saved(snapshot, machine, create.reboot);
        };
        let limits = [
            ("cpuCount", machine.cpus, image.most_cpus),
            ("memoryMB", machine.memory_mib, image.most_memory_mib),
        ];
        for (field, asked, most) in limits {
            if let Some(most) = most.filter(|&most| asked > most) {
                return Err(Error::Invalid(format!(
                    "{field} is {asked}, and the template allows {most}"
                )));
            }
        }
        let disk_mib = create.size.disk_mib.filter(|&asked| asked != image.size.disk_mib);
        if machine == snapshot.manifest.machine && disk_mib.is_none() {
            return Ok(snapshot);
        }
        let (node, key) =
            (self.clone(), self.boot_key(json!(["size", template.record.id, machine, disk_mib])));
        let boot = async move {
            let (disk, _pins) = (node.unbooted(&template, disk_mib).await?, snapshot);
            node.boot(&node.sized(&disk, machine), &image.startup, &|_| {}).await
        };
        self.cached(owner, key, boot).await
    }

    /// Saved memory has the size that it has. A disk can boot in any.
    pub(crate) fn resize_saved(
        &self,
        saved: Arc<Snapshot>,
        machine: Machine,
        reboot: bool,
    ) -> Result<Arc<Snapshot>> {
        let Machine { cpus, memory_mib, spare_drives, .. } = saved.manifest.machine;
        if machine == saved.manifest.machine {
            Ok(saved)
        } else if reboot || saved.manifest.memory.is_none() {
            Ok(self.sized(&saved, machine))
        } else {
            Err(Error::Invalid(format!(
                "its saved memory has cpuCount {cpus}, memoryMB {memory_mib} and room for {spare_drives} \
                 drives: to boot its disk in another size, add `memory: false`"
            )))
        }
    }

    pub(crate) fn sized(&self, disk: &Snapshot, machine: Machine) -> Arc<Snapshot> {
        self.store
            .snapshot(Manifest { machine, memory: None, ..disk.manifest.clone() }, Arc::default())
    }

    /// The image that `label` names now, as a disk with this much free space.
    async fn cached_image(
        self: &Arc<Self>,
        owner: &str,
        label: &str,
        credentials: Option<Credentials>,
        disk_mib: u64,
    ) -> Result<Arc<Snapshot>> {
        let size = Size { disk_mib, ..self.config.size };
        size.check()?;
        self.store.access(owner, None).permits(label)?;
        let found = self.recent_image(owner, label, credentials, None).await?;
        let key = cache::key(json!(["image", found.image.digest, found.image.layers, disk_mib]));
        let node = self.clone();
        let grow = async move {
            let Resolved { image, pins: _pins, .. } = found;
            node.disk_of(image, size).await
        };
        self.cached(owner, key, grow).await
    }
}
