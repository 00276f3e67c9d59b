//! `key create`, `key ls`, `key revoke` and `key metrics`.

use anyhow::Result;
use clap::Args;
use coppice_client::Client;
use coppice_protocol::keys::{Key, NewKey};

use super::Action;
use crate::output::{Format, Row, print, relative};

#[derive(Args)]
pub struct Create {
    /// Whose key it is
    name: String,
    /// How many of its sandboxes may run at once [default: any number]
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<u32>,
    #[command(flatten)]
    format: Format,
}

struct Secret<'a>(&'a Key);

impl Action for Create {
    async fn run(self, client: &Client) -> Result<()> {
        let new = NewKey { name: self.name, max_sandboxes: self.max_sandboxes };
        let key = client.create_key(&new).await?;
        self.format.show(&key, &[Secret(&key)]).await
    }
}

#[derive(Args)]
pub struct Revoke {
    name: String,
}

impl Action for Revoke {
    async fn run(self, client: &Client) -> Result<()> {
        Ok(client.revoke_key(&self.name).await?)
    }
}

#[derive(Args)]
pub struct Metrics {}

impl Action for Metrics {
    async fn run(self, client: &Client) -> Result<()> {
        print(client.metrics_key().await?.key + "\n").await
    }
}

impl Row for Secret<'_> {
    const HEADINGS: &'static [&'static str] = &["KEY (SHOWN ONLY ONCE)", "NAME"];

    fn cells(&self) -> Vec<String> {
        vec![self.0.key.clone().unwrap_or_default(), self.0.name.clone()]
    }
}

impl Row for Key {
    const HEADINGS: &[&str] = &["NAME", "MAX SANDBOXES", "CREATED"];

    fn cells(&self) -> Vec<String> {
        let most = self.max_sandboxes.map_or_else(|| "any".into(), |most| most.to_string());
        vec![self.name.clone(), most, relative(self.created_at)]
    }
}
