//! Publishes images, templates and snapshots as overlaybd images.
//!
//! The layers that a guest wrote are never sent: they hold deleted files, swapped pages and the
//! journal. A helper VM reads the files from them, and the host converts those like an image layer.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::Arc;

use coppice_image::{Config, Credentials};
use coppice_layers::LayerId;
use coppice_machine::Command;
use coppice_model::{Chain, Context, Defaults, Drive, Manifest, Result, Size};
use coppice_store::Snapshot;
use coppice_tasks::blocking;

use crate::images::Fallback;
use crate::library::Library;

const EXPORT: &str = include_str!("export.sh");

/// What to publish.
pub enum Pushed {
    Template(String),
    Image(String, Option<Credentials>),
}

impl Library {
    /// Returns the new image's reference by digest.
    pub async fn push(
        self: &Arc<Self>,
        owner: &str,
        what: Pushed,
        target: &str,
        credentials: Option<Credentials>,
    ) -> Result<String> {
        let access = self.store.access(owner, credentials);
        access.permits(target)?;
        let _turn = self.tasks.locks.turn(format!("pushing for {owner}"), self.tasks.cores).await;
        let (disk, config) = match what {
            Pushed::Image(label, login) => {
                let found =
                    self.images.resolve(owner, &label, login, Fallback::Never, None).await?;
                // Other runtimes cannot grow it, so it gets its free space here.
                let size = self.config.size;
                let disk = self.images.grow(found.image.layers, size, Defaults::default(), None);
                (disk.await?, found.image.config)
            }
            Pushed::Template(reference) => {
                let (template, _pins) = self.templates.get(owner, &reference).await?;
                let disk = self.booter.unbooted(&template, None).await?;
                let Defaults { env, user, workdir, .. } = Defaults::clone(&disk.manifest.defaults);
                let disk = self.tasks.until_closing(Box::pin(self.files_only(disk))).await?;
                (disk, Config { env, user, workdir, ..Config::default() })
            }
        };
        let (stack, scratch) = ((&self.store.dir, &*disk.manifest.disk.layers), &self.scratch);
        let push = async { Ok(coppice_image::push(target, access, stack, config, scratch).await?) };
        self.tasks.until_closing(push).await
    }

    /// A disk with the same files and size, and with no block that a guest wrote.
    async fn files_only(self: &Arc<Self>, disk: Arc<Snapshot>) -> Result<Arc<Snapshot>> {
        let Chain { layers, base } = &disk.manifest.disk;
        self.store.summon(layers).await?;
        let (dir, mut image) = (self.store.dir.clone(), layers[..*base].to_vec());
        let converted = move || {
            image.truncate(coppice_image::count_converted(&dir, &image)?);
            Result::Ok(image)
        };
        let mut image = blocking(converted).await?;
        if image == *layers {
            return Ok(disk);
        }

        let mut tar = self.export(&disk.manifest, &image).await?;
        let mut flag = [0];
        tar.rewind().and_then(|()| tar.read_exact(&mut flag)).step("read the disk's files")?;
        if flag != *b"+" {
            image.clear();
        }
        let (dir, below, top) = (self.store.dir.clone(), image.clone(), LayerId::random());
        let pins = self.store.pin(&[top]);
        let add = move || coppice_image::add_files(&dir, &below, tar, top).map(|size| (size, pins));
        let (bytes, _pins) = blocking(add).await?;
        image.push(top);
        let disk_mib = disk.manifest.disk_bytes.saturating_sub(bytes) >> 20;
        let size = Size { disk_mib, ..self.config.size };
        self.images.grow(image, size, Defaults::default(), None).await
    }

    /// What [`EXPORT`] writes for a disk, whose bottom layers are `image`.
    async fn export(self: &Arc<Self>, disk: &Manifest, image: &[LayerId]) -> Result<File> {
        let mut drives = vec![disk.as_drive("/mnt/disk".into(), true)];
        if !image.is_empty() {
            let (dir, layers) = (self.store.dir.clone(), image.to_vec());
            let bytes = blocking(move || dir.stack(&layers).map(|stack| stack.size())).await?;
            let chain = Chain { layers: image.to_vec(), base: image.len() };
            drives.push(Drive { chain, bytes, path: "/mnt/image".into(), read_only: true });
        }
        let mut tar = tempfile::tempfile_in(&self.scratch).step("make a scratch file")?;

        let room = self.booter.room_to_build().await?;
        let (helper, shell) = self.booter.start_helper("disk", drives).await?;
        drop(room);
        // A crafted file system can list files without end.
        let mut left = 2 * disk.disk_bytes;
        let save = |bytes: &[u8]| {
            let too_much = || io::Error::other("they are far larger than the disk");
            left = left.checked_sub(bytes.len() as u64).ok_or_else(too_much)?;
            tar.write_all(bytes)
        };
        let exported = tokio::select! {
            exported = shell.pipe(Command::script(EXPORT, &[]), save) => exported,
            reason = helper.lost() => Err(io::Error::other(reason)),
        };
        helper.end().await;
        exported.step("read the disk's files").map(|()| tar)
    }
}
