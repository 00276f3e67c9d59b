//! From what a create names to the snapshot that it starts from.

use std::sync::Arc;

use coppice_image::Credentials;
use coppice_model::{Error, Manifest, Result, Wanted, ids};
use coppice_recipe::Startup;
use coppice_store::Snapshot;
use coppice_vmm::{MAX_DRIVES, Machine};
use serde_json::json;

use crate::library::Library;
use crate::templates::Template;

pub enum StartFrom {
    Template(String),
    Image(String, Option<Credentials>),
}

/// What a sandbox starts from.
pub struct Origin {
    pub template_id: String,
    pub template_name: Option<String>,
    /// In the size that was asked for.
    pub snapshot: Arc<Snapshot>,
    /// It is no snapshot of a sandbox, whose processes would go on with their work in a warm VM.
    pub is_pristine: bool,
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
                let key = self.cache.boot_key(json!(["boot", disk.manifest.disk.layers, machine]));
                let this = self.clone();
                let boot = async move {
                    let sized = this.store.to_boot(&disk, machine);
                    this.booter.boot(&sized, &Startup::default(), &|_| {}).await
                };
                Ok(Origin {
                    template_id: format!("image{:.16}", ids::digest(label)),
                    template_name: Some(label.clone()),
                    snapshot: self.cache.get_or_make(owner, key, Box::pin(boot)).await?,
                    is_pristine: true,
                })
            }
            StartFrom::Template(reference) => {
                let (template, snapshot) = self.booter.runnable(owner, reference).await?;
                let (key, machine) = (template.key.clone(), machine(&snapshot.manifest)?);
                Ok(Origin {
                    template_id: key.id,
                    template_name: key.name,
                    is_pristine: template.record.image.is_some(),
                    snapshot: self
                        .resize(owner, template, snapshot, machine, size.disk_mib, reboot)
                        .await?,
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
            this.booter.boot(&this.store.to_boot(&disk, machine), &image.startup, &|_| {}).await
        };
        self.cache.get_or_make(owner, key, Box::pin(boot)).await
    }
}
