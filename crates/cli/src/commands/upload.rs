//! `upload`. A folder travels as a tar, which keeps permissions and links, and takes one command.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_client::{Client, Envd};
use coppice_protocol::envd::filesystem::FileType;

use super::tools::{finish, tool};
use super::{Action, enter};
use crate::pipe::{Blocking, Pipe};
use crate::progress::Bar;
use crate::session;

const STEP: &str = "Uploading";

#[derive(clap::Args)]
pub struct Upload {
    /// The sandbox
    id: String,
    /// A file, a folder, or - for standard input
    local: PathBuf,
    /// Where to put it. A relative path starts at the user's home
    remote: String,
    /// Who will own it [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
}

impl Action for Upload {
    async fn run(self, client: &Client) -> Result<()> {
        let failed = format!("cannot upload {}", self.local.display());
        self.copy(client).await.context(failed)
    }
}

impl Upload {
    async fn copy(self, client: &Client) -> Result<()> {
        if self.local == Path::new("-") {
            let envd = enter(client, &self.id, self.user).await?;
            let input = Pipe::from_reader(Blocking(std::io::stdin()));
            return send_file(&envd, input, 0, &self.remote).await;
        }
        let file = File::open(&self.local)?;
        let metadata = file.metadata()?;
        let envd = enter(client, &self.id, self.user).await?;
        let into_folder = match envd.stat(&self.remote).await {
            Ok(entry) => entry.kind == FileType::Directory,
            Err(error) if error.is_not_found() => self.remote.ends_with('/'),
            Err(error) => return Err(error.into()),
        };
        let remote = match self.local.file_name().filter(|_| into_folder) {
            Some(name) => Path::new(&self.remote).join(name),
            None => self.remote.into(),
        };
        let remote = remote.to_str().context("its name is not UTF-8")?;
        if metadata.is_dir() {
            return send_folder(&envd, self.local, remote).await;
        }
        send_file(&envd, Pipe::from_reader(file), metadata.len(), remote).await?;
        if metadata.permissions().mode() & 0o100 != 0 {
            let chmod = tool(&["chmod", "a+x", &envd.stat(remote).await?.path]);
            finish(envd.start(&chmod).await?, |_| Ok(())).await.context("chmod failed")?;
        }
        Ok(())
    }
}

async fn send_file(envd: &Envd, content: Pipe, size: u64, remote: &str) -> Result<()> {
    let bar = Bar::terminal_only();
    let (body, read_error) = content.into_body(|sent| bar.progress(STEP, sent, size));
    tokio::select! {
        sent = envd.upload(remote, body) => Ok(sent?),
        error = read_error => Err(error.into()),
    }
}

async fn send_folder(envd: &Envd, local: PathBuf, remote: &str) -> Result<()> {
    match envd.make_dir(remote).await {
        Err(error) if error.status() != Some(409) => return Err(error.into()),
        _ => {}
    }
    let archive = Pipe::from_writer(move |writer| {
        let mut tar = tar::Builder::new(writer);
        tar.follow_symlinks(false);
        // BusyBox cannot read sparse members.
        tar.sparse(false);
        tar.append_dir_all("", local)?;
        tar.finish()
    });
    let mut untar = tool(&["tar", "-xof", "-"]);
    (untar.cwd, untar.stdin) = (Some(remote.into()), true);
    let process = envd.start(&untar).await?;
    let bar = Bar::terminal_only();
    let feed = session::feed(envd, process.pid, archive, false, |sent| bar.progress(STEP, sent, 0));
    let pid = process.pid;
    tokio::select! {
        done = finish(process, |_| Ok(())) => done,
        Err(error) = feed => {
            let _ = envd.close_stdin(pid).await;
            Err(error)
        }
    }
}
