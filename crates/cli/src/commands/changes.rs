//! `changes` and `turns`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use coppice_client::Client;
use coppice_protocol::records::{ChangedPath, ChangesQuery, Turn};

use super::Action;
use crate::output::{self, Format, Row, relative};

#[derive(Args)]
pub struct Changes {
    /// The sandbox, or a snapshot
    id: String,
    /// Look only at these. One that begins with ! is left out
    #[arg(value_name = "PATH")]
    paths: Vec<String>,
    /// A template, snapshot or turn (ID@N) to compare with [default: what it started from]
    #[arg(long, value_name = "NAME")]
    from: Option<String>,
    /// As it was at this turn
    #[arg(long, value_name = "N")]
    turn: Option<u32>,
    /// Write the added and modified files to this tar, or with - to standard output
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "quiet"])]
    tar: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Action for Changes {
    async fn run(self, client: &Client) -> Result<()> {
        let paths = (!self.paths.is_empty()).then(|| self.paths.join(","));
        let query = ChangesQuery { from: self.from, turn: self.turn, paths, tar: false };
        let Some(path) = self.tar else {
            let mut changes = client.changes(&self.id, &query).await?;
            changes.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
            return self.format.many(&changes).await;
        };
        if path == Path::new("-") {
            ensure!(!std::io::stdout().is_terminal(), "a tar is not written to a terminal");
            return output::copy(client.changed_files(&self.id, query).await?, std::io::stdout())
                .await;
        }
        let tar = client.changed_files(&self.id, query).await?;
        let file = std::fs::File::create(&path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        output::copy(tar, file).await
    }
}

#[derive(Args)]
pub struct Turns {
    /// The sandbox, which may have ended
    id: String,
    /// Remove them, to free their space now
    #[arg(long, conflicts_with_all = ["json", "quiet"])]
    rm: bool,
    #[command(flatten)]
    format: Format,
}

impl Action for Turns {
    async fn run(self, client: &Client) -> Result<()> {
        match self.rm {
            true => Ok(client.remove_turns(&self.id).await?),
            false => self.format.many(&client.turns(&self.id).await?).await,
        }
    }
}

impl Row for ChangedPath {
    const HEADINGS: &[&str] = &["PATH", "CHANGE"];

    fn cells(&self) -> Vec<String> {
        vec![output::sanitise(&self.path), format!("{:?}", self.change).to_lowercase()]
    }
}

impl Row for Turn {
    const HEADINGS: &[&str] = &["TURN", "CAPTURED", "STORED", "EXPIRES"];

    fn cells(&self) -> Vec<String> {
        let (stored, expires) =
            (format!("{} KiB", self.stored_bytes >> 10), self.expires_at.map(relative));
        vec![self.turn.to_string(), relative(self.captured_at), stored, expires.unwrap_or_default()]
    }
}
