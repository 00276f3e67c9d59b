//! Other people's programs: servers on loopback, and tools that run to their end.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::host;

/// What a program printed, if it succeeded.
pub async fn output(program: &str, args: &[&dyn AsRef<OsStr>]) -> Result<String> {
    let done =
        Command::new(program).args(args).stdin(Stdio::null()).kill_on_drop(true).output().await;
    let done = done.with_context(|| format!("cannot run {program}"))?;
    ensure!(done.status.success(), "{program} failed: {}", String::from_utf8_lossy(&done.stderr));
    Ok(String::from_utf8(done.stdout)?)
}

pub struct Server {
    _process: Child,
    pub address: SocketAddr,
    pub folder: TempDir,
}

impl Server {
    pub async fn start(
        scratch: &Path,
        command: impl FnOnce(&Path, SocketAddr) -> Result<Command>,
    ) -> Result<Self> {
        let folder = tempfile::tempdir_in(scratch)?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let mut command = command(folder.path(), address)?;
        let process =
            command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn();
        let process = process.with_context(|| format!("cannot run {command:?}"))?;
        host::until("a server to listen", || TcpStream::connect(address).is_ok()).await?;
        Ok(Self { _process: process, address, folder })
    }
}
