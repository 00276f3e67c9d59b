//! Finds the files that a step names.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use coppice_machine::{Command, in_memory};
use coppice_model::{Context, Error, Result, clock};
use coppice_protocol::paths::normalise;
use coppice_recipe::{Archive, Copy, Pick, Source};
use coppice_tasks::blocking;
use sha2::{Digest, Sha256};

use super::Builds;
use super::run::Build;

const MAX_FETCHED: u64 = 64 << 30;
/// Runs envd as a tool, with the script's arguments.
pub(super) const TOOL: &str = r#"/proc/1/exe copy "$@""#;

pub(super) struct Files {
    pub(super) copy: Copy,
    /// Each with whether an `ADD` may unpack it. A stage's are absent until they are fetched.
    pub(super) picks: Vec<(Pick, bool)>,
    /// Changes when the files do.
    pub(super) digest: serde_json::Value,
}

impl Files {
    pub(super) fn to(mut self, path: &str) -> Self {
        self.copy.to = path.to_owned();
        self
    }
}

fn missing(pattern: &str, place: &str) -> Result<()> {
    // As in Docker, only a wildcard may match nothing.
    match pattern.contains(['*', '?', '[']) {
        true => Ok(()),
        false => Err(Error::NotFound(format!("{pattern} is not in {place}"))),
    }
}

fn named(pick: Pick, copy: &Copy, pattern: &str) -> Pick {
    if copy.keeps_parents { pick.after_pivot(pattern) } else { pick }
}

fn now() -> u64 {
    clock::now().as_second().unsigned_abs()
}

impl Build<'_> {
    pub(super) async fn find(&mut self, copy: &Copy) -> Result<Files> {
        let mut picks = Vec::new();
        for source in &copy.sources {
            match source {
                Source::Text { name, content, .. } => {
                    let pick = in_memory(content.as_bytes())
                        .and_then(|file| Pick::file(name, 0o644, now(), file));
                    picks.push((pick.step("hold a here-document")?, false));
                }
                Source::Url { url, checksum } => {
                    let pick = self.download(url, checksum.as_deref()).await?;
                    picks.push((pick, copy.unpacks == Some(true)));
                }
                Source::Path(_) if copy.stage.is_some() => {}
                Source::Path(pattern) => {
                    let archive = self.archive(copy.upload.as_ref()).await?;
                    let select = match copy.upload {
                        Some(_) => Archive::select_uploaded,
                        None => Archive::select,
                    };
                    let owned = pattern.clone();
                    let found = move || select(&archive, &owned).step(format!("match {owned}"));
                    let found = blocking(found).await?;
                    if found.is_empty() {
                        missing(pattern, "the build context, or .dockerignore hides it")?;
                    }
                    let unpacks = copy.unpacks.unwrap_or(copy.is_add);
                    picks.extend(
                        found.into_iter().map(|pick| (named(pick, copy, pattern), unpacks)),
                    );
                }
            }
        }
        let all = picks.clone();
        let digests =
            move || all.iter().map(|(pick, _)| pick.digest()).collect::<io::Result<Vec<_>>>();
        let digests = blocking(move || digests().step("read the files")).await?;
        let layers = copy.stage.map(|index| &self.stages[&index].disk.manifest.disk.layers);
        Ok(Files { copy: copy.clone(), picks, digest: serde_json::json!([digests, layers]) })
    }

    async fn archive(&mut self, upload: Option<&String>) -> Result<Arc<Archive>> {
        let hash = upload.or(self.order.context.as_ref());
        let hash = hash.ok_or_else(|| Error::Invalid("the build has no context".into()))?;
        if let Some((_, archive)) = self.upload.as_ref().filter(|(known, _)| known == hash) {
            return Ok(archive.clone());
        }
        let archive = open(self.builds, self.builds.open_upload(&self.job.owner, hash)?).await?;
        self.upload = Some((hash.clone(), archive.clone()));
        Ok(archive)
    }

    async fn download(&self, url: &str, checksum: Option<&str>) -> Result<Pick> {
        let step = || format!("download {url}");
        let mut response =
            coppice_image::download(url, self.builds.store.access(&self.job.owner, None)).await?;
        let modified = response.headers().get(hyper::header::LAST_MODIFIED).and_then(|date| {
            let parser = jiff::fmt::rfc2822::DateTimeParser::new();
            u64::try_from(parser.parse_timestamp(date.as_bytes()).ok()?.as_second()).ok()
        });
        let (mut file, mut hash) = (Spool::new(self.builds).step(step())?, Sha256::new());
        while let Some(chunk) = response.chunk().await.step(step())? {
            hash.update(&chunk);
            file.add(&chunk).step(step())?;
        }
        let actual = format!("sha256:{}", hex::encode(hash.finalize()));
        if let Some(expected) = checksum.filter(|expected| *expected != actual) {
            return Err(Error::Invalid(format!("{url} has the checksum {actual}, not {expected}")));
        }
        let name =
            url.split(['?', '#']).next().and_then(|path| Path::new(path).file_name()?.to_str());
        Pick::file(name.unwrap_or("download"), 0o600, modified.unwrap_or_default(), file.0)
            .step(step())
    }

    /// Takes the files that are in another stage out of its VM.
    pub(super) async fn fetch(&mut self, files: &mut Files) -> Result<()> {
        let builds = self.builds;
        let Some(stage) = files.copy.stage.and_then(|index| self.stages.get_mut(&index)) else {
            return Ok(());
        };
        let shell = stage.shell(builds).await?;
        let (Files { copy, picks, .. }, root) = (files, stage.files());
        let export = async {
            for source in &copy.sources {
                let Source::Path(written) = source else { continue };
                let step = || format!("take {written} from its stage");
                let mut pattern = format!("/{}", normalise(written.as_ref()).display());
                // Only `--parents` gives `**` a meaning of its own.
                while !copy.keeps_parents && pattern.contains("**") {
                    pattern = pattern.replace("**", "*");
                }
                let list = Command::script(TOOL, &["list", root, &pattern]);
                let listed = shell.output(list).await.step(step())?;
                if listed.is_empty() {
                    missing(written, "that stage")?;
                    continue;
                }
                let links = if copy.keeps_parents { "keep" } else { "follow" };
                let pack = Command::script(TOOL, &["pack", root, &pattern, links]);
                let mut tar = Spool::new(builds).step(step())?;
                shell.pipe(pack, |bytes| tar.add(bytes)).await.step(step())?;
                let archive = open(builds, tar.0).await?;
                let paths = listed.split(|&byte| byte == 0).filter(|path| !path.is_empty());
                let found = paths.filter_map(|path| archive.at(OsStr::from_bytes(path).as_ref()));
                picks.extend(found.map(|pick| (named(pick, copy, written), false)));
            }
            Ok(())
        };
        stage.watch(export).await
    }
}

/// A nameless file of bounded size.
pub(super) struct Spool(pub(super) File, u64);

impl Spool {
    pub(super) fn new(builds: &Builds) -> io::Result<Self> {
        Ok(Self(tempfile::tempfile_in(&builds.uploads)?, 0))
    }

    pub(super) fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.1 += bytes.len() as u64;
        if self.1 > MAX_FETCHED {
            return Err(io::Error::other("it has more than 64 GiB"));
        }
        self.0.write_all(bytes)
    }
}

pub(super) async fn open(builds: &Builds, tar: File) -> Result<Arc<Archive>> {
    let scratch = builds.uploads.clone();
    blocking(move || Archive::open(tar, &scratch).step("read the archive")).await
}
