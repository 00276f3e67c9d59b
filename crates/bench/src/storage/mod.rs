//! Images, the repository and the cache, against real servers behind a slow link.

mod blocks;
mod catalog;
mod first_start;
mod guest_disk;
mod images;
mod link;
mod nodes;
mod servers;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_protocol::api::{NewSandbox, NewSnapshot};
use coppice_protocol::storage::{Convert, Push};
use tokio::time::sleep;

pub(crate) use self::first_start::Registry;
use self::images::Images;
use self::nodes::Child;
use self::servers::S3;
use crate::subject::from_template;
use crate::{Run, sample};

const IMPORT: &str = "python3 -c 'import json'";
const MIB: f64 = (1 << 20) as f64;
/// Longer than a node records a start for.
const RECORDING: Duration = Duration::from_secs(12);

fn from_image(image: &str) -> NewSandbox {
    NewSandbox { image: Some(image.into()), ..NewSandbox::default() }
}

/// The disk space of the files in a folder.
fn space(folder: &Path) -> f64 {
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let blocks = files.filter_map(|file| file.metadata().ok());
    blocks.map(|file| std::os::unix::fs::MetadataExt::blocks(&file) * 512).sum::<u64>() as f64 / MIB
}

impl Run<'_> {
    /// Each sample has a node of its own, with nothing in its folder but assets.
    pub(crate) async fn cold_images(&mut self) -> Result<()> {
        let images = Images::start(self).await?;
        let plain = images.publish("plain", images.to_reach(self.options.image_mib)?).await?;
        let target = images.direct("converted");
        let push = Push { image: Some(images.direct("plain")), target, ..Push::default() };
        self.coppice.client.push(&push).await?;

        let [mut unpacked, mut lazy, mut shares, mut streamed, mut with_boot] =
            [const { Vec::new() }; 5];
        for _ in 0..self.options.rounds.min(3) {
            let folder = tempfile::tempdir_in(self.scratch)?;
            let unpack = sample(images.unpack(&plain, folder.path())).await?.0;
            drop(folder);
            rustix::fs::sync();
            unpacked.push(unpack);

            let node = Child::empty(self, &[]).await?;
            let before = images.link.bytes();
            let start = node.api.start(from_image(&images.slow("converted")), IMPORT);
            lazy.push(sample(start).await?.0);
            let size = node.api.client.storage().await?.registries.bytes;
            shares.push(100.0 * (images.link.bytes() - before) as f64 / size as f64);
            node.stop().await?;

            let node = Child::empty(self, &[]).await?;
            streamed.push(sample(node.api.start(from_image(&plain), IMPORT)).await?.0);
            let boot = NewSandbox { memory: Some(false), ..from_image(&plain) };
            with_boot.push(unpack + sample(node.api.start(boot, IMPORT)).await?.0);
            node.stop().await?;
        }
        self.report.add("fetched of a converted image", "%", &shares).at_most(15.0);
        let lazy = self.report.add("start of a converted image", "ms", &lazy);
        lazy.against("skopeo and umoci", &unpacked).within(0.25);
        let streamed = self.report.add("start of a plain image", "ms", &streamed);
        streamed.against("those and a boot", &with_boot).within(1.0);
        Ok(())
    }

    pub(crate) async fn cold_template(&mut self) -> Result<()> {
        let (images, s3) = (Images::start(self).await?, S3::start(self.scratch).await?);
        let folder = tempfile::tempdir_in(self.scratch)?;
        let catalog = folder.path().join("catalog.db");
        let flags = ["--store", &s3.url(), "--catalog", &catalog.to_string_lossy()];
        let first = Child::empty(self, &flags).await?;
        let source = first.api.start(from_image(&images.publish("base", 0).await?), "true").await?;
        let made = first.api.client.snapshot(&source.sandbox_id, &NewSnapshot::default()).await?;
        let new = || from_template(&made.snapshot_id);
        first.api.kill(&source).await?;
        first.api.kill(&first.api.start(new(), "true").await?).await?;
        sleep(RECORDING).await;
        first.stop().await?;

        let (mut cold, mut warm) = (Vec::new(), Vec::new());
        for _ in 0..self.options.rounds.min(5) {
            let node = Child::empty(self, &flags).await?;
            for samples in [&mut cold, &mut warm] {
                let (time, sandbox) = sample(node.api.start(new(), "true")).await?;
                node.api.kill(&sandbox).await?;
                samples.push(time);
            }
            node.stop().await?;
        }
        let limit = crate::report::median(&warm) + 1000.0;
        let cold = self.report.add("restore from S3, and a command", "ms", &cold);
        cold.against("a warm cache", &warm).at_most(limit);
        Ok(())
    }

    /// Each image adds 1 MiB that does not compress.
    pub(crate) async fn shared_base(&mut self) -> Result<()> {
        const COUNT: u32 = 20;
        let (images, s3) = (Images::start(self).await?, S3::start(self.scratch).await?);
        let node = Child::empty(self, &["--store", &s3.url()]).await?;
        let convert = async |image| {
            node.api.client.convert(&Convert { image, ..Convert::default() }).await?;
            anyhow::Ok(())
        };
        convert(images.publish("base", 0).await?).await?;
        let (base, mut names) = (s3.stored_mib().await?, Vec::new());
        for number in 0..COUNT {
            names.push(images.publish_noise(&format!("image{number}"), 1).await?);
        }
        self.several(names, convert).await?;
        let stored = self.report.add("20 images on one base", "MiB", &[s3.stored_mib().await?]);
        stored.against("base and differences", &[base + f64::from(COUNT)]).within(1.1);
        node.stop().await
    }

    /// Each guest checks a part of what only its image has.
    pub(crate) async fn small_cache(&mut self) -> Result<()> {
        const CACHE_MIB: u32 = 256;
        const COUNT: u32 = 10;
        let (images, s3) = (Images::start(self).await?, S3::start(self.scratch).await?);
        let flags = ["--store", &s3.url(), "--cache-size", &CACHE_MIB.to_string()];
        let node = Child::empty(self, &flags).await?;
        let (layers, mut settled, mut peak) = (node.folder.path().join("layers"), 0f64, 0f64);
        let work = async {
            for number in 0..COUNT {
                let image = images.publish(&format!("image{number}"), CACHE_MIB).await?;
                let check = "cd /opt/data/0 && sha256sum --quiet -c sums";
                node.api.kill(&node.api.start(from_image(&image), check).await?).await?;
                node.await_uploads().await?;
                settled = settled.max(space(&layers));
            }
            anyhow::Ok(())
        };
        let watch = async {
            loop {
                peak = peak.max(space(&layers));
                sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! { done = work => done?, never = watch => never };
        let stored = node.api.client.storage().await?.repository.map_or(0, |it| it.layer_bytes);
        ensure!(stored >> 20 >= u64::from(COUNT * CACHE_MIB), "the images were too small");
        self.report
            .add("layers on disk between images", "MiB", &[settled])
            .at_most(CACHE_MIB.into());
        self.report.add("the same with what is not uploaded", "MiB", &[peak]);
        node.stop().await
    }
}
