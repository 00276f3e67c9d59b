//! More nodes, each a process with a folder of its own.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coppice_store::DataDir;
use tempfile::TempDir;
use tokio::process::Command;
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::servers::S3_KEYS;
use crate::Run;
use crate::subject::Subject;

pub struct Child {
    pub api: Subject,
    process: tokio::process::Child,
    pub folder: Arc<TempDir>,
}

impl Child {
    pub async fn empty(run: &Run<'_>, flags: &[&str]) -> Result<Self> {
        let folder = tempfile::tempdir_in(run.scratch)?;
        std::os::unix::fs::symlink(run.assets, DataDir::assets(folder.path()))?;
        Self::start(run, folder.into(), flags).await
    }

    /// Returns when it answers.
    pub async fn start(run: &Run<'_>, folder: Arc<TempDir>, flags: &[&str]) -> Result<Self> {
        let (config, url_file) = (&run.node.config, folder.path().join(DataDir::URL_FILE));
        let _ = std::fs::remove_file(&url_file);
        let mut command = Command::new(&config.program);
        // The operator's own settings must not send it to their repository.
        command.env_clear().envs(S3_KEYS).env("COPPICE_LOG", "warn");
        command.envs(
            ["PATH", "COPPICE_LOG"].iter().filter_map(|it| Some((it, std::env::var_os(it)?))),
        );
        let key = coppice_model::ids::secret();
        command.env("COPPICE_API_KEY", &key).args(["serve", "--listen", "127.0.0.1:0"]).args(flags);
        command.arg("--data-dir").arg(folder.path()).arg("--cgroup").arg(&config.cgroup);
        command.args(["--engine", &config.engine.to_string()]);
        command.args(["--block", &config.block.to_string()]);
        command.args(["--cpus", &config.library.size.cpus.to_string()]);
        command.args(config.network.iter().map(|network| format!("--subnet={}", network.subnet)));
        let mut process =
            command.stdin(Stdio::null()).process_group(0).kill_on_drop(true).spawn()?;
        loop {
            if let Some(status) = process.try_wait()? {
                bail!("a node ended with {status}");
            }
            if let Ok(url) = std::fs::read_to_string(&url_file) {
                let api = Subject::new(url.trim(), &key)?;
                api.client.health().await?;
                return Ok(Self { api, process, folder });
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    pub async fn await_uploads(&self) -> Result<()> {
        while let Some(repository) = self.api.client.storage().await?.repository {
            ensure!(repository.error.is_none(), "an upload failed: {:?}", repository.error);
            sleep(Duration::from_millis(250)).await;
            if repository.unsent_layers == 0 {
                break;
            }
        }
        Ok(())
    }

    pub async fn stop(mut self) -> Result<()> {
        self.drain().await
    }

    async fn drain(&mut self) -> Result<()> {
        self.api.tidy().await?;
        self.api.client.drain().await?;
        ensure!(self.process.wait().await?.success(), "a node did not stop cleanly");
        Ok(())
    }
}

impl Drop for Child {
    /// Its VMs would outlive it, so it is drained even after a failure.
    fn drop(&mut self) {
        if self.process.id().is_some() {
            let _ = tokio::task::block_in_place(|| Handle::current().block_on(self.drain()));
        }
    }
}
