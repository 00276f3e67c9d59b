//! `coppice serve`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_api::Api;
use coppice_orchestrator::{Config, DataDir, Node, new_secret};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::front::{listen, listen_with_tls, local_url};
use super::settings::Settings;

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    settings: Settings,
    /// A Firecracker binary for new templates, instead of the one that setup got
    #[arg(long, env = "COPPICE_FIRECRACKER", value_name = "FILE")]
    firecracker: Option<PathBuf>,
    /// For tests: a file that names a step to fail or crash at
    #[arg(long, hide = true)]
    fault_file: Option<PathBuf>,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        let settings = self.settings.with_file()?;
        let data_dir = DataDir::lock(settings.data_dir()).await?;
        if let Some(binary) = &self.firecracker {
            settings.assets()?.set_firecracker(binary)?;
        }
        let config = Config { fault_file: self.fault_file, ..settings.node_config()? };
        let key = api_key(data_dir.path())?;
        let listener = listen(settings.listen())?;
        let url = local_url(listener.local_addr()?);
        write_line(data_dir.path(), "url", &url)?;
        let listeners = [(listener, None)]
            .into_iter()
            .chain(listen_with_tls(&settings, data_dir.path())?)
            .collect();

        let stop = stop_on_signal()?;
        let node = Node::open(data_dir, config).await?;
        tracing::info!("listening on {url}");
        let options = settings.api_options().into();
        coppice_api::serve(listeners, Api { node: node.clone(), key: key.into(), options, stop })
            .await;
        tracing::info!("stopping; sandboxes that run will go on until the node is back");
        Ok(node.close().await?)
    }
}

/// Cancelled by SIGINT or SIGTERM.
pub fn stop_on_signal() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

/// `COPPICE_API_KEY`, or else the folder's key, which is made if there is none.
pub fn api_key(data_dir: &Path) -> Result<String> {
    const FILE: &str = "api-key";
    let key = match std::env::var("COPPICE_API_KEY") {
        Ok(key) => key,
        Err(_) => {
            if !data_dir.join(FILE).exists() {
                write_line(data_dir, FILE, &new_secret())?;
            }
            std::fs::read_to_string(data_dir.join(FILE)).context("cannot read the API key")?
        }
    };
    let key = key.trim();
    let usable = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        usable,
        "the API key (COPPICE_API_KEY, or the file `{FILE}`) must be one word of ASCII"
    );
    Ok(key.to_owned())
}

/// Replaces a file atomically and durably, with mode 0600. A node must start on a full disk, so
/// a file that holds the line already is left alone.
pub fn write_line(dir: &Path, name: &str, line: &str) -> Result<()> {
    let path = dir.join(name);
    if std::fs::read_to_string(&path).is_ok_and(|old| old.trim_end() == line) {
        return Ok(());
    }
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        writeln!(file, "{line}")?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        std::fs::File::open(dir)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
