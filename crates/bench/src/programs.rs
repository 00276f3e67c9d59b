//! Other people's programs: servers on loopback, and tools that run to their end.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use coppice_net::Namespace;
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

/// Dropping it ends its workers too.
pub struct Nginx(Child);

impl Nginx {
    pub async fn start(
        inside: &Namespace,
        folder: &Path,
        workers: &str,
        servers: &str,
        address: SocketAddr,
    ) -> Result<Self> {
        std::fs::create_dir(folder)?;
        let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let scratch = kinds.map(|kind| format!("{kind}_temp_path {kind};")).concat();
        let settings = format!(
            "daemon off; user root; worker_processes {workers}; pid pid; error_log stderr emerg; events {{}} \
             http {{ access_log off; keepalive_requests 1000000000; {scratch} {servers} }}"
        );
        std::fs::write(folder.join("nginx.conf"), settings)?;
        let mut command = Command::new("nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder).stdout(Stdio::null());
        let mut nginx = Self(inside.enter(|| command.spawn())?);
        while inside.enter(|| TcpStream::connect(address)).is_err() {
            ensure!(nginx.0.try_wait()?.is_none(), "nginx ended");
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        Ok(nginx)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let pid = self.0.id().and_then(|id| rustix::process::Pid::from_raw(id.cast_signed()));
        pid.map(|pid| rustix::process::kill_process(pid, rustix::process::Signal::TERM));
    }
}
