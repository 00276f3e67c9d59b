//! A PostgreSQL server of the benchmark's own, with its default settings.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_catalog::Catalog;
use rustix::process::{Pid, Signal};
use tempfile::TempDir;
use tokio::process::Command;

/// It refuses to run as root.
const NOBODY: u32 = 65_534;

/// Debian keeps them off `PATH`.
pub fn programs() -> Option<PathBuf> {
    let on_path = coppice_vmm::find_program("initdb").and_then(|it| Some(it.parent()?.to_owned()));
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    on_path
        .or(versions.map(|it| it.path().join("bin")).filter(|it| it.join("initdb").exists()).max())
}

pub struct Postgres {
    process: std::process::Child,
    pub url: String,
    _folder: TempDir,
}

impl Postgres {
    pub async fn start() -> Result<Self> {
        // Unlike /tmp it is on a disk, and unlike the data folder that user can reach it.
        let (programs, folder) =
            (programs().context("find initdb")?, tempfile::tempdir_in("/var/tmp")?);
        std::os::unix::fs::chown(folder.path(), Some(NOBODY), None)?;
        let command = |name| {
            let mut command = Command::new(programs.join(name));
            command.uid(NOBODY).gid(NOBODY).current_dir(folder.path()).args(["-D", "data"]);
            command
        };
        let (password, file) = (coppice_model::ids::secret(), folder.path().join("password"));
        std::fs::write(&file, &password)?;
        let options = [
            "-U",
            "coppice",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--locale=C",
        ];
        let made = command("initdb").args(options).output().await?;
        ensure!(made.status.success(), "initdb failed: {}", String::from_utf8_lossy(&made.stderr));
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let mut server = command("postgres").into_std();
        server.args(["-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]).stderr(Stdio::null());
        let url = format!("postgres://coppice:{password}@127.0.0.1:{port}/postgres");
        let this = Self { process: server.spawn()?, url, _folder: folder };
        let mut tries = 1..100;
        while let Err(error) = Catalog::connect(&this.url).await {
            ensure!(tries.next().is_some(), "PostgreSQL does not answer: {error}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(this)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike a kill, this ends its children and frees its shared memory.
        let _ = rustix::process::kill_process(Pid::from_child(&self.process), Signal::QUIT);
        let _ = self.process.wait();
    }
}
