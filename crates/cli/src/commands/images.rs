//! `pull`, `template ls` and `template rm`.

use std::cell::Cell;
use std::io;

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::Client;
pub use coppice_oci::credentials::login;
use coppice_oci::digest::Digest;
use coppice_oci::local::LocalImage;
use coppice_protocol::api::NewSandbox;
use coppice_protocol::templates::{self, BASE, Template};

use super::{Action, fail_if_any};
use crate::output::{Format, Row, relative};
use crate::pipe::Pipe;
use crate::progress::Bar;

#[derive(Args)]
pub struct Pull {
    /// A registry reference, oci:DIR[:TAG] or docker-archive:FILE
    image: String,
    /// The template's name [default: derived from the image]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct Size {
    /// The number of vCPUs
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// The memory
    #[arg(long, value_name = "MiB")]
    pub memory: Option<u32>,
    /// The free disk space, on top of what the image holds
    #[arg(long, value_name = "MiB")]
    pub disk: Option<u64>,
}

impl Action for Pull {
    async fn run(self, client: &Client) -> Result<()> {
        let local = LocalImage::parse(&self.image).transpose()?;
        let request = templates::Pull {
            name: self.name.unwrap_or_else(|| derived_name(&self.image, local.as_ref())),
            image: self.image,
            cpu_count: self.size.cpus,
            memory_mb: self.size.memory,
            disk_size_mb: self.size.disk,
            credentials: None,
            if_changed: false,
        };
        self.format.one(&pull(client, request, local).await?).await
    }
}

/// A request for a sandbox of the template or snapshot of that name, or else of the image. If the
/// image has been pulled, that template is used, and pulled again if its tag has moved.
pub async fn sandbox_of(client: &Client, image: &str) -> Result<NewSandbox> {
    let of_template = |name: &str| NewSandbox { template_id: name.into(), ..NewSandbox::default() };
    let exists = async |name: &str| match client.template(name).await {
        Err(error) if error.is_not_found() => Ok(false),
        other => other.map(|_| true),
    };
    let local = LocalImage::parse(image).transpose()?;
    // A missing `base` is for setup to make, and not for a registry to supply.
    if image == BASE || local.is_none() && exists(image).await? {
        return Ok(of_template(image));
    }
    let name = derived_name(image, local.as_ref());
    let (if_changed, is_pulled) = (local.is_none(), exists(&name).await?);
    if local.is_none() && !is_pulled {
        let (credentials, image) = (login(image)?, Some(image.into()));
        return Ok(NewSandbox { image, credentials, ..NewSandbox::default() });
    }
    if if_changed || !is_pulled {
        let (image, name) = (image.into(), name.clone());
        let request = templates::Pull { image, name, if_changed, ..Default::default() };
        pull(client, request, local).await?;
    }
    Ok(of_template(&name))
}

async fn pull(
    client: &Client,
    mut request: templates::Pull,
    local: Option<LocalImage>,
) -> Result<Template> {
    let bar = Bar::new();
    let failed = format!("cannot pull {}", request.image);
    let Some(local) = local else {
        request.credentials = login(&request.image)?;
        let pulled = client.pull(&request, |step, done, total| bar.progress(step, done, total));
        return pulled.await.context(failed);
    };
    // The node converts while we send, and knows more. Our own count serves until it speaks.
    let node_reports = Cell::new(false);
    let size = local.size();
    let export = Pipe::from_writer(move |writer| local.export(writer).map_err(io::Error::other));
    let (body, export_error) = export.into_body(|sent| {
        if !node_reports.get() {
            bar.progress("Sending the image", sent.min(size), size);
        }
    });
    let imported = client.import(&request, body, |step, done, total| {
        node_reports.set(true);
        bar.progress(step, done, total);
    });
    tokio::select! {
        template = imported => template.context(failed),
        error = export_error => Err(error).context(failed),
    }
}

/// A local image is named by its content, so that a rebuilt one is not mistaken for the old.
fn derived_name(image: &str, local: Option<&LocalImage>) -> String {
    let identity = local.map_or_else(|| image.into(), LocalImage::id);
    let last = image.trim_end_matches('/').rsplit('/').next().unwrap_or(image).to_lowercase();
    let words = last.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let stem: String = words.flat_map(|word| [word, "-"]).collect();
    format!("{stem:.48}{:.12}", Digest::of(identity).hex())
}

#[derive(Args)]
pub struct Remove {
    /// Names or IDs
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Action for Remove {
    async fn run(self, client: &Client) -> Result<()> {
        let mut errors = Vec::new();
        for name in &self.names {
            let removed = client.remove_template(name).await;
            errors.extend(removed.with_context(|| format!("cannot remove {name}")).err());
        }
        fail_if_any(errors)
    }
}

impl Row for Template {
    const HEADINGS: &[&str] = &["ID", "NAME", "CPUS", "MEMORY", "DISK", "UPDATED", "IMAGE"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.template_id.clone(),
            self.names.join(","),
            self.cpu_count.to_string(),
            format!("{} MiB", self.memory_mb),
            format!("{} MiB", self.disk_size_mb),
            relative(self.updated_at),
            self.image.clone().unwrap_or_default(),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_names_are_valid_and_tell_registries_apart() {
        let name = derived_name("python:3.12-slim", None);
        assert!(name.starts_with("python-3-12-slim-") && name.len() == 29, "{name}");
        assert_ne!(derived_name("localhost:5000/python:3.12-slim", None), name);
        let long = derived_name(&format!("É/{}@sha256:{}", "Aé".repeat(99), "0".repeat(64)), None);
        assert!(
            long.len() == 60 && long.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        );
    }
}
