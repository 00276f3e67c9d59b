//! `snapshot create`, `snapshot ls` and `rollback`.

use anyhow::Result;
use clap::Args;
use coppice_client::{Client, SnapshotFilter};
use coppice_protocol::api::{self, NewSnapshot, SnapshotInfo};

use super::Action;
use crate::output::{Format, Row};

#[derive(Args)]
pub struct Create {
    /// The sandbox
    id: String,
    /// A name to start sandboxes from it by
    #[arg(long)]
    name: Option<String>,
    /// Keep the files and not the memory
    #[arg(long)]
    disk_only: bool,
    #[command(flatten)]
    format: Format,
}

impl Action for Create {
    async fn run(self, client: &Client) -> Result<()> {
        let new = NewSnapshot { name: self.name, memory: Some(!self.disk_only) };
        self.format.one(&client.snapshot(&self.id, &new).await?).await
    }
}

#[derive(Args)]
pub struct List {
    /// Only those of this sandbox
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    /// Only the one with this name
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Action for List {
    async fn run(self, client: &Client) -> Result<()> {
        let filter = SnapshotFilter { sandbox_id: self.sandbox, name: self.name };
        self.format.many(&client.snapshots(&filter).await?).await
    }
}

#[derive(Args)]
pub struct Rollback {
    /// The sandbox
    id: String,
    /// Its name or ID
    #[arg(required_unless_present = "turn", conflicts_with = "turn")]
    snapshot: Option<String>,
    /// One of the sandbox's own turns instead
    #[arg(long, value_name = "N")]
    turn: Option<u32>,
    /// Boot from the snapshot's disk, without its memory
    #[arg(long)]
    reboot: bool,
    #[command(flatten)]
    format: Format,
}

impl Action for Rollback {
    async fn run(self, client: &Client) -> Result<()> {
        let memory = self.reboot.then_some(false);
        let rollback = api::Rollback { snapshot_id: self.snapshot, turn: self.turn, memory };
        self.format.one(&client.rollback(&self.id, &rollback).await?).await
    }
}

impl Row for SnapshotInfo {
    const HEADINGS: &[&str] = &["ID", "NAME", "UPLOADED"];

    fn cells(&self) -> Vec<String> {
        let uploaded = if self.in_repository { "yes" } else { "not yet" };
        vec![self.snapshot_id.clone(), self.names.join(","), uploaded.into()]
    }
}
