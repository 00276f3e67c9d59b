//! `coppice serve`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coppice_api::Api;
use coppice_cluster::Front;
use coppice_orchestrator::{Config, DataDir, KEY_SETTING, Node, new_secret};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::front::{listen, listen_with_tls, local_url};
use super::settings::Settings;

const KEY_VARIABLE: &str = "COPPICE_API_KEY";
const KEY_FILE: &str = "api-key";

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
        let mut config = Config { fault_file: self.fault_file, ..settings.node_config()? };
        let (folder, mut key) = (data_dir.path().to_owned(), own_key(data_dir.path())?);
        let listener = listen(settings.listen())?;
        let (address, secure) = (listener.local_addr()?, listen_with_tls(&settings, &folder)?);
        if let Some(joining) = &mut config.cluster {
            let url =
                settings.advertise.clone().context("a node of a cluster needs --advertise")?.0;
            let tls = secure.as_ref().and_then(|(_, tls)| tls.as_ref());
            let is_local = ["//localhost", "//127.", "//[::1]"].iter().any(|it| url.contains(it));
            match url.starts_with("https") {
                true => ensure!(tls.is_some(), "to advertise {url} it needs --tls-listen"),
                false => ensure!(
                    is_local || !address.ip().is_loopback(),
                    "to advertise {url} it needs a --listen that other hosts can reach"
                ),
            }
            (joining.url, joining.certificate) = (Some(url), tls.map(|it| it.fingerprint.clone()));
        }
        let url = local_url(address);
        write_line(&folder, "url", &url)?;
        let listeners = [(listener, None)].into_iter().chain(secure).collect();

        let stop = stop_on_signal()?;
        let node = Node::open(data_dir, config).await?;
        let front = match join(&node, &folder, &mut key).await {
            Ok(front) => front,
            // Dropping the node would end the VMs that it has adopted.
            Err(error) => return node.close().await.map_err(Into::into).and(Err(error)),
        };
        tracing::info!("listening on {url}; the dashboard is at {url}/dashboard");
        let (key, options) = (key.into(), settings.api_options().into());
        coppice_api::serve(listeners, Api { node: node.clone(), key, options, front, stop }).await;
        tracing::info!("stopping; sandboxes that run will go on until the node is back");
        Ok(node.close().await?)
    }
}

/// Opens a node of a cluster for work. It takes the cluster's key, unless the variable sets that.
async fn join(node: &Node, folder: &Path, key: &mut String) -> Result<Option<Arc<Front>>> {
    let Some((name, catalog)) = node.cluster() else { return Ok(None) };
    if std::env::var_os(KEY_VARIABLE).is_some() {
        catalog.set(KEY_SETTING, key).await?;
    } else {
        *key = catalog.setting_or(KEY_SETTING, key).await?;
        write_line(folder, KEY_FILE, key)?;
    }
    let front = Front::open(catalog.clone(), Some(name.to_owned())).await?;
    node.meet(front.as_peers()).await?;
    front.refresh().await?;
    tracing::info!("joined the cluster as {name}");
    Ok(Some(front))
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
pub fn own_key(data_dir: &Path) -> Result<String> {
    let key = match std::env::var(KEY_VARIABLE) {
        Ok(key) => key,
        Err(_) => {
            if !data_dir.join(KEY_FILE).exists() {
                write_line(data_dir, KEY_FILE, &new_secret())?;
            }
            std::fs::read_to_string(data_dir.join(KEY_FILE)).context("cannot read the API key")?
        }
    };
    let key = key.trim();
    let usable = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        usable,
        "the API key ({KEY_VARIABLE}, or the file `{KEY_FILE}`) must be one word of ASCII"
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
