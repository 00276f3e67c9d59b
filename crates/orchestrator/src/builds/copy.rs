//! Finds the files that a step names, and puts them into the build's VM.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use coppice_recipe::{Archive, Copy, Pick, Placement, Source};
use sha2::{Digest, Sha256};

use super::run::Build;
use crate::blocking;
use crate::error::{Context, Error, Result};
use crate::exec::{Command, Shell};
use crate::node::Node;

const MAX_FETCHED: u64 = 64 << 30;
/// Defines `own NAME`, which prints `uid:gid`, and `make PATH UID:GID`.
const HELPERS: &str = r#"
    own() {
        case $1 in *:*) ;; *[!0-9]*) set -- "$1:" ;; *) set -- "$1:$1" ;; esac
        touch /run/coppice-owner
        chown "$1" /run/coppice-owner
        stat -c %u:%g /run/coppice-owner
    }
    make() { [ -d "$1" ] || { make "$(dirname "$1")" "$2"; mkdir "$1"; chown "$2" "$1"; }; }
"#;
/// Lists what `$1` matches: `d` or `f`, the path, and a NUL.
const MATCH: &str = r#"
    IFS=
    shopt -s dotglob
    for path in $1; do
        if [ -d "$path" ]; then printf 'd%s\0' "$path"; elif [ -e "$path" ]; then printf 'f%s\0' "$path"; fi
    done"#;
/// Writes the folder or file `$1`, without what is mounted on it.
const EXPORT: &str = r#"
    mkdir -p /run/coppice-root
    mountpoint -q /run/coppice-root || mount --bind / /run/coppice-root
    path=/run/coppice-root$(realpath "$1")
    if [ -d "$path" ]; then tar -c -C "$path" .; else tar -c -C "${path%/*}" "./${path##*/}"; fi"#;

pub(super) struct Files {
    copy: Copy,
    /// Each with whether an `ADD` may unpack it. A stage's are absent until they are fetched.
    picks: Vec<(Pick, bool)>,
    /// Changes when the files do.
    pub(super) digest: serde_json::Value,
}

impl Files {
    pub(super) fn to(mut self, path: &str) -> Self {
        self.copy.to = path.to_owned();
        self
    }
}

pub(super) fn in_memory(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("text", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all(bytes).and_then(|()| file.rewind()).map(|()| file)
}

fn missing(pattern: &str, place: &str) -> Result<()> {
    // As in Docker, only a wildcard may match nothing.
    match pattern.contains(['*', '?', '[']) {
        true => Ok(()),
        false => Err(Error::NotFound(format!("{pattern} is not in {place}"))),
    }
}

impl Build<'_> {
    pub(super) async fn find(&mut self, copy: &Copy) -> Result<Files> {
        let mut picks = Vec::new();
        for source in &copy.sources {
            match source {
                Source::Text { name, content, .. } => {
                    let pick = in_memory(content.as_bytes())
                        .and_then(|file| Pick::file(name, 0o644, file));
                    picks.push((pick.step("hold a here-document")?, false));
                }
                Source::Url { url, checksum } => {
                    picks.push((self.download(url, checksum.as_deref()).await?, false))
                }
                Source::Path(_) if copy.stage.is_some() => {}
                Source::Path(pattern) => {
                    let (archive, owned) =
                        (self.archive(copy.upload.as_ref()).await?, pattern.clone());
                    let found =
                        blocking(move || archive.select(&owned).step(format!("match {owned}")))
                            .await?;
                    if found.is_empty() {
                        missing(pattern, "the build context, or .dockerignore hides it")?;
                    }
                    picks.extend(found.into_iter().map(|pick| (pick, copy.unpacks)));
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
        let archive = open(self.node, self.node.open_upload(&self.job.owner, hash)?).await?;
        self.upload = Some((hash.clone(), archive.clone()));
        Ok(archive)
    }

    async fn download(&self, url: &str, checksum: Option<&str>) -> Result<Pick> {
        let step = || format!("download {url}");
        let mut response =
            coppice_image::download(url, self.node.store.access(&self.job.owner, None)).await?;
        let (mut file, mut hash) = (Spool::new(self.node).step(step())?, Sha256::new());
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
        Pick::file(name.unwrap_or("download"), 0o600, file.0).step(step())
    }

    /// Takes the files that are in another stage out of its VM.
    pub(super) async fn fetch(&mut self, files: &mut Files) -> Result<()> {
        let node = self.node;
        let Some(stage) = files.copy.stage.and_then(|index| self.stages.get_mut(&index)) else {
            return Ok(());
        };
        let shell = stage.shell(node).await?;
        let export = async {
            for source in &files.copy.sources {
                let Source::Path(pattern) = source else { continue };
                let step = || format!("take {pattern} from its stage");
                let listed = shell.output(Command::script(MATCH, &[pattern])).await.step(step())?;
                if listed.is_empty() {
                    missing(pattern, "that stage")?;
                }
                for line in String::from_utf8_lossy(&listed).split_terminator('\0') {
                    let (is_folder, path) =
                        (line.starts_with('d'), line.get(1..).unwrap_or_default());
                    let mut tar = Spool::new(node).step(step())?;
                    shell
                        .pipe(Command::script(EXPORT, &[path]), |bytes| tar.add(bytes))
                        .await
                        .step(step())?;
                    let found = open(node, tar.0).await?.select(if is_folder { "." } else { "*" });
                    files.picks.extend(
                        found.step(step())?.into_iter().map(|pick| (pick.called(path), false)),
                    );
                }
            }
            Ok(())
        };
        stage.watch(export).await
    }
}

/// A nameless file of bounded size.
struct Spool(File, u64);

impl Spool {
    fn new(node: &Node) -> io::Result<Self> {
        Ok(Self(tempfile::tempfile_in(node.uploads())?, 0))
    }

    fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.1 += bytes.len() as u64;
        if self.1 > MAX_FETCHED {
            return Err(io::Error::other("it has more than 64 GiB"));
        }
        self.0.write_all(bytes)
    }
}

async fn open(node: &Node, tar: File) -> Result<Arc<Archive>> {
    let scratch = node.uploads();
    blocking(move || Archive::open(tar, &scratch).step("read the archive")).await
}

pub(super) async fn make_folder(shell: &Shell, path: &str, owner: &str) -> Result<()> {
    let script = format!(r#"{HELPERS} [ -d "$1" ] || {{ ids=$(own "$2"); make "$1" $ids; }}"#);
    shell
        .output(Command::script(&script, &[path, owner]))
        .await
        .step(format!("make {path}"))
        .map(drop)
}

pub(super) async fn place(
    node: &Node,
    shell: &Shell,
    Files { copy, picks, .. }: Files,
) -> Result<()> {
    let step = || format!("copy to {}", copy.to);
    let ask = format!(r#"{HELPERS} own "$2"; [ ! -d "$1" ] || echo folder"#);
    let answer = shell
        .output(Command::script(&ask, &[&copy.to, copy.owner.as_deref().unwrap_or("0")]))
        .await;
    let answer = String::from_utf8_lossy(&answer.step(step())?).into_owned();
    let ids = answer.lines().next().unwrap_or_default();
    let owner = ids.split_once(':').and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()));
    let owner = owner.filter(|_| copy.owner.is_some() || copy.stage.is_none());

    let unpack = format!(r#"{HELPERS} make "$1" "$2"; tar "$3" --numeric-owner -C "$1""#);
    let send = async |folder: &Path, option: &str, mut tar: File| {
        tar.rewind().step(step())?;
        let command = Command::script(&unpack, &[&folder.to_string_lossy(), ids, option]);
        shell.output(Command { input: Some(tar), ..command }).await.step(step()).map(drop)
    };
    let (to, count) = (Path::new(&copy.to), picks.len());
    let (archives, plain): (Vec<_>, Vec<_>) =
        picks.into_iter().partition(|(pick, may)| *may && pick.as_tar().is_some());
    for (pick, _) in archives {
        let mut tar = Spool::new(node).step(step())?.0;
        let spool = move || {
            let (option, mut bytes) = pick.as_tar().ok_or(io::ErrorKind::InvalidData)?;
            io::copy(&mut bytes, &mut tar).map(|_| (option, tar))
        };
        let (option, tar) = blocking(move || spool().step("read the archive")).await?;
        send(to, option, tar).await?;
    }
    let plain: Vec<_> = plain.into_iter().map(|(pick, _)| pick).collect();
    let Some(first) = plain.first() else { return Ok(()) };
    let is_folder = count > 1
        || first.is_folder()
        || copy.keeps_parents
        || copy.to.ends_with('/')
        || answer.contains("folder");
    let (folder, rename) = match to.parent().zip(to.file_name()).filter(|_| !is_folder) {
        Some((parent, name)) => (parent, Some(name.into())),
        None => (to, None),
    };
    let (tar, options) = (Spool::new(node).step(step())?.0, copy.clone());
    let write =
        move || Pick::write(&plain, &options, &Placement { rename, owner }, &tar).map(|()| tar);
    send(folder, "-x", blocking(move || write().step("pack the files")).await?).await
}
