//! `image convert` and `image push`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use coppice_client::Client;
use coppice_protocol::storage::{self, Converted, Pushed};
use futures_util::{StreamExt, stream};

use super::Action;
use super::images::login;
use crate::exit;
use crate::output::{Format, Row};
use crate::progress::Bar;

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
                    exit::print_error(&error);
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

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_may_come_from_a_spreadsheet() {
        let list = super::parse_list("\u{feff}a:1 # first\r\n\r\n\"b/c\"\r# d\n".as_bytes());
        assert_eq!(list.unwrap(), ["a:1", "b/c"]);
    }
}
