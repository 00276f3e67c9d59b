//! E2B's volume content routes, on one mounted drive.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use http_body_util::BodyExt;
use hyper::Method;
use jiff::Timestamp;
use rustix::thread::UnshareFlags;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{base_name, blocking, download};
use crate::server::http::{self, Request, Response};

const MAX_LISTED: usize = 100_000;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Query {
    path: PathBuf,
    depth: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    /// Makes missing parents, and accepts what exists.
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Attributes {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

pub async fn serve(root: PathBuf, kind: &str, request: Request) -> Response {
    route(root, kind, request).await.unwrap_or_else(|error| {
        let (status, code) = match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => (404, "not_found"),
            ErrorKind::AlreadyExists => (409, "already_exists"),
            ErrorKind::StorageFull => (507, "full"),
            _ => (400, "invalid"),
        };
        http::json(status, &json!({"code": code, "message": error.to_string()}))
    })
}

async fn route(root: PathBuf, kind: &str, request: Request) -> io::Result<Response> {
    let (head, mut body) = request.into_parts();
    let query = serde_urlencoded::from_str(head.uri.query().unwrap_or_default());
    let Query { path, depth, uid, gid, mode, force } = query.map_err(io::Error::other)?;
    let (path, attributes) = (Path::new("/").join(path), Attributes { uid, gid, mode });
    let (status, answer) = match (head.method, kind) {
        (Method::GET, "path") => (200, inside(root, move || stat(&path)).await?),
        (Method::PATCH, "path") => {
            let attributes: Attributes = http::read_json(body).await.map_err(io::Error::other)?;
            (200, inside(root, move || attributes.set(&path)).await?)
        }
        (Method::DELETE, "path") => {
            return inside(root, move || remove(&path)).await.map(|()| http::empty(204));
        }
        (Method::GET, "dir") => {
            let list = move || list(&path, depth.unwrap_or(1), Vec::new()).map(Value::from);
            (200, inside(root, list).await?)
        }
        (Method::POST, "dir") => {
            let make = move || {
                fs::DirBuilder::new().recursive(force).create(&path)?;
                attributes.set(&path)
            };
            (201, inside(root, make).await?)
        }
        (Method::GET, "file") => {
            let opened = inside(root, move || download::open(&path, &head.headers)).await?;
            return Ok(download::respond(opened));
        }
        (Method::PUT, "file") => {
            // It has no name until it is whole, so a failed upload leaves the old file.
            let folder = path.parent().ok_or(ErrorKind::IsADirectory)?.to_owned();
            let create = move || {
                fs::DirBuilder::new().recursive(true).create(if force {
                    &folder
                } else {
                    Path::new("/")
                })?;
                File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder)
            };
            let mut file = inside(root.clone(), create).await?;
            while let Some(frame) = body.frame().await {
                let data = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
                let write = blocking(move || file.write_all(&data).map(|()| file));
                file = write.await.map_err(io::Error::other)??;
            }
            (
                201,
                inside(root, move || replace(&path, &file).and_then(|()| attributes.set(&path)))
                    .await?,
            )
        }
        _ => return Err(io::Error::other("there is no such route")),
    };
    Ok(http::json(status, &answer))
}

/// Runs `work` on a thread whose root is the volume's, so that no path or link leads out of it.
async fn inside<T: Send + 'static>(
    root: PathBuf,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        // SAFETY: only the root and working directory are unshared, not the descriptor table.
        let unshared = unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) };
        let entered = unshared.and_then(|()| rustix::process::chroot(root));
        let _ = sender.send(entered.map_err(Into::into).and_then(|()| work()));
    })?;
    receiver.await.map_err(io::Error::other)?
}

impl Attributes {
    fn set(&self, path: &Path) -> io::Result<Value> {
        chown(path, self.uid, self.gid)?;
        self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
        stat(path)
    }
}

/// Gives a nameless file the place, owner and mode of the one at `path`, if there is one.
fn replace(path: &Path, file: &File) -> io::Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if let Ok(old) = path.metadata() {
        fchown(file, Some(old.uid()), Some(old.gid()))?;
        file.set_permissions(old.permissions())?;
    }
    let temporary = path.with_file_name(format!(".upload-{}", file.metadata()?.ino()));
    rustix::fs::linkat(file, "", rustix::fs::CWD, &temporary, rustix::fs::AtFlags::EMPTY_PATH)?;
    fs::rename(&temporary, path).inspect_err(|_| drop(fs::remove_file(&temporary)))
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata()?.is_dir() {
        true if path.canonicalize()?.parent().is_none() => {
            Err(io::Error::other("the root of a volume cannot be removed"))
        }
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    }
}

fn list(path: &Path, depth: u32, mut found: Vec<Value>) -> io::Result<Vec<Value>> {
    let mut entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        if found.len() == MAX_LISTED {
            return Err(io::Error::other(format!("there are more than {MAX_LISTED} entries")));
        }
        found.push(stat(&entry.path())?);
        if depth > 1 && entry.file_type()?.is_dir() {
            found = list(&entry.path(), depth.min(256) - 1, found)?;
        }
    }
    Ok(found)
}

fn stat(path: &Path) -> io::Result<Value> {
    let facts = path.symlink_metadata()?;
    let kinds =
        [(facts.is_file(), "file"), (facts.is_dir(), "directory"), (facts.is_symlink(), "symlink")];
    let time = |seconds| Timestamp::from_second(seconds).unwrap_or_default();
    let mut stat = json!({
        "name": base_name(path), "path": path.to_string_lossy(), "size": facts.len(),
        "type": kinds.iter().find(|(is, _)| *is).map_or("unknown", |(_, kind)| kind),
        "mode": facts.mode() & 0o7777, "uid": facts.uid(), "gid": facts.gid(),
        "atime": time(facts.atime()), "mtime": time(facts.mtime()), "ctime": time(facts.ctime()),
    });
    if let Ok(target) = path.read_link() {
        stat["target"] = target.to_string_lossy().into();
    }
    Ok(stat)
}
