//! `df` and `gc`.

use anyhow::Result;
use clap::Args;
use coppice_client::Client;
use coppice_protocol::storage::{self, Collected, NodeStorage};
use indicatif::HumanBytes;

use super::Action;
use crate::output::{Format, Row};
use crate::values;

#[derive(Args)]
pub struct Df {
    #[command(flatten)]
    format: Format,
}

/// What takes space, how much, and a remark.
struct Line(&'static str, u64, String);

impl Row for Line {
    const HEADINGS: &[&str] = &["WHAT", "SIZE", ""];

    fn cells(&self) -> Vec<String> {
        vec![self.0.into(), HumanBytes(self.1).to_string(), self.2.clone()]
    }
}

impl Action for Df {
    async fn run(self, client: &Client) -> Result<()> {
        let storage = client.storage().await?;
        let NodeStorage { local_bytes: local, cache, repository, registries } = &storage;
        let parts = [
            ("templates and snapshots", local.templates),
            ("images and build steps", local.images),
            ("volumes", local.volumes),
            ("sandboxes", local.sandboxes),
            ("running sandboxes' writes", local.writable),
            ("work under way", local.unrecorded),
            ("uploads", local.uploads),
            ("catalog", local.catalog),
            ("kernels and tools", local.assets),
        ];
        let mut lines = Vec::from(parts.map(|(what, bytes)| Line(what, bytes, String::new())));
        lines.push(Line("in all on this node", parts.iter().map(|it| it.1).sum(), String::new()));
        let limit = format!("at most {}", HumanBytes(cache.limit_bytes));
        lines.push(Line("  of that, cache", cache.bytes, limit));
        if let Some(it) = repository {
            let unsent = it.error.clone().unwrap_or_else(|| format!("{} layers", it.unsent_layers));
            lines.push(Line("  of that, not yet uploaded", it.unsent_bytes, unsent));
            let held = format!(
                "{} layers of {} in {}",
                it.layers,
                HumanBytes(it.layer_bytes),
                it.location
            );
            lines.push(Line("in the repository", it.stored_bytes, held));
        }
        lines.push(Line(
            "in registries",
            registries.bytes,
            format!("{} layers", registries.layers),
        ));
        self.format.show(&storage, &lines).await
    }
}

#[derive(Args)]
pub struct Gc {
    /// Also drop images and build steps that were not used for this long [default: --cache-time]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    unused_for: Option<u32>,
    #[command(flatten)]
    format: Format,
}

impl Action for Gc {
    async fn run(self, client: &Client) -> Result<()> {
        let collect = storage::Collect { unused_seconds: self.unused_for };
        self.format.one(&client.collect(&collect).await?).await
    }
}

impl Row for Collected {
    const HEADINGS: &[&str] = &["FREED", "LAYERS", "OBJECTS"];

    fn cells(&self) -> Vec<String> {
        vec![HumanBytes(self.bytes).to_string(), self.layers.to_string(), self.objects.to_string()]
    }
}
