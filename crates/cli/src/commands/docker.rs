//! `docker`.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_client::Client;
use coppice_docker::{Engine, GROUP_KEY, Options};
use rustix::process::{Pid, Resource, Rlimit, Signal};
use tokio::net::{UnixListener, UnixStream};

use super::images::Size;
use crate::signals::Signals;
use crate::{exit, output};

#[derive(clap::Args)]
pub struct Docker {
    /// What its containers are labelled with [default: this host, and the ID of this process]
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Remove the group's containers at the end
    #[arg(long)]
    rm: bool,
    /// Where to listen [default: in a new temporary folder]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    // Of a container that asks for none.
    #[command(flatten)]
    size: Size,
    /// The program, and its arguments
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// The start of the name of each group that no one named on this host.
fn host_prefix() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    format!("{:.64}-", name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"))
}

/// Whether the process that a group was named after has ended.
fn is_abandoned(group: &str) -> bool {
    let pid = group
        .strip_prefix(&host_prefix())
        .and_then(|pid| Pid::from_raw(pid.parse::<i32>().ok()?.max(0)));
    pid.is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
}

fn warn_of(group: &str, count: usize) {
    let group = output::sanitise(group);
    let _ = writeln!(
        io::stderr(),
        "coppice: containers left in the group {group}: {count}. `coppice rm --metadata {GROUP_KEY}={group}` removes them."
    );
}

/// Only its user can open it.
async fn listen(path: &Path) -> Result<UnixListener> {
    ensure!(UnixStream::connect(path).await.is_err(), "another program listens there");
    let is_socket = |it: fs::Metadata| std::os::unix::fs::FileTypeExt::is_socket(&it.file_type());
    if path.symlink_metadata().is_ok_and(is_socket) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)?)
}

impl Docker {
    pub async fn run(self, client: &Client, signals: &mut Signals) -> Result<u8> {
        let group =
            self.group.unwrap_or_else(|| format!("{}{}", host_prefix(), std::process::id()));
        let Size { cpus, memory: memory_mib, disk: disk_mib } = self.size;
        let options = Options { group: group.clone(), cpus, memory_mib, disk_mib };
        let engine =
            signals.guard(async { Ok(Engine::open(client.clone(), options).await?) }).await?;
        let folder = tempfile::Builder::new()
            .prefix("coppice-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let path =
            std::path::absolute(self.socket.unwrap_or_else(|| folder.path().join("docker.sock")))?;
        let listener =
            listen(&path).await.with_context(|| format!("cannot listen on {}", path.display()))?;
        let host = format!("unix://{}", path.display());
        let mut groups = signals.guard(async { Ok(engine.adopt_group().await?) }).await?;
        groups.retain(|group, _| is_abandoned(group));
        groups.iter().for_each(|(group, &count)| warn_of(group, count));

        let status = tokio::select! {
            status = attend(&self.command, &host, signals) => status,
            never = engine.serve(listener) => match never {},
        };
        let _ = fs::remove_file(path);
        let tidy = async {
            if self.rm {
                return Ok(engine.remove_group().await?);
            }
            match engine.group().await?.len() {
                0 => {}
                count => warn_of(&group, count),
            }
            Ok(())
        };
        // The program's status matters more.
        if let Err(error) = signals.guard(tidy).await {
            exit::print_error(&error.context(format!("cannot look after the group {group}")));
        }
        status
    }
}

/// Runs the program to its end. Without one, it waits for a signal.
async fn attend(command: &[OsString], host: &str, signals: &mut Signals) -> Result<u8> {
    let Some((program, args)) = command.split_first() else {
        raise_file_limit();
        output::print(format!("export DOCKER_HOST='{}'\n", host.replace('\'', r"'\''"))).await?;
        signals.next().await;
        return Ok(0);
    };
    let mut command = tokio::process::Command::new(program);
    command.args(args).env("DOCKER_HOST", host);
    // Each of these would send a client elsewhere, or have it speak TLS.
    for name in
        ["DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "BUILDX_BUILDER"]
    {
        command.env_remove(name);
    }
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            exit::print_error(
                &anyhow::Error::new(error).context(format!("cannot run {}", program.display())),
            );
            return Ok(status);
        }
    };
    raise_file_limit();
    let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
    // It is served to the end, since a program that is interrupted removes its containers.
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            exit::Stopped(number) = signals.next() => {
                // A terminal has sent its interrupt to the program too.
                let is_shared = number == libc::SIGINT && is_in_foreground();
                if let Some((pid, signal)) = pid.zip(Signal::from_named_raw(number)).filter(|_| !is_shared) {
                    let _ = rustix::process::kill_process(pid, signal);
                }
            }
        }
    };
    let code = status.code().and_then(|code| code.try_into().ok());
    Ok(code.or(status.signal().map(exit::by_signal)).unwrap_or(exit::OWN_FAILURE))
}

fn is_in_foreground() -> bool {
    let terminal = fs::File::open("/dev/tty");
    terminal.is_ok_and(|it| rustix::termios::tcgetpgrp(it) == Ok(rustix::process::getpgrp()))
}

/// Each container that runs takes a connection, and each of its streams two.
fn raise_file_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit { current: maximum.or(Some(10_240)), maximum },
    );
}
