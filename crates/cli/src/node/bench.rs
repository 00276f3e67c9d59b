//! `coppice bench`.

use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_api::Api;
use coppice_assets::Progress;
use coppice_model::ids::secret;
use coppice_orchestrator::Node;
use coppice_store::DataDir;
use tokio_util::sync::CancellationToken;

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
        let listener = front::listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let (url, key) = (front::local_url(listener.local_addr()?), secret());
        let model = front::listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let opening = model.local_addr()?.to_string().parse().map_err(anyhow::Error::msg)?;
        config.network.iter_mut().for_each(|network| network.open = vec![Clone::clone(&opening)]);
        config.webhooks = Default::default();
        config.storage = Default::default();
        (config.pool, config.spares) = (Some(0), Some(0));
        let node = Node::open(data_dir, config).await?;
        let api = Api {
            node: node.clone(),
            key: key.as_str().into(),
            options: Arc::default(),
            cluster: None,
            stop: CancellationToken::new(),
        };
        let _stop = api.stop.clone().drop_guard();
        tokio::spawn(coppice_api::serve(vec![(listener, None)], api));

        let target = coppice_bench::Target {
            node: &node,
            url: &url,
            key: &key,
            model: &model,
            assets: &DataDir::assets(&home),
            rootfs: &rootfs,
        };
        let measure = async {
            setup::ensure_base(&node, &settings, &rootfs, &bar).await?;
            let progress = |step: &str| bar.progress(step, 0, 0);
            coppice_bench::run(&target, &self.options, scratch.path(), &progress).await
        };
        let report = interrupt.run_until_cancelled(measure).await;
        let tidied = coppice_bench::tidy(&target).await;
        node.close().await?;
        let report = report.ok_or(Stopped(libc::SIGINT))??;
        tidied?;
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
