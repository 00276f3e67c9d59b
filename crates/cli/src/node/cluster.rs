//! `coppice gateway` and `coppice migrate`.

use anyhow::{Context, Result, bail};
use coppice_catalog::Catalog;
use coppice_cluster::{Front, Migrated};
use coppice_store::DataDir;

use super::front::{listen, local_url, read_tls};
use super::settings::{CatalogPlace, FrontSettings, Settings};
use super::stop_on_signal;
use crate::output::print;

const NO_CLUSTER: &str = "give the cluster's catalog: --catalog postgres://USER@HOST/DATABASE";

#[derive(clap::Args)]
#[command(mut_arg("catalog", |it| {
    it.required(true).value_name("URL").help("The cluster's postgres:// URL")
}))]
#[command(mut_arg("tls_cert", |it| it.help("Its certificate chain, in PEM")))]
pub struct Gateway {
    #[command(flatten)]
    settings: FrontSettings,
}

impl Gateway {
    pub async fn run(self) -> Result<()> {
        let settings = self.settings;
        let Some(CatalogPlace::Postgres(url)) = &settings.catalog else { bail!(NO_CLUSTER) };
        let tls = match (settings.tls_listen, &settings.tls_cert, &settings.tls_key) {
            (None, None, None) => None,
            (Some(address), Some(chain), Some(key)) => Some((address, read_tls(chain, key)?)),
            _ => bail!("on a gateway, --tls-listen, --tls-cert and --tls-key need each other"),
        };
        let front = Front::open(Catalog::connect(url).await?.into(), None).await?;
        let mut listeners = vec![(listen(settings.listen)?, None)];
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
        let settings = self.settings;
        let (joining, store) =
            (settings.joining()?.context(NO_CLUSTER)?, settings.storage()?.repository);
        let data_dir = DataDir::lock(&settings.data_dir).await?;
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
