//! `volume create`, `volume ls` and `volume rm`.

use anyhow::Result;
use clap::Args;
use coppice_client::Client;
use coppice_protocol::volumes::{NewVolume, Volume};

use super::Action;
use crate::output::{Format, Row};

#[derive(Args)]
pub struct Create {
    name: String,
    /// How much it can hold [default: the node's --disk]
    #[arg(long, value_name = "MiB")]
    size: Option<u64>,
    #[command(flatten)]
    format: Format,
}

impl Action for Create {
    async fn run(self, client: &Client) -> Result<()> {
        let new = NewVolume { name: self.name, size_mb: self.size, metadata: Default::default() };
        self.format.one(&client.create_volume(&new).await?).await
    }
}

#[derive(Args)]
pub struct Remove {
    /// Its name or ID
    name: String,
}

impl Action for Remove {
    async fn run(self, client: &Client) -> Result<()> {
        let named = client.volumes().await?.into_iter().find(|volume| volume.name == self.name);
        Ok(client.remove_volume(&named.map_or(self.name, |volume| volume.volume_id)).await?)
    }
}

impl Row for Volume {
    const HEADINGS: &[&str] = &["ID", "NAME"];

    fn cells(&self) -> Vec<String> {
        vec![self.volume_id.clone(), self.name.clone()]
    }
}
