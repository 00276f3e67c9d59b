//! `run`, `exec` and `connect`.

use std::convert::Infallible;
use std::io::{IsTerminal, stdin};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{Client, Command};
use coppice_protocol::api::{Connect, NewSandbox};
use tokio::time::{sleep, timeout};

use super::{enter, images};
use crate::signals::Signals;
use crate::variables::Variables;
use crate::{exit, session, terminal, values};

/// The seconds that the sandbox of a `run` outlives a client that was killed outright.
const RUN_LEASE: u32 = 60;
/// The seconds that a sandbox has left, at least, when its shell is closed.
const SHELL_LEASE: u32 = 300;
/// How long we wait for the node in order to clean up.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
struct Setting {
    /// Who runs it [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
    /// Where it starts
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    #[command(flatten)]
    variables: Variables,
}

impl Setting {
    fn command(&self, program: &str, args: &[impl AsRef<str>], tty: bool) -> Command {
        let mut command = Command::new(program, args.iter().map(AsRef::as_ref));
        command.cwd.clone_from(&self.workdir);
        command.stdin = !stdin().is_terminal();
        if tty {
            command.pty = Some(terminal::size());
            // An image is more likely to know these than the user's own terminal and locale.
            command.env.insert("TERM".into(), "xterm-256color".into());
            command.env.insert("LANG".into(), "C.UTF-8".into());
        }
        command.env.extend(self.variables.all());
        command
    }
}

#[derive(Args)]
struct Job {
    #[command(flatten)]
    setting: Setting,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Kill the command after this long [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    timeout: Option<u32>,
    /// The program and its arguments. No shell reads them
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<String>,
}

impl Job {
    fn command(&self) -> Result<Command> {
        let (program, args) = self.words.split_first().context("no command was given")?;
        let seconds = self.timeout.filter(|&seconds| seconds > 0);
        let timeout = seconds.map(|seconds| Duration::from_secs(seconds.into()));
        Ok(Command { timeout, ..self.setting.command(program, args, self.tty) })
    }
}

#[derive(Args)]
pub struct Exec {
    /// The sandbox
    id: String,
    #[command(flatten)]
    job: Job,
}

impl Exec {
    pub async fn run(self, client: &Client, signals: &mut Signals) -> Result<u8> {
        let envd = signals.guard(enter(client, &self.id, self.job.setting.user.clone())).await?;
        session::run(&envd, &self.job.command()?, signals).await
    }
}

#[derive(Args)]
pub struct Shell {
    /// The sandbox
    id: String,
    #[command(flatten)]
    setting: Setting,
}

impl Shell {
    pub async fn run(self, client: &Client, signals: &mut Signals) -> Result<u8> {
        let connected = async { Ok(client.connect(&self.id, &lease(SHELL_LEASE)).await?) };
        let token = signals.guard(connected).await?.envd_access_token;
        let command = self.setting.command("/bin/bash", &["-l"], stdin().is_terminal());
        let envd = client.envd(&self.id, &token)?.with_user(self.setting.user);
        tokio::select! {
            status = session::run(&envd, &command, signals) => status,
            never = keep_alive(client, &self.id, SHELL_LEASE) => match never {},
        }
    }
}

#[derive(Args)]
pub struct Run {
    /// A template, a snapshot, or an image
    image: String,
    #[command(flatten)]
    job: Job,
}

impl Run {
    pub async fn run(self, client: &Client, signals: &mut Signals) -> Result<u8> {
        let new = signals.guard(images::sandbox_of(client, &self.image)).await?;
        let new = NewSandbox { timeout: Some(RUN_LEASE), ..new };
        let mut creating = pin!(client.create(&new));
        let sandbox = tokio::select! {
            sandbox = &mut creating => sandbox?,
            stopped = signals.next() => {
                // The node finishes a create whose client has gone, so wait for the ID to remove.
                if let Ok(Ok(sandbox)) = timeout(CLEANUP_TIMEOUT, creating).await {
                    remove(client, &sandbox.sandbox_id).await;
                }
                return Err(stopped.into());
            }
        };
        let id = &sandbox.sandbox_id;
        let job = async {
            let envd = client.envd(id, &sandbox.envd_access_token)?;
            let envd = envd.with_user(self.job.setting.user.clone());
            session::run(&envd, &self.job.command()?, signals).await
        };
        let status = tokio::select! {
            status = job => status,
            never = keep_alive(client, id, RUN_LEASE) => match never {},
        };
        remove(client, id).await;
        status
    }
}

/// A failure is shown and changes no exit status: the lease runs out by itself.
async fn remove(client: &Client, id: &str) {
    let error = match timeout(CLEANUP_TIMEOUT, client.kill(id)).await {
        Ok(Err(error)) if !error.is_not_found() => anyhow::Error::new(error),
        Ok(_) => return,
        Err(elapsed) => elapsed.into(),
    };
    exit::print_error(&error.context(format!("cannot remove the sandbox {id}")));
}

/// Connecting extends a sandbox's life, and never shortens it.
fn lease(seconds: u32) -> Connect {
    Connect { timeout: Some(seconds), ..Connect::default() }
}

async fn keep_alive(client: &Client, id: &str, seconds: u32) -> Infallible {
    let period = Duration::from_secs(seconds.into()) / 6;
    loop {
        sleep(period).await;
        // There is time for more tries, and a sandbox that is gone shows in the session.
        let _ = timeout(period, client.connect(id, &lease(seconds))).await;
    }
}
