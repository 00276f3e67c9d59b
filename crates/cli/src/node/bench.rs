//! `coppice bench`.

use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coppice_orchestrator::{Config, Node};
use coppice_store::DataDir;

use super::settings::Settings;
use super::{front, setup};
use crate::exit::Stopped;
use crate::output::print;
use crate::progress::Bar;

#[derive(clap::Args)]
pub struct Bench {
    /// Print JSON, as when the output is not a terminal
    #[arg(long)]
    json: bool,
    /// Also write report.json, and report.html with plots, into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    options: coppice_bench::Options,
    #[command(flatten)]
    settings: Settings,
}

impl Bench {
    pub async fn run(self) -> Result<()> {
        let settings = self.settings;
        let (mut config, rootfs) = (settings.node_config()?, settings.assets()?.base_rootfs()?);
        if let Some(out) = &self.out {
            std::fs::create_dir_all(out)
                .with_context(|| format!("cannot make {}", out.display()))?;
        }
        let home = DataDir::create(&settings.data_dir)?;
        let scratch = tempfile::Builder::new().prefix("bench-").tempdir_in(&home)?;
        // A data folder of its own leaves the user's sandboxes and templates, and their node, alone.
        let data_dir = DataDir::lock(&scratch.path().join("node")).await?;
        std::os::unix::fs::symlink(DataDir::assets(&home), DataDir::assets(data_dir.path()))?;

        let (bar, interrupt) = (Arc::new(Bar::new()), super::stop_on_signal()?);

        let model = front::listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let opening = model.local_addr()?.to_string().parse().map_err(anyhow::Error::msg)?;
        config.network.iter_mut().for_each(|network| network.open = vec![Clone::clone(&opening)]);
        config.webhooks = Default::default();
        config.storage = Default::default();
        let folder = data_dir.path().to_owned();
        let node = Node::open(data_dir, Config { network: None, ..config.clone() }).await?;
        let made = interrupt
            .run_until_cancelled(setup::ensure_base(&node, &settings, &rootfs, &bar))
            .await;
        node.close().await?;
        drop(node);
        made.ok_or(Stopped(libc::SIGINT))??;

        let target = coppice_bench::Target {
            folder: &folder,
            config,
            interrupt: interrupt.clone(),
            model: &model,
            assets: &DataDir::assets(&home),
            rootfs: &rootfs,
        };
        let progress = |step: &str| bar.progress(step, 0, 0);
        let report = coppice_bench::run(&target, &self.options, scratch.path(), &progress).await;
        ensure!(!interrupt.is_cancelled(), Stopped(libc::SIGINT));
        let report = report?;
        bar.clear();
        let json = serde_json::to_string_pretty(&report)? + "\n";
        let wants_json = self.json || !std::io::stdout().is_terminal();
        print(if wants_json { json.clone() } else { format!("{report}\n") }).await?;
        for (name, text) in [("report.json", json), ("report.html", report.html())] {
            let Some(path) = self.out.as_ref().map(|out| out.join(name)) else { break };
            std::fs::write(&path, text)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}
