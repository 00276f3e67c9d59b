//! `recording ls`, `inspect`, `export`, `import` and `rm`.

use std::fs::File;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use coppice_client::Client;
use coppice_protocol::egress::{RecordedAnswer, Recording};

use super::Action;
use crate::output::{self, Format, Row, relative};
use crate::pipe::Pipe;

#[derive(Args)]
pub struct Inspect {
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Action for Inspect {
    async fn run(self, client: &Client) -> Result<()> {
        let mut answers = client.recorded(&self.name).await?;
        answers.sort_by(|a, b| (&a.url, &a.method).cmp(&(&b.url, &b.method)));
        self.format.many(&answers).await
    }
}

#[derive(Args)]
pub struct Export {
    name: String,
    /// The tar to write, or - for standard output
    file: PathBuf,
}

impl Action for Export {
    async fn run(self, client: &Client) -> Result<()> {
        let tar = client.export_recording(&self.name).await?;
        if self.file == Path::new("-") {
            ensure!(!std::io::stdout().is_terminal(), "a tar is not written to a terminal");
            return output::copy(tar, std::io::stdout()).await;
        }
        // An earlier export stays until this one is whole.
        let unwritable = || format!("cannot write {}", self.file.display());
        let path = std::path::absolute(&self.file)?;
        let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))
            .with_context(unwritable)?;
        output::copy(tar, file.as_file()).await?;
        file.persist(&path).map(drop).map_err(|failure| failure.error).with_context(unwritable)
    }
}

#[derive(Args)]
pub struct Import {
    /// The name that it gets
    name: String,
    /// An exported tar, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Action for Import {
    async fn run(self, client: &Client) -> Result<()> {
        let unreadable = || format!("cannot read {}", self.file.display());
        let pipe = match self.file == Path::new("-") {
            true => Pipe::from_reader(std::io::stdin()),
            false => Pipe::from_reader(File::open(&self.file).with_context(unreadable)?),
        };
        let (body, failure) = pipe.into_body(|_| {});
        tokio::select! {
            imported = client.import_recording(&self.name, body) => self.format.one(&imported?).await,
            error = failure => Err(error).with_context(unreadable),
        }
    }
}

#[derive(Args)]
pub struct Remove {
    #[arg(required = true)]
    names: Vec<String>,
}

impl Action for Remove {
    async fn run(self, client: &Client) -> Result<()> {
        let mut errors = Vec::new();
        for name in &self.names {
            errors.extend(client.remove_recording(name).await.err().map(Into::into));
        }
        super::fail_if_any(errors)
    }
}

impl Row for Recording {
    const HEADINGS: &[&str] = &["NAME", "CREATED", "REQUESTS", "AS OF"];

    fn cells(&self) -> Vec<String> {
        let requests = if self.complete { self.requests.to_string() } else { "not whole".into() };
        let as_of = self.as_of.map(|at| format!("{at:.0}")).unwrap_or_default();
        vec![self.name.clone(), relative(self.created_at), requests, as_of]
    }
}

impl Row for RecordedAnswer {
    const HEADINGS: &[&str] = &["URL", "METHOD", "STATUS", "BYTES"];

    fn cells(&self) -> Vec<String> {
        vec![
            output::sanitise(&self.url),
            self.method.clone(),
            self.status.to_string(),
            self.bytes.to_string(),
        ]
    }
}
