//! `nodes` and `drain`.

use anyhow::{Result, anyhow};
use clap::Args;
use coppice_client::Client;
use coppice_protocol::cluster::{self, Member};

use super::{Action, fail_if_any};
use crate::output::{Format, Row};
use crate::values;

impl Row for Member {
    const HEADINGS: &[&str] =
        &["NODE", "STATE", "RUNNING", "PAUSED", "MIB USED", "ENGINE", "VERSION", "URL"];

    fn cells(&self) -> Vec<String> {
        let (total, available) = (self.memory.total_mib, self.memory.available_mib);
        vec![
            self.node_id.clone(),
            format!("{:?}", self.state).to_lowercase(),
            self.running.to_string(),
            self.paused.to_string(),
            format!("{} of {total}", total.saturating_sub(available)),
            self.engine.clone(),
            self.version.clone(),
            self.url.clone().unwrap_or_default(),
        ]
    }
}

#[derive(Args)]
pub struct Drain {
    /// A node of a cluster, whose sandboxes move to the others and run on
    node: Option<String>,
    /// Let its running sandboxes finish instead
    #[arg(long, requires = "node")]
    wait: bool,
    /// The time until its host ends it. What cannot be moved by then is paused to its own disk
    #[arg(long, requires = "node", value_name = "TIME", value_parser = values::seconds)]
    grace: Option<u32>,
    #[command(flatten)]
    format: Format,
}

struct DrainedRow<'a>(&'a String, &'static str);

impl Row for DrainedRow<'_> {
    const HEADINGS: &'static [&'static str] = &["SANDBOX", "NOW"];

    fn cells(&self) -> Vec<String> {
        vec![self.0.clone(), self.1.to_owned()]
    }
}

impl Action for Drain {
    async fn run(self, client: &Client) -> Result<()> {
        let drain = cluster::Drain { wait: self.wait, grace_seconds: self.grace };
        let (drained, verb) = match &self.node {
            Some(node) => (client.vacate(node, &drain).await?, "move"),
            None => (client.drain().await?, "pause"),
        };
        let paused = drained.paused.iter().map(|id| DrainedRow(id, "paused"));
        let rows: Vec<_> =
            paused.chain(drained.moved.iter().map(|id| DrainedRow(id, "moved"))).collect();
        self.format.show(&drained, &rows).await?;
        let failed = drained.failed.iter();
        fail_if_any(failed.map(|(id, why)| anyhow!("cannot {verb} {id}: {why}")).collect())
    }
}
