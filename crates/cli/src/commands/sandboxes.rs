//! The commands on a sandbox's life cycle.

use anyhow::{Context, Result, anyhow};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use coppice_client::{Client, SandboxFilter};
use coppice_protocol::api::{
    self, AutoResume, Connect, Forked, NewSandbox, Sandbox, SandboxInfo, State,
};
use coppice_protocol::templates::BASE;
use futures_util::{StreamExt, stream};

use super::{Action, fail_if_any, images};
use crate::output::{Format, Row, relative};
use crate::values;
use crate::variables::Variables;

const PARALLEL_REMOVALS: usize = 16;

#[derive(Args)]
pub struct Start {
    /// A template, a snapshot, or an image [default: base]
    image: Option<String>,
    /// How long it lives
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::seconds)]
    timeout: u32,
    #[command(flatten)]
    variables: Variables,
    #[command(flatten)]
    size: images::Size,
    /// Mount a volume
    #[arg(short, long, value_name = "NAME:PATH[:ro]", value_parser = volume)]
    volume: Vec<api::VolumeMount>,
    /// Close the network, DNS too, except for what --allow names
    #[arg(long)]
    no_internet: bool,
    /// Addresses, ranges, domains or *.domain that it may reach whatever is denied
    #[arg(long, value_name = "TARGET", value_delimiter = ',')]
    allow: Vec<String>,
    /// Addresses or ranges that it may not reach
    #[arg(long, value_name = "RANGE", value_delimiter = ',')]
    deny: Vec<String>,
    /// A label to find it by
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    /// Pause it when its time is up, instead of removing it
    #[arg(long)]
    auto_pause: bool,
    /// Resume it when a request for it arrives
    #[arg(long)]
    auto_resume: bool,
    /// In a cluster, capture it this often, so that it can go on if its node fails
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    checkpoint: Option<u32>,
    /// Boot from the template's disk, without its memory
    #[arg(long)]
    reboot: bool,
    #[command(flatten)]
    format: Format,
}

fn volume(text: &str) -> Result<api::VolumeMount, &'static str> {
    let (name, path) = text.split_once(':').ok_or("expected NAME:PATH")?;
    Ok(api::VolumeMount { name: name.into(), path: path.into(), read_only: false })
}

impl Action for Start {
    async fn run(self, client: &Client) -> Result<()> {
        let from = images::sandbox_of(client, self.image.as_deref().unwrap_or(BASE)).await?;
        let new = NewSandbox {
            timeout: Some(self.timeout),
            env_vars: Some(self.variables.all()),
            cpu_count: self.size.cpus,
            memory_mb: self.size.memory,
            disk_size_mb: self.size.disk,
            volume_mounts: Some(self.volume),
            allow_internet_access: self.no_internet.then_some(false),
            network: Some(api::Network {
                allow_out: Some(self.allow),
                deny_out: Some(self.deny),
                ..Default::default()
            }),
            metadata: Some(self.metadata.into_iter().collect()),
            auto_pause: self.auto_pause.then_some(true),
            auto_resume: self.auto_resume.then_some(AutoResume { enabled: true }),
            memory: self.reboot.then_some(false),
            checkpoint_seconds: self.checkpoint,
            ..from
        };
        self.format.one(&client.create(&new).await?).await
    }
}

#[derive(Args)]
pub struct List {
    /// Only those in this state
    #[arg(long, value_parser = state())]
    state: Option<State>,
    /// Only those of this template
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
}

fn state() -> impl TypedValueParser<Value = State> {
    let names = PossibleValuesParser::new(["running", "paused"]);
    names.try_map(|name| serde_json::from_value(name.into()))
}

impl Action for List {
    async fn run(self, client: &Client) -> Result<()> {
        let metadata = self.metadata.into_iter().collect();
        let filter = SandboxFilter {
            state: self.state,
            template: self.template,
            metadata,
            containers: false,
        };
        self.format.many(&client.sandboxes(&filter).await?).await
    }
}

#[derive(Args)]
pub struct Timeout {
    /// The sandbox
    id: String,
    /// Seconds from now, or a number with s, m, h or d
    #[arg(value_parser = values::seconds)]
    duration: u32,
}

impl Action for Timeout {
    async fn run(self, client: &Client) -> Result<()> {
        Ok(client.set_timeout(&self.id, self.duration).await?)
    }
}

#[derive(Args)]
pub struct Remove {
    /// The sandboxes
    #[arg(required_unless_present = "metadata", conflicts_with = "metadata", value_name = "ID")]
    ids: Vec<String>,
    /// Every sandbox with this label instead
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
}

impl Action for Remove {
    async fn run(self, client: &Client) -> Result<()> {
        if !self.metadata.is_empty() {
            let failed = client.kill_matching(self.metadata.into_iter().collect()).await?.failed;
            return fail_for(failed, "remove");
        }
        let remove =
            async |id| client.kill(id).await.with_context(|| format!("cannot remove {id}"));
        let removals = stream::iter(&self.ids).map(|id| remove(id.as_str()));
        let outcomes: Vec<_> = removals.buffered(PARALLEL_REMOVALS).collect().await;
        fail_if_any(outcomes.into_iter().filter_map(Result::err).collect())
    }
}

fn fail_for(failed: api::StringMap, verb: &str) -> Result<()> {
    fail_if_any(failed.iter().map(|(id, why)| anyhow!("cannot {verb} {id}: {why}")).collect())
}

// One sandbox, or all of a run.
#[derive(Args)]
struct Chosen {
    /// The sandbox
    #[arg(required_unless_present = "metadata", conflicts_with = "metadata")]
    id: Option<String>,
    /// Every sandbox with this label instead
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
}

#[derive(Args)]
pub struct Pause {
    #[command(flatten)]
    chosen: Chosen,
    /// Keep the files and not the memory, so that it boots afresh
    #[arg(long)]
    disk_only: bool,
}

impl Action for Pause {
    async fn run(self, client: &Client) -> Result<()> {
        let pause = api::Pause { memory: Some(!self.disk_only), ..api::Pause::default() };
        let Chosen { id, metadata } = self.chosen;
        let Some(id) = id else {
            let outcomes = client.pause_matching(&metadata.into_iter().collect(), &pause).await?;
            return fail_for(outcomes.failed, "pause");
        };
        Ok(client.pause(&id, &pause).await?)
    }
}

#[derive(Args)]
pub struct Resume {
    #[command(flatten)]
    chosen: Chosen,
    /// Boot from the disk, and drop the saved memory
    #[arg(long)]
    reboot: bool,
    /// How long it lives from now. With --metadata, each keeps the time that it had left if that is more
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::seconds)]
    timeout: u32,
    #[command(flatten)]
    format: Format,
}

impl Action for Resume {
    async fn run(self, client: &Client) -> Result<()> {
        let memory = self.reboot.then_some(false);
        let connect = Connect { timeout: Some(self.timeout), memory, ..Connect::default() };
        let Chosen { id, metadata } = self.chosen;
        let Some(id) = id else {
            let outcomes =
                client.resume_matching(&metadata.into_iter().collect(), &connect).await?;
            return fail_for(outcomes.failed, "resume");
        };
        self.format.one(&client.connect(&id, &connect).await?).await
    }
}

#[derive(Args)]
pub struct Fork {
    /// The sandbox
    id: String,
    /// Start from the state after its Nth command. It may have ended since
    #[arg(long, value_name = "N")]
    turn: Option<u32>,
    /// A label of their own, on top of its labels
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    /// How many copies to make
    #[arg(long, value_name = "N", default_value_t = 1)]
    count: u32,
    /// How long they live
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::seconds)]
    timeout: u32,
    #[command(flatten)]
    format: Format,
}

impl Action for Fork {
    async fn run(self, client: &Client) -> Result<()> {
        let metadata = (!self.metadata.is_empty()).then(|| self.metadata.into_iter().collect());
        let fork = api::Fork {
            count: Some(self.count),
            timeout: Some(self.timeout),
            turn: self.turn,
            metadata,
        };
        let (mut children, mut errors) = (Vec::new(), Vec::new());
        for forked in client.fork(&self.id, &fork).await? {
            match forked {
                Forked::Sandbox(child) => children.push(child),
                Forked::Error(error) => errors.push(anyhow!("a copy failed: {}", error.message)),
            }
        }
        self.format.many(&children).await?;
        fail_if_any(errors)
    }
}

impl Row for Sandbox {
    const HEADINGS: &[&str] = &["ID", "TEMPLATE", "CPUS", "MEMORY"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.sandbox_id.clone(),
            self.alias.as_ref().unwrap_or(&self.template_id).clone(),
            self.cpu_count.to_string(),
            format!("{} MiB", self.memory_mb),
        ]
    }
}

impl Row for SandboxInfo {
    const HEADINGS: &[&str] =
        &["ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "STARTED", "ENDS", "METADATA"];

    fn cells(&self) -> Vec<String> {
        let (state, end) = match self.state {
            State::Running if self.unresponsive_since.is_some() => {
                ("unresponsive", Some(self.end_at))
            }
            State::Running => ("running", Some(self.end_at)),
            State::Paused => ("paused", self.expires_at),
        };
        let metadata = self.metadata.iter().map(|(key, value)| format!("{key}={value}"));
        vec![
            self.sandbox_id.clone(),
            self.alias.as_ref().unwrap_or(&self.template_id).clone(),
            state.into(),
            self.cpu_count.to_string(),
            format!("{} MiB", self.memory_mb),
            relative(self.started_at),
            end.map_or_else(|| "never".into(), relative),
            metadata.collect::<Vec<_>>().join(","),
        ]
    }
}
