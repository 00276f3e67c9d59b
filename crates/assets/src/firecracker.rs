//! Checks and chooses a Firecracker binary, and downloads the pinned release.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use coppice_protocol::error_chain;

use crate::arch::HOST;
use crate::error::Context;
use crate::{Assets, Digest, Error, Progress, Result};

pub const VERSION: &str = "v1.17.0";
/// The first release whose drives take discards, and so give freed space back to the host.
const WITH_DISCARD: (u32, u32) = (1, 17);
const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const MAX_ARCHIVE: usize = 128 << 20;

impl Assets {
    /// Sets the Firecracker of new VMs, and returns what the user must be warned of. Binaries that
    /// were in use stay in the folder, since each snapshot needs the one that made it.
    pub(crate) async fn choose_firecracker(
        &self,
        mirror: Option<&str>,
        progress: &dyn Progress,
    ) -> Option<String> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut candidates = std::env::split_paths(&path).map(|dir| dir.join("firecracker"));
        let pinned = download(mirror, HOST.firecracker_sha256, progress);
        let chosen = self.choose(candidates.find(|file| file.is_file()), pinned).await;
        let error = error_chain(&chosen.err()?);
        Some(match self.firecracker().and_then(|binary| check(&binary).ok()) {
            Some((major, minor)) if (major, minor) < WITH_DISCARD => format!(
                "could not get Firecracker {VERSION}, so {major}.{minor} stays, under which disk \
                 space that guests free does not go back to the host: {error}"
            ),
            _ => format!("could not get Firecracker: {error}"),
        })
    }

    /// The one on PATH or else the one from last time, if it has discard. Otherwise the pinned
    /// release. If that cannot be had, an older one is still better than none.
    async fn choose(
        &self,
        on_path: Option<PathBuf>,
        pinned: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<()> {
        if let Some(binary) = &on_path
            && check(binary)? >= WITH_DISCARD
        {
            return self.set_firecracker(binary).map(drop);
        }
        if self.firecracker().is_some_and(|known| check(&known).is_ok_and(|it| it >= WITH_DISCARD))
        {
            return Ok(());
        }
        match pinned.await {
            Ok(binary) => self.store_firecracker(&binary).map(drop),
            Err(error) => {
                on_path.map(|binary| self.set_firecracker(&binary)).transpose()?;
                Err(error)
            }
        }
    }
}

/// Returns its major and minor version.
pub fn check(binary: &Path) -> Result<(u32, u32)> {
    let output = Command::new(binary).arg("--version").output().cannot("run", binary)?;
    let text = String::from_utf8_lossy(&output.stdout);
    let line = text.lines().next().unwrap_or_default();
    let version = || {
        let mut numbers = line.strip_prefix("Firecracker v")?.split('.').map(str::parse);
        numbers.next()?.ok().zip(numbers.next()?.ok())
    };
    let version = version().filter(|_| output.status.success());
    version.ok_or_else(|| Error::NotFirecracker { path: binary.into(), output: line.into() })
}

/// Returns the binary. `mirror` is the URL of a folder with the release's files.
pub async fn download(
    mirror: Option<&str>,
    sha256: &str,
    progress: &dyn Progress,
) -> Result<Vec<u8>> {
    let official = format!("{RELEASES}/{VERSION}");
    let release = format!("{VERSION}-{}", HOST.name);
    let folder = mirror.unwrap_or(&official).trim_end_matches('/');
    let url = format!("{folder}/firecracker-{release}.tgz");
    let archive = get(&url, progress).await?;
    let found = Digest::of(&archive);
    if found.to_string() != sha256 {
        return Err(Error::WrongDigest { url, found, expected: sha256.into() });
    }
    member(&archive, &format!("release-{release}/firecracker-{release}")).cannot("unpack", url)
}

async fn get(url: &str, progress: &dyn Progress) -> Result<Vec<u8>> {
    let failed =
        |error: reqwest::Error| Error::Download { url: url.into(), source: error.without_url() };
    let builder = || {
        let builder = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(Duration::from_secs(30));
        let is_local = url.parse().is_ok_and(|url| coppice_http::is_loopback(&url));
        if is_local { builder.no_proxy() } else { builder }
    };
    let client = coppice_http::client(builder, &[]).map_err(failed)?;
    let response = client.get(url).send().await.map_err(failed)?;
    let mut response = response.error_for_status().map_err(failed)?;
    let total = response.content_length().unwrap_or(0);
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_ARCHIVE {
            return Err(Error::TooLarge(url.into()));
        }
        progress.progress("Downloading Firecracker", body.len() as u64, total);
    }
    Ok(body)
}

fn member(archive: &[u8], name: &str) -> io::Result<Vec<u8>> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.path()?.ends_with(name) {
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            return Ok(content);
        }
    }
    Err(io::Error::other(format!("it has no {name}")))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;
    use crate::kernel::tests::gzip;
    use crate::tests::Steps;

    /// Serves one request, and returns the server's URL and the archive's digest.
    async fn mirror() -> (String, String) {
        let release = format!("{VERSION}-{}", HOST.name);
        let mut tar = tar::Builder::new(Vec::new());
        for (suffix, content) in [(".debug", "symbols"), ("", "the binary")] {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            let name = format!("release-{release}/firecracker-{release}{suffix}");
            tar.append_data(&mut header, name, content.as_bytes()).unwrap();
        }
        let archive = gzip(&tar.into_inner().unwrap());
        let digest = Digest::of(&archive).to_string();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let mut head = String::new();
            while stream.read_line(&mut head).await.unwrap() > 2 {}
            let found = head.starts_with(&format!("GET /firecracker-{release}.tgz "));
            let head = if found { "HTTP/1.0 200 OK\r\n\r\n" } else { "HTTP/1.0 404 No\r\n\r\n" };
            stream.write_all(&[head.as_bytes(), &archive].concat()).await.unwrap();
        });
        (url, digest)
    }

    async fn failure(url: &str, sha256: &str) -> String {
        error_chain(&download(Some(url), sha256, &Steps::default()).await.unwrap_err())
    }

    #[tokio::test]
    async fn setup_moves_to_a_release_with_discard_and_keeps_the_old_binary() {
        let script = |version| format!("#!/bin/sh\necho Firecracker v{version}\n").into_bytes();
        let dir = tempfile::tempdir().unwrap();
        let [assets, path] =
            ["assets", "path"].map(|name| Assets::open(&dir.path().join(name)).unwrap());
        let [old, newer] = ["1.16.1", "1.18.0-dev"]
            .map(|version| Some(path.path(&path.store_firecracker(&script(version)).unwrap())));
        let offline = async || Err(Error::TooLarge("the archive".into()));
        let current = || check(&assets.firecracker().unwrap()).unwrap();

        assert!(matches!(assets.choose(old.clone(), offline()).await, Err(Error::TooLarge(_))));
        let before = assets.firecracker().unwrap();
        assert_eq!(current(), (1, 16));
        assets.choose(None, async { Ok(script("1.17.0")) }).await.unwrap();
        assert_eq!((current(), before.exists()), ((1, 17), true));
        assets.choose(old, offline()).await.unwrap();
        assert_eq!(current(), (1, 17));
        assets.choose(newer, offline()).await.unwrap();
        assert_eq!(current(), (1, 18));
    }

    #[tokio::test]
    async fn takes_the_binary_out_of_a_good_archive() {
        let (url, digest) = mirror().await;
        assert_eq!(download(Some(&url), &digest, &Steps::default()).await.unwrap(), b"the binary");
    }

    #[tokio::test]
    async fn refuses_an_archive_with_another_digest() {
        let (url, digest) = mirror().await;
        let error = failure(&url, HOST.firecracker_sha256).await;
        assert!(error.contains(&format!("has SHA-256 {digest}, and should have")), "{error}");
    }

    #[tokio::test]
    async fn says_why_there_was_no_archive() {
        let (url, digest) = mirror().await;
        let error = failure(&format!("{url}/elsewhere"), &digest).await;
        assert!(error.contains("(404 No)"), "{error}");
        // The server has had its one request, and is gone.
        let error = failure(&url, &digest).await;
        assert!(error.contains(&url) && error.contains("refused"), "{error}");
    }
}
