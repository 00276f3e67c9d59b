//! `logs`, `inspect`, `export` and `reward`.

use anyhow::Result;
use clap::Args;
use coppice_client::{Client, metadata_query};
use coppice_protocol::egress::{Exchange, Outcome};
use coppice_protocol::records::{Command, LogEntry, RecordQuery, Requested, Summary};
use jiff::Timestamp;

use super::Action;
use crate::output::{Format, Row, print, relative};
use crate::values;

#[derive(Args, Default)]
#[group(id = "filter")]
struct Filter {
    /// Only those with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    /// Only those that started since then: 2026-01-31T12:00:00Z, or so long ago, as in 2h
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    since: Option<Timestamp>,
    /// Only those that started before then
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    until: Option<Timestamp>,
    /// Only those with one of these faults
    #[arg(long, value_delimiter = ',', value_parser = ["guest", "machine", "none"])]
    fault: Vec<String>,
}

impl Filter {
    fn query(self) -> RecordQuery {
        RecordQuery {
            metadata: Some(metadata_query(&self.metadata.into_iter().collect())),
            since: self.since,
            until: self.until,
            fault: (!self.fault.is_empty()).then(|| self.fault.join(",")),
            ..RecordQuery::default()
        }
    }
}

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    filter: Filter,
}

impl Action for Export {
    async fn run(self, client: &Client) -> Result<()> {
        crate::output::copy(client.export(&self.filter.query()).await?, std::io::stdout()).await
    }
}

#[derive(Args)]
pub struct Reward {
    /// The sandbox, which may have ended
    id: String,
    /// A number
    #[arg(allow_negative_numbers = true, value_parser = values::finite)]
    reward: f64,
}

impl Action for Reward {
    async fn run(self, client: &Client) -> Result<()> {
        Ok(client.set_reward(&self.id, Some(self.reward)).await?)
    }
}

#[derive(Args)]
pub struct Logs {
    /// The sandbox, which may have ended
    #[arg(required_unless_present = "metadata", conflicts_with = "metadata")]
    id: Option<String>,
    /// Every sandbox with this label instead
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
}

impl Action for Logs {
    async fn run(self, client: &Client) -> Result<()> {
        let ids = match self.id {
            Some(id) => vec![id],
            None => {
                let query = Filter { metadata: self.metadata, ..Filter::default() }.query();
                client.records(&query).await?.into_iter().rev().map(|it| it.sandbox_id).collect()
            }
        };
        let mut all = Vec::new();
        for id in ids {
            for mut entry in client.logs(&id).await?.logs {
                entry.fields.insert("sandboxID".into(), id.clone());
                all.push(entry);
            }
        }
        self.format.many(&all).await
    }
}

#[derive(Args)]
pub struct Inspect {
    /// The sandbox, which may have ended [default: list all that are remembered]
    #[arg(conflicts_with = "filter")]
    id: Option<String>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    format: Format,
}

impl Action for Inspect {
    async fn run(self, client: &Client) -> Result<()> {
        let Some(id) = self.id else {
            let records = client.records(&self.filter.query()).await?;
            return self.format.many(&records).await;
        };
        let report = client.report(&id).await?;
        self.format.show(&report, std::slice::from_ref(&report.summary)).await?;
        if !self.format.is_table() {
            return Ok(());
        }
        let refused = report.refused.iter().map(|(target, count)| format!("{target} ({count})"));
        let requests =
            report.requests.iter().filter(|it| it.exchange.outcome == Outcome::Refused).count();
        let refused = refused.chain((requests > 0).then(|| format!("requests ({requests})")));
        let refused = refused.reduce(|list, next| format!("{list}, {next}"));
        let image = report.summary.image_digest.as_deref();
        let word = |is_so| if is_so { "yes" } else { "no" };
        let verdict = report.summary.verdict().map(|it| format!("{}: {}", it.fault, it.evidence));
        let lines = [
            format!("Fault:           {}", verdict.as_deref().unwrap_or("none")),
            format!("Image:           {}", image.unwrap_or("none")),
            format!("OOM kills:       {}", report.oom_kills),
            format!("Disk full:       {}", word(report.disk_full)),
            format!("Host disk full:  {}", word(report.host_disk_full)),
            format!("Unresponsive:    {}", word(report.unresponsive)),
            format!("Stalled by host: {} ms", report.stalled_ms),
            format!("Refused:         {}", refused.as_deref().unwrap_or("none")),
            format!("Truncated:       {}", word(report.truncated)),
        ];
        print(format!("\n{}\n\n", lines.map(|line| crate::output::sanitise(&line)).join("\n")))
            .await?;
        self.format.many(&report.commands).await?;
        if report.requests.is_empty() {
            return Ok(());
        }
        print("\n").await?;
        self.format.many(&report.requests).await
    }
}

impl Row for LogEntry {
    const HEADINGS: &[&str] = &["SANDBOX", "TIME", "LEVEL", "MESSAGE"];

    fn cells(&self) -> Vec<String> {
        let id = self.fields.get("sandboxID").cloned().unwrap_or_default();
        vec![id, format!("{:.3}", self.timestamp), self.level.clone(), self.message.clone()]
    }
}

impl Row for Summary {
    const HEADINGS: &[&str] =
        &["ID", "TEMPLATE", "STARTED", "ENDED", "METADATA", "REWARD", "FAULT", "WHY"];

    fn cells(&self) -> Vec<String> {
        let metadata = self.metadata.iter().map(|(key, value)| format!("{key}={value}"));
        let why = self.end_reason.map(|reason| format!("{reason:?}").to_lowercase()).into_iter();
        vec![
            self.sandbox_id.clone(),
            self.alias.as_ref().unwrap_or(&self.template_id).clone(),
            relative(self.started_at),
            self.ended_at.map(relative).unwrap_or_default(),
            metadata.collect::<Vec<_>>().join(","),
            self.reward.map(|it| it.to_string()).unwrap_or_default(),
            self.fault.map(|it| it.to_string()).unwrap_or_default(),
            why.chain(self.end_detail.clone()).collect::<Vec<_>>().join(": "),
        ]
    }
}

impl Row for Command {
    const HEADINGS: &[&str] = &["PID", "USER", "TIME", "RESULT", "COMMAND"];

    fn cells(&self) -> Vec<String> {
        let result = if self.timed_out { Some("timed out") } else { self.status.as_deref() };
        let time = self.duration_ms.map(|ms| format!("{ms} ms")).unwrap_or_default();
        vec![
            self.pid.to_string(),
            self.user.clone(),
            time,
            result.unwrap_or("not ended").into(),
            format!("{:.100}", self.command),
        ]
    }
}

impl Row for Requested {
    const HEADINGS: &[&str] = &["METHOD", "URL", "STATUS", "BYTES", "OUTCOME", "REASON"];

    fn cells(&self) -> Vec<String> {
        let Exchange { method, url, status, bytes, outcome, reason } = self.exchange.clone();
        let status = status.map(|it| it.to_string()).unwrap_or_default();
        vec![
            method,
            format!("{url:.150}"),
            status,
            bytes.to_string(),
            outcome.to_string(),
            reason.unwrap_or_default(),
        ]
    }
}
