//! From what a create names to the snapshot that it starts from.

use std::sync::Arc;

use coppice_image::Credentials;
use coppice_machine::{Source, WarmSpec};
use coppice_model::{Chain, Defaults, Error, Manifest, Result, Wanted, ids};
use coppice_protocol::error_chain;
use coppice_protocol::images::template_id;
use coppice_recipe::Startup;
use coppice_store::Snapshot;
use coppice_vmm::{MAX_DRIVES, Machine};
use serde_json::json;

use crate::library::Library;
use crate::templates::Template;

/// An image is hot from this many starts between two rounds of expiry. It is more than a usual
/// group of rollouts, after which most images are not started again.
const HOT_STARTS: u32 = 20;

pub enum StartFrom {
    Template(String),
    Image(String, Option<Credentials>),
    /// One of the owner's named images, for a container. Only its disk is made ready.
    Named {
        id: String,
        label: String,
    },
}

/// What a sandbox starts from.
pub struct Origin {
    pub template_id: String,
    pub template_name: Option<String>,
    /// In the size that was asked for.
    pub snapshot: Arc<Snapshot>,
    /// The warm VMs that can serve it.
    pub warm: WarmSpec,
}

impl Library {
    /// The snapshot has room for `mounts` more drives. With `reboot` only its disk will be used.
    pub async fn origin(
        self: &Arc<Self>,
        owner: &str,
        from: &StartFrom,
        size: Wanted,
        mounts: usize,
        reboot: bool,
    ) -> Result<Origin> {
        let machine = |manifest: &Manifest| {
            let drives = u8::try_from(manifest.drives.len() + mounts).ok();
            let many =
                || Error::Invalid(format!("a sandbox may have {MAX_DRIVES} volumes and drives"));
            let drives = drives.filter(|&count| count <= MAX_DRIVES).ok_or_else(many)?;
            let spare_drives = manifest.machine.spare_drives.max(drives);
            size.machine(Machine { spare_drives, ..manifest.machine })
        };
        match from {
            StartFrom::Image(label, credentials) => {
                let size = size.or(self.config.size);
                size.check()?;
                let login = credentials.clone();
                let disk = self.images.cached_disk(owner, label, login, size.disk_mib).await?;
                let machine = Machine {
                    cpus: size.cpus,
                    memory_mib: size.memory_mib,
                    ..machine(&disk.manifest)?
                };
                let disk = self.store.to_boot(&disk, machine);
                let (snapshot, warm) = match reboot {
                    true => (disk.clone(), WarmSpec::new(disk, Source::Template)),
                    false => self.image_to_start(owner, disk, Startup::default()).await?,
                };
                let template_id = format!("image{:.16}", ids::digest(label));
                Ok(Origin { template_id, template_name: Some(label.clone()), snapshot, warm })
            }
            StartFrom::Named { id, label } => {
                let disk = self.images.named_disk(owner, id, size.disk_mib).await?;
                let mut manifest =
                    Manifest { machine: Machine::new(1, 0), ..disk.manifest.clone() };
                manifest.machine = machine(&manifest)?;
                (manifest.disk.base, manifest.origin) = (manifest.disk.layers.len(), Vec::new());
                // A container names its own, and these serve only to warm a hot image up.
                manifest.defaults =
                    Defaults { user: Some("root".into()), ..Defaults::default() }.into();
                let snapshot = self.store.snapshot(manifest, Arc::default());
                let warm = WarmSpec::new(snapshot.clone(), Source::Template);
                Ok(Origin {
                    template_id: template_id(id),
                    template_name: Some(label.clone()),
                    snapshot,
                    warm,
                })
            }
            StartFrom::Template(reference) => {
                let (template, snapshot) = self.booter.runnable(owner, reference).await?;
                let (key, machine) = (template.key.clone(), machine(&snapshot.manifest)?);
                let source = if template.record.image.is_some() {
                    Source::Template
                } else {
                    Source::Sandbox
                };
                let snapshot =
                    self.resize(owner, template, snapshot, machine, size.disk_mib, reboot).await?;
                let manifest = snapshot.manifest.with_origin(&snapshot.manifest.disk.layers);
                let snapshot = self.store.snapshot(manifest, snapshot.state.clone());
                let warm = WarmSpec::new(snapshot.clone(), source);
                Ok(Origin { template_id: key.id, template_name: key.name, snapshot, warm })
            }
        }
    }

    /// What a stopped container starts from. The snapshot has none of its drives.
    pub async fn container_to_start(
        self: &Arc<Self>,
        owner: &str,
        stopped: &Manifest,
    ) -> Result<(Arc<Snapshot>, WarmSpec)> {
        let disk =
            self.store.snapshot(Manifest { drives: Vec::new(), ..stopped.clone() }, Arc::default());
        self.image_to_start(owner, disk, Startup { adds_no_user: true, ..Startup::default() }).await
    }

    /// An image starts under a generic guest, unless it has been hot and so has a snapshot of its
    /// own. Sandboxes of that share what a shell reads, and their first command is quicker.
    async fn image_to_start(
        self: &Arc<Self>,
        owner: &str,
        disk: Arc<Snapshot>,
        startup: Startup,
    ) -> Result<(Arc<Snapshot>, WarmSpec)> {
        let Manifest { disk: Chain { layers, .. }, machine, .. } = &disk.manifest;
        let kind = if startup.adds_no_user { "container" } else { "boot" };
        let key = self.cache.boot_key(json!([kind, layers, machine]));
        if let Some(own) = self.cache.recall(owner, &key).await? {
            return Ok((own.clone(), WarmSpec::new(own, Source::Template)));
        }
        let generic = self.booter.generic_guest_for(owner, &disk.manifest).await?;
        let snapshot = self.booter.under(&generic, &disk.manifest);
        let turns_hot = |key: String| {
            *self.image_starts.lock().entry(key).and_modify(|it| *it += 1).or_insert(1)
                == HOT_STARTS
        };
        let is_image_hot = turns_hot(key.clone());
        if turns_hot(self.booter.generic_key(&disk.manifest)) || is_image_hot {
            let (booter, cache, owner) =
                (self.booter.clone(), self.cache.clone(), owner.to_owned());
            let tasks = self.tasks.clone();
            let improve = async move {
                booter.settle_generic_guest(&disk.manifest).await?;
                if is_image_hot {
                    let boot = async move {
                        booter.boot(&disk, (&startup, &Default::default()), &|_| {}).await
                    };
                    cache.get_or_make(&owner, key, Box::pin(boot)).await?;
                }
                Ok(())
            };
            self.tasks.spawn(Box::pin(async move {
                if let Err(error) = tasks.until_closing(improve).await {
                    tracing::info!(error = error_chain(&error), "a hot image gets no snapshot");
                }
            }));
        }
        Ok((snapshot, WarmSpec::new(generic, Source::GenericGuest)))
    }

    async fn resize(
        self: &Arc<Self>,
        owner: &str,
        template: Template,
        snapshot: Arc<Snapshot>,
        machine: Machine,
        disk_mib: Option<u64>,
        reboot: bool,
    ) -> Result<Arc<Snapshot>> {
        let Some(image) = template.record.image.clone() else {
            if disk_mib.is_some() {
                self.booter.unbooted(&template, disk_mib).await?;
            }
            return self.store.resize(snapshot, machine, reboot);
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
        let disk_mib = disk_mib.filter(|&asked| asked != image.size.disk_mib);
        if machine == snapshot.manifest.machine && disk_mib.is_none() {
            return Ok(snapshot);
        }
        let key = self.cache.boot_key(json!(["size", template.record.id, machine, disk_mib]));
        let this = self.clone();
        let boot = async move {
            let (disk, _pins) = (this.booter.unbooted(&template, disk_mib).await?, snapshot);
            this.booter.boot_template(&template, &image, &this.store.to_boot(&disk, machine)).await
        };
        self.cache.get_or_make(owner, key, Box::pin(boot)).await
    }
}
