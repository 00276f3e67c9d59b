//! `coppice setup`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_assets::SetupOptions;
use coppice_image::LocalImage;
use coppice_library::Source;
use coppice_model::{Error, OPERATOR, Size};
use coppice_orchestrator::{Config, Node};
use coppice_protocol::templates::BASE;
use coppice_store::DataDir;

use super::settings::Settings;
use crate::exit::Stopped;
use crate::output::print;
use crate::progress::Bar;

#[derive(clap::Args)]
pub struct Setup {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    options: SetupOptions,
}

impl Setup {
    pub async fn run(self) -> Result<()> {
        let settings = self.settings;
        settings.size(Size::DEFAULT).check()?;
        let (bar, stop) = (Arc::new(Bar::new()), super::stop_on_signal()?);
        let assets = settings.assets()?;
        let installed = stop.run_until_cancelled(assets.install(&self.options, &*bar)).await;
        let installed = installed.ok_or(Stopped(libc::SIGINT))??;
        bar.clear();
        installed.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        // Beside a running node setup ends early, and must still fail if no engine could be used.
        settings.choose_engine()?;

        let leave = |why: String| {
            print(format!(
                "{why}: the kernel and tools are up to date, and `base` is left as it is\n"
            ))
        };
        let data_dir = match DataDir::lock(&settings.data_dir).await {
            Err(Error::Conflict(busy)) => return leave(busy).await,
            data_dir => data_dir?,
        };
        super::files::own_key(data_dir.path())?;
        let config = Config { network: None, ..settings.node_config()? };
        let (engine, block) = (config.engine, config.block);
        let joining = settings.joining()?;
        let (node, _) = match super::open(data_dir, config, joining.as_ref()).await {
            // Setup runs before each start there, also of a node that has crashed.
            Err(Error::Conflict(_)) if joining.is_some() => {
                return leave("this node has running sandboxes".into()).await;
            }
            node => node?,
        };
        let built = stop
            .run_until_cancelled(ensure_base(&node, &settings, &installed.base_rootfs, &bar))
            .await;
        node.close().await?;
        built.ok_or(Stopped(libc::SIGINT))??;
        bar.clear();
        print(format!(
            "Ready: `base` runs on {engine}, with disks through {block}. Next: coppice serve\n"
        ))
        .await
    }
}

/// Builds `base`, unless that would give what is there, or the user has put another image there.
pub async fn ensure_base(
    node: &Arc<Node>,
    settings: &Settings,
    rootfs: &Path,
    bar: &Arc<Bar>,
) -> Result<()> {
    const LABEL: &str = "coppice-base@";
    let label = format!("{LABEL}{:.12}", rootfs.file_name().unwrap_or_default().to_string_lossy());
    let mut size = settings.size(Size::DEFAULT);
    match node.library.templates.get(OPERATOR, BASE).await {
        Ok((template, _)) => {
            let Some(image) = template.record.image.as_ref().filter(|i| i.label.starts_with(LABEL))
            else {
                tracing::warn!("`base` was not made by setup, and is left as it is");
                return Ok(());
            };
            size = settings.size(image.size);
            if image.label == label && image.size == size {
                bar.progress("base: bring up to date", 0, 0);
                let renewed = node.library.booter.renew(OPERATOR, BASE).await;
                return renewed.context("cannot boot the template `base`");
            }
        }
        Err(Error::NotFound(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let image = LocalImage::from_rootfs_tar(rootfs, coppice_image::Config::default())?;
    let (reader, writer) = std::io::pipe()?;
    // If this fails, the import finds its stream cut short.
    std::thread::spawn(move || image.export(writer));
    let source = Source::Stream(Box::new(reader));
    let bar = bar.clone();
    let progress = Arc::new(move |step: &str, done, total| {
        bar.progress(&format!("base: {step}"), done, total)
    });
    let build = node.library.pull(OPERATOR, BASE, size, label, source, progress).await?;
    build.await.map(drop).context("cannot build the template `base`")
}
