//! The commands that talk to a node over its API.

mod access;
mod build;
mod changes;
mod convert;
mod docker;
mod download;
mod exec;
mod forward;
mod images;
mod keys;
mod nodes;
mod recordings;
mod records;
mod sandboxes;
mod snapshots;
mod storage;
mod tools;
mod upload;
mod volumes;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Subcommand};
use coppice_client::{Client, Envd};
use coppice_protocol::api::{Connect, State};
use serde::Serialize;

use crate::output::{Format, Row};
use crate::signals::Signals;
use crate::target::Target;
use crate::{exit, output};

#[derive(Subcommand)]
pub enum Command {
    /// Make a template from an OCI image
    Pull(On<images::Pull>),
    /// Make a template from a Dockerfile
    Build(On<build::Build>),
    /// Run a command in a new sandbox, then remove the sandbox
    Run(On<exec::Run>),
    /// Start a sandbox
    Start(On<sandboxes::Start>),
    /// Open a shell in a sandbox
    Connect(On<exec::Shell>),
    /// Run a command in a sandbox
    Exec(On<exec::Exec>),
    /// Run a program whose Docker containers are sandboxes, or serve Docker's API until stopped
    Docker(On<docker::Docker>),
    /// Copy a file or folder into a sandbox
    Upload(On<upload::Upload>),
    /// Copy a file or folder out of a sandbox
    Download(On<download::Download>),
    /// Carry TCP from local ports to a sandbox's
    PortForward(On<forward::Forward>),
    /// Show what happened in sandboxes, event by event
    Logs(On<records::Logs>),
    /// Sum up what happened in a sandbox, or list those that are remembered
    Inspect(On<records::Inspect>),
    /// Print the records of a run in full, as JSON Lines
    Export(On<records::Export>),
    /// Note a reward on a sandbox's record
    Reward(On<records::Reward>),
    /// List the paths that a sandbox has changed, or get those files as a tar
    Changes(On<changes::Changes>),
    /// List the turns that a sandbox has kept
    Turns(On<changes::Turns>),
    /// List sandboxes
    Ls(On<sandboxes::List>),
    /// Set the time that a sandbox has left
    Timeout(On<sandboxes::Timeout>),
    /// Remove sandboxes
    Rm(On<sandboxes::Remove>),
    /// Save a sandbox and end its VM
    Pause(On<sandboxes::Pause>),
    /// Bring a paused sandbox back
    Resume(On<sandboxes::Resume>),
    /// Make running copies of a sandbox
    Fork(On<sandboxes::Fork>),
    /// Create, list and remove snapshots
    #[command(subcommand)]
    Snapshot(Snapshot),
    /// Put a sandbox back at a snapshot or a turn
    Rollback(On<snapshots::Rollback>),
    /// List and remove templates
    #[command(subcommand)]
    Template(Template),
    /// Convert images ahead of time, and publish them
    #[command(subcommand)]
    Image(Image),
    /// Show where the node's space went
    Df(On<storage::Df>),
    /// Free what nothing uses, on the node and in its repository
    Gc(On<storage::Gc>),
    /// Create, list and remove volumes
    #[command(subcommand)]
    Volume(Volume),
    /// List, move and remove recordings of the network
    #[command(subcommand)]
    Recording(Recording),
    /// Create, list and revoke API keys
    #[command(subcommand)]
    Key(Key),
    /// List a cluster's nodes
    Nodes(On<Format>),
    /// Pause every sandbox, or move them to other nodes, and stop the node
    Drain(On<nodes::Drain>),
    /// Check and store a node's URL and API key
    Auth(access::Auth),
    /// Print the shell exports that point the E2B SDKs at the node
    Env(Target),
    /// Print shell completions
    Completion { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum Snapshot {
    /// Save a sandbox, which keeps running
    Create(On<snapshots::Create>),
    /// List snapshots
    Ls(On<snapshots::List>),
    /// Remove snapshots
    Rm(On<images::Remove>),
}

#[derive(Subcommand)]
pub enum Template {
    /// List templates
    Ls(On<Format>),
    /// Remove templates
    Rm(On<images::Remove>),
}

#[derive(Subcommand)]
pub enum Image {
    /// Convert images into the repository. Run again, it goes on where it stopped
    Convert(On<convert::Convert>),
    /// Publish an image, or a template's or snapshot's disk, as an overlaybd image
    Push(On<convert::Push>),
}

#[derive(Subcommand)]
pub enum Volume {
    /// Make an empty volume
    Create(On<volumes::Create>),
    /// List volumes
    Ls(On<Format>),
    /// Remove a volume
    Rm(On<volumes::Remove>),
}

#[derive(Subcommand)]
pub enum Recording {
    /// List recordings
    Ls(On<Format>),
    /// List the answers that a recording has
    Inspect(On<recordings::Inspect>),
    /// Write a recording to a file
    Export(On<recordings::Export>),
    /// Make a recording from such a file
    Import(On<recordings::Import>),
    /// Remove recordings
    Rm(On<recordings::Remove>),
}

#[derive(Subcommand)]
pub enum Key {
    /// Make a key with sandboxes, templates and volumes of its own
    Create(On<keys::Create>),
    /// List keys
    Ls(On<Format>),
    /// Stop a key from working. What it made stays, for a new key of its name
    Revoke(On<keys::Revoke>),
    /// Print the key for Prometheus, which can only read /metrics
    Metrics(On<keys::Metrics>),
}

// A command's own arguments, and the node to run it on.
#[derive(Args)]
pub struct On<T: Args> {
    #[command(flatten)]
    args: T,
    #[command(flatten)]
    target: Target,
}

/// A command that needs a node, and that a signal may cut short at any point.
trait Action: Args {
    async fn run(self, client: &Client) -> Result<()>;
}

impl Command {
    /// The exit status for an error.
    pub fn failure_status(&self) -> u8 {
        match self {
            Self::Run(_) | Self::Exec(_) | Self::Connect(_) | Self::Docker(_) => exit::OWN_FAILURE,
            _ => 1,
        }
    }
}

pub fn run(command: Command) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = runtime.block_on(async { dispatch(command, &mut Signals::catch()?).await });
    // A write to a reader that has stalled must not hold up the exit.
    runtime.shutdown_background();
    status.map(ExitCode::from)
}

async fn dispatch(command: Command, signals: &mut Signals) -> Result<u8> {
    async fn act(on: On<impl Action>, signals: &mut Signals) -> Result<u8> {
        signals.guard(on.args.run(&on.target.client()?)).await.map(|()| 0)
    }
    match command {
        Command::Run(on) => on.args.run(&on.target.client()?, signals).await,
        Command::Exec(on) => on.args.run(&on.target.client()?, signals).await,
        Command::Connect(on) => on.args.run(&on.target.client()?, signals).await,
        Command::Build(on) => on.args.run(&on.target.client()?, signals).await,
        Command::Docker(on) => on.args.run(&on.target.client()?, signals).await,
        Command::Pull(on) => act(on, signals).await,
        Command::PortForward(on) => act(on, signals).await,
        Command::Image(Image::Convert(on)) => act(on, signals).await,
        Command::Image(Image::Push(on)) => act(on, signals).await,
        Command::Df(on) => act(on, signals).await,
        Command::Gc(on) => act(on, signals).await,
        Command::Logs(on) => act(on, signals).await,
        Command::Inspect(on) => act(on, signals).await,
        Command::Export(on) => act(on, signals).await,
        Command::Reward(on) => act(on, signals).await,
        Command::Changes(on) => act(on, signals).await,
        Command::Turns(on) => act(on, signals).await,
        Command::Volume(Volume::Create(on)) => act(on, signals).await,
        Command::Volume(Volume::Ls(on)) => list(on, signals, Client::volumes).await,
        Command::Volume(Volume::Rm(on)) => act(on, signals).await,
        Command::Recording(Recording::Ls(on)) => list(on, signals, Client::recordings).await,
        Command::Recording(Recording::Inspect(on)) => act(on, signals).await,
        Command::Recording(Recording::Export(on)) => act(on, signals).await,
        Command::Recording(Recording::Import(on)) => act(on, signals).await,
        Command::Recording(Recording::Rm(on)) => act(on, signals).await,
        Command::Key(Key::Create(on)) => act(on, signals).await,
        Command::Key(Key::Ls(on)) => list(on, signals, Client::keys).await,
        Command::Key(Key::Revoke(on)) => act(on, signals).await,
        Command::Key(Key::Metrics(on)) => act(on, signals).await,
        Command::Start(on) => act(on, signals).await,
        Command::Upload(on) => act(on, signals).await,
        Command::Download(on) => act(on, signals).await,
        Command::Ls(on) => act(on, signals).await,
        Command::Timeout(on) => act(on, signals).await,
        Command::Rm(on) => act(on, signals).await,
        Command::Pause(on) => act(on, signals).await,
        Command::Resume(on) => act(on, signals).await,
        Command::Fork(on) => act(on, signals).await,
        Command::Rollback(on) => act(on, signals).await,
        Command::Nodes(on) => list(on, signals, Client::nodes).await,
        Command::Drain(on) => act(on, signals).await,
        Command::Snapshot(Snapshot::Create(on)) => act(on, signals).await,
        Command::Snapshot(Snapshot::Ls(on)) => act(on, signals).await,
        Command::Template(Template::Ls(on)) => list(on, signals, Client::templates).await,
        Command::Snapshot(Snapshot::Rm(on)) | Command::Template(Template::Rm(on)) => {
            act(on, signals).await
        }
        Command::Auth(auth) => signals.guard(auth.run()).await.map(|()| 0),
        Command::Env(target) => signals.guard(access::print_env(&target)).await.map(|()| 0),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut crate::Cli::command(), "coppice", &mut script);
            signals.guard(output::print(script)).await.map(|()| 0)
        }
    }
}

/// Runs a listing that takes no filter.
async fn list<R: Row + Serialize>(
    on: On<Format>,
    signals: &mut Signals,
    fetch: impl AsyncFnOnce(&Client) -> coppice_client::Result<Vec<R>>,
) -> Result<u8> {
    let client = on.target.client()?;
    signals.guard(async { on.args.many(&fetch(&client).await?).await }).await.map(|()| 0)
}

/// The envd of a sandbox, which is resumed if it is paused. A running one keeps its end time.
async fn enter(client: &Client, id: &str, user: Option<String>) -> Result<Envd> {
    let info = client.sandbox(id).await?;
    let token = match (info.state, info.envd_access_token) {
        (State::Running, Some(token)) => token,
        _ => client.connect(id, &Connect::default()).await?.envd_access_token,
    };
    Ok(client.envd(id, &token)?.with_user(user))
}

/// Shows every error. The last is returned, to become the exit status.
fn fail_if_any(mut errors: Vec<anyhow::Error>) -> Result<()> {
    let last = errors.pop();
    errors.iter().for_each(exit::print_error);
    last.map_or(Ok(()), Err)
}
