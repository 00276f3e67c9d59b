//! Whole trees of files, in and out as tars.

use std::fs;
use std::io::{self, BufReader, BufWriter};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use coppice_protocol::container::{ArchiveQuery, BIND_SOURCE, PathStat};
use coppice_protocol::envd::connect::Error;
use coppice_protocol::paths::normalise;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::pack::Packer;
use super::unpack::Unpack;
use super::{BLOCK, base_name, blocking, failed, lookup_failed};
use crate::server::http::{self, Response};

/// The path to look at, and what to call it.
fn locate(path: &str) -> (PathBuf, String) {
    let clean = Path::new("/").join(normalise(path.as_ref()));
    let is_content = path.ends_with("/.") || clean.parent().is_none();
    let name = if is_content { ".".into() } else { base_name(&clean) };
    (if is_content || path.ends_with('/') { clean.join("") } else { clean }, name)
}

pub async fn stat(query: ArchiveQuery) -> Result<PathStat, Error> {
    let (path, name) = locate(&query.path);
    let stat = move || {
        let found = path.symlink_metadata().map_err(|error| lookup_failed("find", &path, error))?;
        let target = found.is_symlink().then(|| path.canonicalize().or_else(|_| path.read_link()));
        let target = target.and_then(Result::ok).unwrap_or_default().to_string_lossy().into();
        let modified = found.modified().ok().and_then(|it| it.try_into().ok()).unwrap_or_default();
        Ok(PathStat { name, size: found.len(), mode: found.mode(), modified, target })
    };
    blocking(stat).await?
}

pub fn get(query: &ArchiveQuery) -> Response {
    let ((path, name), (reader, writer)) = (locate(&query.path), tokio::io::duplex(BLOCK));
    let writer = BufWriter::with_capacity(BLOCK, SyncIoBridge::new(writer));
    let packed = tokio::task::spawn_blocking(move || {
        let mut packer = Packer::new(writer, |_, _| false);
        packer.keeps_dot = name == ".";
        packer.add(&path, name.as_ref()).and_then(|()| packer.finish())
    });
    // A failure breaks the stream, so that what came before it does not look whole.
    let failure = stream::once(packed).filter_map(async |packed| match packed {
        Ok(packed) => packed.err().map(Err),
        Err(error) => Some(Err(error.into())),
    });
    http::streamed(200, ReaderStream::with_capacity(reader, BLOCK).chain(failure))
}

fn reader(body: Incoming) -> impl io::BufRead + Send {
    let body = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    BufReader::with_capacity(BLOCK, SyncIoBridge::new(body))
}

pub async fn put(
    query: ArchiveQuery,
    owner: Option<(u32, u32)>,
    body: Incoming,
) -> Result<(), Error> {
    let (path, tar) = (locate(&query.path).0, reader(body));
    let put = move || {
        let unpack = || match path.canonicalize()? {
            folder if folder.is_dir() => {
                Unpack { owner, keeps_kinds: query.keep_kinds, ..Unpack::default() }
                    .run(tar, &folder)
            }
            _ => Err(io::ErrorKind::NotADirectory.into()),
        };
        unpack().map_err(|error| failed("unpack the archive into", &path, error))
    };
    blocking(put).await?
}

/// Makes the tar's content that of a bind's folder. The source itself stays, since it may be mounted.
pub async fn replace(folder: String, body: Incoming) -> Result<(), Error> {
    let (folder, tar) = (PathBuf::from(folder), reader(body));
    let replace = move || {
        fs::create_dir_all(&folder)?;
        for entry in fs::read_dir(folder.join(BIND_SOURCE)).into_iter().flatten() {
            let path = entry?.path();
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
        }
        Unpack { in_place: true, ..Unpack::default() }.run(tar, &folder)
    };
    blocking(replace).await?.map_err(|error| failed("copy", "a bind's source".as_ref(), error))
}

/// Makes paths of the root disk what another sandbox has there.
pub async fn carry(body: Incoming) -> Result<io::Result<()>, Error> {
    let mut tar = reader(body);
    let carry = move || {
        let unpacked = Unpack { is_replica: true, ..Unpack::default() }.run(&mut tar, "/".as_ref());
        // The node might miss an answer that came while it was still sending.
        unpacked.and(io::copy(&mut tar, &mut io::sink()).map(drop))
    };
    blocking(carry).await
}

/// Copies the content, owner and mode of one folder to another. It blocks.
pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    std::thread::scope(|scope| {
        let packed = scope.spawn(|| {
            let mut packer = Packer::new(BufWriter::with_capacity(BLOCK, writer), |_, _| false);
            packer.add(from, ".".as_ref()).and_then(|()| packer.finish())
        });
        let unpacked = Unpack::default().run(BufReader::new(reader), to);
        unpacked.and(packed.join().unwrap_or(Err(io::ErrorKind::Other.into())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_path_decides_what_is_packed() {
        let located = |path| (locate(path).0.display().to_string(), locate(path).1);
        assert_eq!(located("a/../b"), ("/b".into(), "b".into()));
        assert_eq!(located("/b/"), ("/b/".into(), "b".into()));
        assert_eq!(located("/b/."), ("/b/".into(), ".".into()));
    }

    #[test]
    fn a_copy_keeps_links_modes_and_times() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (from, to) = (from.path(), to.path());
        fs::create_dir(from.join("folder")).unwrap();
        fs::write(from.join("folder/file"), "text").unwrap();
        fs::hard_link(from.join("folder/file"), from.join("same")).unwrap();
        std::os::unix::fs::symlink("folder/file", from.join("link")).unwrap();
        copy(from, to).unwrap();
        assert_eq!(fs::read_to_string(to.join("link")).unwrap(), "text");
        for name in ["", "folder", "same", "link"] {
            let facts = |root: &Path| root.join(name).symlink_metadata().unwrap();
            let facts = |root| (facts(root).mode(), facts(root).mtime(), facts(root).nlink());
            assert_eq!(facts(to), facts(from), "{name}");
        }
    }
}
