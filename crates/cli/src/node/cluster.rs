//! `coppice gateway` and `coppice migrate`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use coppice_catalog::Catalog;
use coppice_cluster::Front;
use coppice_cluster::Migrated;
use coppice_store::DataDir;

use super::front::{listen, local_url, read_tls};
use super::settings::{CatalogPlace, DEFAULT_LISTEN, Settings};
use super::stop_on_signal;
use crate::output::print;

const NO_CLUSTER: &str = "give the cluster's catalog: --catalog postgres://USER@HOST/DATABASE";

#[derive(clap::Args)]
pub struct Gateway {
    /// The cluster's postgres:// URL
    #[arg(long, env = "COPPICE_CATALOG", value_name = "URL", hide_env_values = true)]
    catalog: CatalogPlace,
    /// The address of the API and the proxy
    #[arg(long, env = "COPPICE_LISTEN", value_name = "IP:PORT", default_value_t = DEFAULT_LISTEN)]
    listen: SocketAddr,
    /// An address that serves the same with TLS and HTTP/2
    #[arg(long, env = "COPPICE_TLS_LISTEN", value_name = "IP:PORT")]
    tls_listen: Option<SocketAddr>,
    /// Its certificate chain, in PEM
    #[arg(long, env = "COPPICE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "COPPICE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

impl Gateway {
    pub async fn run(self) -> Result<()> {
        let CatalogPlace::Postgres(url) = &self.catalog else { bail!(NO_CLUSTER) };
        let tls = match (self.tls_listen, &self.tls_cert, &self.tls_key) {
            (None, None, None) => None,
            (Some(address), Some(chain), Some(key)) => Some((address, read_tls(chain, key)?)),
            _ => bail!("on a gateway, --tls-listen, --tls-cert and --tls-key need each other"),
        };
        let front = Front::open(Catalog::connect(url).await?.into(), None).await?;
        let mut listeners = vec![(listen(self.listen)?, None)];
        if let Some((address, tls)) = tls {
            listeners.push((listen(address)?, Some(tls)));
        }
        tracing::info!("listening on {}", local_url(listeners[0].0.local_addr()?));
        coppice_api::serve_gateway(listeners, front, stop_on_signal()?).await;
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Migrate {
    #[command(flatten)]
    settings: Settings,
}

impl Migrate {
    pub async fn run(self) -> Result<()> {
        let settings = self.settings.with_file()?;
        let (joining, store) =
            (settings.joining()?.context(NO_CLUSTER)?, settings.storage()?.repository);
        let data_dir = DataDir::lock(settings.data_dir()).await?;
        let key = super::files::own_key(data_dir.path())?;
        let Migrated { node, layers, sandboxes } =
            coppice_cluster::migrate(data_dir, &joining, store, &key).await?;
        print(format!(
            "Moved {layers} layers and {sandboxes} paused sandboxes. This folder is now the node \
             `{node}`. Next: coppice serve, with the same --catalog and an --advertise\n"
        ))
        .await
    }
}
