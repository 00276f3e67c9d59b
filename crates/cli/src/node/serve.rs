//! `coppice serve`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coppice_api::{Api, Cluster};
use coppice_cluster::{ClusterNode, Front, KEY_SETTING, check_operator_key};
use coppice_orchestrator::Config;
use coppice_store::DataDir;

use super::files::{KEY_VARIABLE, own_key, write_line};
use super::front::{listen, listen_with_tls, local_url};
use super::settings::Settings;
use super::stop_on_signal;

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
        let settings = self.settings;
        let data_dir = DataDir::lock(&settings.data_dir).await?;
        if let Some(binary) = &self.firecracker {
            settings.assets()?.set_firecracker(binary)?;
        }
        let mut joining = settings.joining()?;
        let config = Config { fault_file: self.fault_file, ..settings.node_config()? };
        let (folder, mut key) = (data_dir.path().to_owned(), own_key(data_dir.path())?);
        let listener = listen(settings.front.listen)?;
        let (address, secure) = (listener.local_addr()?, listen_with_tls(&settings, &folder)?);
        if let Some(joining) = &mut joining {
            let url =
                settings.advertise.clone().context("a node of a cluster needs --advertise")?.0;
            let tls = secure.as_ref().and_then(|(_, tls)| tls.as_ref());
            let is_local = url.parse().is_ok_and(|url| coppice_http::is_loopback(&url));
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
        write_line(&folder, DataDir::URL_FILE, &url)?;
        let listeners = [(listener, None)].into_iter().chain(secure).collect();

        let stop = stop_on_signal()?;
        let (node, cluster) = super::open(data_dir, config, joining.as_ref()).await?;
        let joined = async {
            check_operator_key(&node.store.catalog, &key).await?;
            join(cluster, &folder, &mut key).await
        };
        let cluster = match joined.await {
            Ok(cluster) => cluster,
            // Dropping the node would end the VMs that it has adopted.
            Err(error) => return node.close().await.map_err(Into::into).and(Err(error)),
        };
        if let Err(why) = super::host_limits::connection_table() {
            tracing::warn!("busy sandboxes together may fill the connection table: {why}");
        }
        tracing::info!("listening on {url}; the dashboard is at {url}/dashboard");
        let (key, options) = (key.into(), settings.api_options().into());
        coppice_api::serve(listeners, Api { node: node.clone(), key, options, cluster, stop })
            .await;
        let running = node.sandboxes.memory().awake;
        tracing::info!(running, "stopping; VMs that run are left for the next start to adopt");
        Ok(node.close().await?)
    }
}

/// Opens a node of a cluster for work. It takes the cluster's key, unless the variable sets that.
async fn join(
    node: Option<Arc<ClusterNode>>,
    folder: &Path,
    key: &mut String,
) -> Result<Option<Cluster>> {
    let Some(node) = node else { return Ok(None) };
    let (name, catalog) = (node.member.name(), &node.member.catalog);
    if std::env::var_os(KEY_VARIABLE).is_some() {
        catalog.set(KEY_SETTING, key).await?;
    } else {
        *key = catalog.setting_or(KEY_SETTING, key).await?;
        write_line(folder, DataDir::KEY_FILE, key)?;
    }
    let front = Front::open(catalog.clone(), Some(name.to_owned())).await?;
    node.meet(front.clone()).await;
    front.refresh(None).await?;
    tracing::info!("joined the cluster as {name}");
    Ok(Some(Cluster { front, node }))
}
