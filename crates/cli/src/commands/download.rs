//! `download`. The guest is not trusted: it chooses no local path outside the destination.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_client::{Client, Command, Envd};
use coppice_protocol::envd::filesystem::{Entry, FileType};

use super::tools::{finish, tool};
use super::{Action, enter};
use crate::output;
use crate::progress::Bar;

const STEP: &str = "Downloading";
const TEMPORARY_PREFIX: &str = ".coppice-";

#[derive(clap::Args)]
pub struct Download {
    /// The sandbox
    id: String,
    /// A file or folder. A relative path starts at the user's home
    remote: String,
    /// Where to put it, or - for standard output
    local: PathBuf,
    /// Who reads it [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
}

impl Action for Download {
    async fn run(self, client: &Client) -> Result<()> {
        let envd = enter(client, &self.id, self.user.clone()).await?;
        self.copy(&envd).await.with_context(|| format!("cannot download {}", self.remote))
    }
}

impl Download {
    async fn copy(&self, envd: &Envd) -> Result<()> {
        let entry = envd.stat(&self.remote).await?;
        let is_folder = entry.kind == FileType::Directory;
        if self.local == Path::new("-") {
            ensure!(!is_folder, "a folder cannot go to standard output");
            // A bar would be drawn among the content.
            return self.stream(envd, io::stdout(), |_| ()).await;
        }
        let unwritable = || format!("cannot write {}", self.local.display());
        let bar = Bar::terminal_only();
        let progress = |done| bar.progress(STEP, done, entry.size);
        if !is_folder && self.local.metadata().is_ok_and(|old| !old.is_file() && !old.is_dir()) {
            // A device or a pipe is written to, and not replaced.
            let device = tokio::fs::File::create(&self.local).await.with_context(unwritable)?;
            return self.stream(envd, device, progress).await;
        }
        let local = self.destination().with_context(unwritable)?;
        let folder = local.parent().unwrap_or(&local);
        if is_folder {
            let mut archive = tempfile::tempfile_in(folder).with_context(unwritable)?;
            fetch_folder(envd, &entry, &mut archive, &bar).await?;
            return unpack(archive, &local).with_context(unwritable);
        }
        let mode = Permissions::from_mode(0o666 | entry.mode & 0o111);
        let file = temporary().permissions(mode).tempfile_in(folder).with_context(unwritable)?;
        if let Ok(old) = local.metadata() {
            file.as_file()
                .set_permissions(Permissions::from_mode(old.permissions().mode() & 0o777))?;
        }
        self.stream(envd, file.as_file(), progress).await?;
        file.persist(&local).map(drop).map_err(io::Error::from).with_context(unwritable)
    }

    /// An absolute path, with a link at its end followed.
    fn destination(&self) -> io::Result<PathBuf> {
        let mut local = std::path::absolute(&self.local)?;
        if local.is_dir() || self.local.as_os_str().as_encoded_bytes().ends_with(b"/") {
            fs::create_dir_all(&local)?;
            local = local.canonicalize()?;
            // A link at this name may be from an earlier download, so it is not followed.
            let remote = Path::new(&self.remote);
            local.extend(remote.file_name().filter(|_| remote != Path::new("~")));
            return Ok(local);
        }
        if local.exists() { local.canonicalize() } else { Ok(local) }
    }

    async fn stream(&self, envd: &Envd, to: impl AsFd, progress: impl Fn(u64)) -> Result<()> {
        let mut download = envd.download(&self.remote).await?;
        let mut done = 0;
        while let Some(chunk) = download.chunk().await? {
            output::write(&to, &chunk).await?;
            done += chunk.len() as u64;
            progress(done);
        }
        Ok(())
    }
}

fn temporary() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(TEMPORARY_PREFIX);
    builder
}

async fn fetch_folder(envd: &Envd, folder: &Entry, archive: &mut File, bar: &Bar) -> Result<()> {
    let tar = Command { cwd: Some(folder.path.clone()), ..tool(&["tar", "-cf", "-", "."]) };
    let mut done = 0;
    let store = |bytes: &[u8]| {
        done += bytes.len() as u64;
        bar.progress(STEP, done, 0);
        archive.write_all(bytes)
    };
    finish(envd.start(&tar).await?, store).await?;
    Ok(archive.rewind()?)
}

/// Unpacks beside the destination first, so that a bad archive leaves it as it was.
fn unpack(archive: impl Read, to: &Path) -> io::Result<()> {
    let staging =
        temporary().tempdir_in(if is_folder(to) { to } else { to.parent().unwrap_or(to) })?;
    let content = staging.path().join("content");
    tar::Archive::new(io::BufReader::new(archive)).unpack(&content)?;
    merge(&content, to)
}

/// Moves `from` to `to`, entry by entry where both are folders. It follows no link.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if !is_folder(from) || !is_folder(to) {
        return fs::rename(from, to);
    }
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        merge(&from.join(&name), &to.join(&name))?;
    }
    Ok(())
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

#[cfg(test)]
mod tests {
    use tar::EntryType::{self, Regular, Symlink};

    use super::*;

    fn archive(members: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for &(kind, name, text) in members {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(0o4755);
            header.set_size(if kind == Symlink { 0 } else { text.len() as u64 });
            match kind {
                Symlink => tar.append_link(&mut header, name, text).unwrap(),
                _ => tar.append_data(&mut header, name, text.as_bytes()).unwrap(),
            }
        }
        tar.into_inner().unwrap()
    }

    #[test]
    fn a_second_download_merges_into_the_first() {
        let dir = tempfile::tempdir().unwrap();
        let to = dir.path().join("to");
        unpack(&archive(&[(Regular, "d/a", "old"), (Regular, "d/b", "kept")])[..], &to).unwrap();
        unpack(&archive(&[(Regular, "d/a", "new"), (Symlink, "l", "d/b")])[..], &to).unwrap();
        assert_eq!(["d/a", "l"].map(|f| fs::read_to_string(to.join(f)).unwrap()), ["new", "kept"]);
        assert_eq!(to.join("d/a").metadata().unwrap().permissions().mode() & 0o7777, 0o755);
        assert_eq!(fs::read_dir(&to).unwrap().count(), 2);
    }

    #[test]
    fn links_lead_no_file_out_of_the_destination() {
        let dir = tempfile::tempdir().unwrap();
        let (to, outside) = (dir.path().join("to"), dir.path().join("outside"));
        fs::create_dir(&outside).unwrap();
        let (link, file) = ((Symlink, "l", outside.to_str().unwrap()), (Regular, "l/f", "x"));
        unpack(&archive(&[link, file])[..], &to).unwrap_err();
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1, "a failure leaves nothing");
        unpack(&archive(&[link])[..], &to).unwrap();
        unpack(&archive(&[file])[..], &to).unwrap_err();
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    }
}
