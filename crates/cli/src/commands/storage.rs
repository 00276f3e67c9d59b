//! `image convert`, `image push`, `df` and `gc`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use coppice_assets::Progress;
use coppice_client::Client;
use coppice_protocol::storage::{self, Collected, Converted, NodeStorage, Pushed};
use futures_util::{StreamExt, stream};
use indicatif::HumanBytes;

use super::Action;
use super::images::login;
use crate::output::{Format, Row};
use crate::progress::Bar;
use crate::{exit, values};

#[derive(Args)]
pub struct Convert {
    /// Registry references
    #[arg(required_unless_present = "file", value_name = "IMAGE")]
    images: Vec<String>,
    /// A file of them, one a line, or - for standard input. # starts a comment
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// How many to convert at once
    #[arg(short, long, value_name = "N", default_value = "4")]
    jobs: NonZeroUsize,
    /// Ask the registry also about those that are known, in case their tags have moved
    #[arg(long)]
    refresh: bool,
    #[command(flatten)]
    format: Format,
}

fn parse_list(bytes: &[u8]) -> Result<Vec<String>> {
    let text = coppice_recipe::decode(bytes)?;
    let lines = text.split(['\n', '\r']).filter_map(|line| line.split('#').next());
    let names = lines.map(|line| line.trim().trim_matches('"')).filter(|name| !name.is_empty());
    Ok(names.map(Into::into).collect())
}

impl Action for Convert {
    async fn run(mut self, client: &Client) -> Result<()> {
        if let Some(file) = &self.file {
            let path = if file.as_os_str() == "-" { "/dev/stdin".into() } else { file.clone() };
            let read = async { parse_list(&tokio::fs::read(path).await?) };
            self.images
                .extend(read.await.with_context(|| format!("cannot read {}", file.display()))?);
        }
        let convert = async |image: &String| {
            let name = image.clone();
            let credentials = tokio::task::spawn_blocking(move || login(&name)).await??;
            let request =
                storage::Convert { image: image.clone(), credentials, refresh: self.refresh };
            anyhow::Ok(client.convert(&request).await?)
        };
        let work = stream::iter(&self.images).map(async |image| {
            convert(image).await.with_context(|| format!("cannot convert {image}"))
        });
        let mut results = work.buffer_unordered(self.jobs.get());
        let (bar, total, mut done, mut failed) = (Bar::new(), self.images.len(), Vec::new(), 0);
        while let Some(result) = results.next().await {
            match result {
                Ok(converted) => done.push(converted),
                Err(error) => {
                    bar.clear();
                    exit::complain(&error);
                    failed += 1;
                }
            }
            if self.format.is_table() {
                bar.progress(&format!("{} of {total} images", done.len() + failed), 0, 0);
            }
        }
        bar.clear();
        self.format.many(&done).await?;
        ensure!(
            failed == 0,
            "{failed} of {total} images failed; running this again tries only those"
        );
        Ok(())
    }
}

impl Row for Converted {
    const HEADINGS: &[&str] = &["IMAGE", "LAYERS", "STATE"];

    fn cells(&self) -> Vec<String> {
        let state = if self.was_known { "known" } else { "converted" };
        vec![self.image.clone(), self.layers.to_string(), state.into()]
    }
}

#[derive(Args)]
pub struct Push {
    /// A template, a snapshot or a registry reference
    source: String,
    /// REGISTRY/NAME[:TAG]
    #[arg(id = "destination")]
    target: String,
    #[command(flatten)]
    format: Format,
}

impl Action for Push {
    async fn run(self, client: &Client) -> Result<()> {
        let credentials = login(&self.target)?;
        let mut push = storage::Push { target: self.target, credentials, ..Default::default() };
        match client.template(&self.source).await {
            Ok(_) => push.template = Some(self.source),
            Err(error) if error.is_not_found() => {
                push.image_credentials = login(&self.source)?;
                push.image = Some(self.source);
            }
            Err(error) => return Err(error.into()),
        }
        let failed = || format!("cannot push {}", push.target);
        self.format.one(&client.push(&push).await.with_context(failed)?).await
    }
}

impl Row for Pushed {
    const HEADINGS: &[&str] = &["IMAGE"];

    fn cells(&self) -> Vec<String> {
        vec![self.image.clone()]
    }
}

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

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_may_come_from_a_spreadsheet() {
        let list = super::parse_list("\u{feff}a:1 # first\r\n\r\n\"b/c\"\r# d\n".as_bytes());
        assert_eq!(list.unwrap(), ["a:1", "b/c"]);
    }
}
