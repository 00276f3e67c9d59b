//! Joins a command in a sandbox to our own input, output, terminal and signals.

use std::convert::Infallible;
use std::future::pending;
use std::io::{stderr, stdin};
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_client::{Command, Envd, Error, Process, ProcessEvent};
use coppice_protocol::envd::process::{End, Input, Signal};
use rustix::termios::Termios;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::exit::{self, Stopped};
use crate::pipe::{Blocking, Pipe};
use crate::signals::Signals;
use crate::{output, terminal};

/// How long a command has to act on a signal, and a node to act on a kill.
const GRACE: Duration = Duration::from_secs(5);
const END_OF_FILE_KEY: u8 = 4;

/// Returns the command's exit status. If we stop first, the command is killed.
pub async fn run(envd: &Envd, command: &Command, signals: &mut Signals) -> Result<u8> {
    let has_pty = command.pty.is_some();
    let resized = signal(SignalKind::window_change())?;
    let process = signals.guard(async { Ok(envd.start(command).await?) }).await?;
    let pid = process.pid;
    let raw = has_pty.then(|| terminal::Mode::set(Termios::make_raw)).transpose()?;
    let input = async {
        if has_pty || command.stdin {
            feed(envd, pid, Pipe::from_reader(Blocking(stdin())), has_pty, |_| ()).await?;
        }
        pending::<Result<Infallible>>().await
    };
    let outcome = tokio::select! {
        end = print_output(process) => end,
        Err(error) = input => Err(error),
        stopped = pass_signals(envd, pid, signals) => Err(stopped.into()),
        never = pass_resizes(envd, pid, resized), if has_pty => match never {},
    };
    drop(raw);
    match outcome {
        Ok(end) => Ok(end.shell_status()),
        Err(error) if error.downcast_ref().is_some_and(Error::is_deadline) => {
            exit::print_error(&error);
            Ok(exit::TIMED_OUT)
        }
        // The sandbox may have been paused, and the command should then be there on resume.
        Err(error) if error.is::<Error>() => Err(error.context("lost touch with the command")),
        Err(error) => {
            let group = signal_group(envd, pid, libc::SIGKILL);
            let both = async { tokio::join!(group, envd.signal(pid, Signal::Kill)) };
            let _ = timeout(GRACE, both).await;
            Err(error)
        }
    }
}

async fn print_output(mut process: Process) -> Result<End> {
    loop {
        match process.next().await? {
            ProcessEvent::Stdout(bytes) => output::print(bytes).await?,
            ProcessEvent::Stderr(bytes) => output::write(stderr(), &bytes).await?,
            ProcessEvent::End(end) => return Ok(end),
        }
    }
}

/// Sends a command all of `input`, or as much as it takes. `progress` gets the bytes sent so far.
pub async fn feed(
    envd: &Envd,
    pid: u32,
    mut input: Pipe,
    has_pty: bool,
    progress: impl Fn(u64),
) -> Result<()> {
    let kind = if has_pty { Input::Pty } else { Input::Stdin };
    let mut total = 0;
    let outcome = loop {
        match input.next().await.context("cannot read the input")? {
            Some(chunk) => {
                total += chunk.len() as u64;
                if let Err(error) = envd.send_input(pid, kind(chunk.into())).await {
                    break Err(error);
                }
                progress(total);
            }
            None if has_pty => break envd.send_input(pid, kind(vec![END_OF_FILE_KEY])).await,
            None => break envd.close_stdin(pid).await,
        }
    };
    match outcome {
        // It has exited, or closed its input. Its status tells whether that was a failure.
        Ok(()) | Err(Error::Rpc(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Passes on the first signal, and returns when there is no more point in waiting for its effect.
async fn pass_signals(envd: &Envd, pid: u32, signals: &mut Signals) -> Stopped {
    let first = signals.next().await;
    let wait = async {
        signal_group(envd, pid, first.0).await;
        pending::<()>().await;
    };
    tokio::select! {
        _ = timeout(GRACE, wait) => first,
        _ = signals.next() => first,
    }
}

/// envd's own call knows two signals, and sends them to one process. A terminal signals the group.
async fn signal_group(envd: &Envd, pid: u32, signal: i32) {
    let script = format!("kill -n {signal} -- -{pid} || kill -n {signal} {pid}");
    let command = Command { cwd: Some("/".into()), ..Command::new("/bin/bash", ["-c", &script]) };
    let _ = envd.run(&command).await;
}

async fn pass_resizes(
    envd: &Envd,
    pid: u32,
    mut resized: tokio::signal::unix::Signal,
) -> Infallible {
    while resized.recv().await.is_some() {
        let _ = envd.resize(pid, terminal::size()).await;
    }
    pending().await
}
