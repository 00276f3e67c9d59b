//! `POST /files` and `POST /files/compose`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::fchown;
use std::path::Path;

use bytes::{Buf, Bytes};
use coppice_protocol::envd::connect::Error;
use coppice_protocol::envd::files::{Compose, Written};
use flate2::bufread::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::Incoming;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use tokio::runtime::Handle;

use super::entry::{Metadata, replace_metadata};
use super::multipart::Multipart;
use super::{BLOCK, base_name, blocking, failed, make_directories, open_regular};
use crate::accounts::User;
use crate::identity::{Caller, Identity};
use crate::server::http::{self, Failure, Request, Response};

const MAX_KEY: usize = 246;
const MAX_METADATA: usize = 4096;

pub async fn upload(
    caller: Result<Caller, Error>,
    path: String,
    request: Request,
) -> Result<Response, Failure> {
    let (head, body) = request.into_parts();
    let mut body = BodyReader { body, chunk: Bytes::new(), runtime: Handle::current() };
    let receive = move || {
        let caller = caller.map_err(Failure::from);
        let written = caller.and_then(|caller| receive(&caller, &path, &head.headers, &mut body));
        // A client that is still sending would see a reset in place of the answer.
        let _ = io::copy(&mut body, &mut io::sink());
        written
    };
    Ok(http::json(200, &blocking(receive).await??))
}

fn receive(
    caller: &Caller,
    path: &str,
    headers: &HeaderMap,
    body: &mut dyn BufRead,
) -> Result<Vec<Written>, Failure> {
    let bad = |message: String| Failure::new(400, message);
    let metadata = metadata(headers)?;
    let mut body: Box<dyn BufRead> = match http::header(headers, CONTENT_ENCODING) {
        None | Some("identity") => Box::new(body),
        Some("gzip") => Box::new(BufReader::with_capacity(BLOCK, MultiGzDecoder::new(body))),
        Some(other) => return Err(bad(format!("unsupported content encoding {other:?}"))),
    };
    let mut seen = BTreeSet::new();
    let mut store = |path: &str, content: &mut dyn BufRead| {
        if path.is_empty() {
            return Err(bad("a file has no path".into()));
        }
        let path = caller.resolve(path)?;
        if !seen.insert(path.clone()) {
            return Err(bad(format!("'{}' is in the upload twice", path.display())));
        }
        write(&path, &caller.user, &metadata, content)
            .map_err(|error| write_failed(&path, error))?;
        Ok(written(&path, metadata.clone()))
    };
    match http::media_type(headers).as_str() {
        "application/octet-stream" => Ok(vec![store(path, &mut body)?]),
        "multipart/form-data" => {
            let content_type = http::header(headers, CONTENT_TYPE).unwrap_or_default();
            let malformed = |error: io::Error| bad(error.to_string());
            let mut parts = Multipart::new(body, content_type).map_err(malformed)?;
            let mut files = Vec::new();
            while let Some(part) = parts.next_part().map_err(malformed)? {
                if part.name == "file" {
                    files.push(store(
                        if path.is_empty() { &part.filename } else { path },
                        &mut parts,
                    )?);
                }
            }
            if files.is_empty() { Err(bad("no part is named \"file\"".into())) } else { Ok(files) }
        }
        other => Err(bad(format!("unsupported content type {other:?}"))),
    }
}

fn metadata(headers: &HeaderMap) -> Result<Metadata, Failure> {
    let mut metadata = Metadata::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix("x-metadata-") {
            if !(1..=MAX_KEY).contains(&key.len()) {
                return Err(Failure::new(
                    400,
                    format!("a metadata key takes 1 to {MAX_KEY} bytes"),
                ));
            }
            metadata.insert(key.into(), String::from_utf8_lossy(value.as_bytes()).into());
        }
    }
    if metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA {
        return Err(Failure::new(400, format!("the metadata is over {MAX_METADATA} bytes")));
    }
    Ok(metadata)
}

/// Writes in place, so that links, modes and watchers see an ordinary write.
fn write(
    path: &Path,
    user: &User,
    metadata: &Metadata,
    content: &mut dyn BufRead,
) -> io::Result<()> {
    // A body that is bad from its first byte must not cost the old content.
    content.fill_buf()?;
    let file = create(path, user)?;
    replace_metadata(&file, metadata)?;
    let mut file = BufWriter::with_capacity(BLOCK / 4, file);
    while let bytes @ [_, ..] = content.fill_buf()? {
        file.write_all(bytes)?;
        let count = bytes.len();
        content.consume(count);
    }
    file.flush()
}

fn create(path: &Path, user: &User) -> io::Result<File> {
    make_directories(path.parent().unwrap_or(path), user)?;
    let (file, _) = open_regular(path, File::options().write(true).create(true).truncate(true))?;
    fchown(&file, Some(user.uid), Some(user.gid))?;
    Ok(file)
}

fn write_failed(path: &Path, error: io::Error) -> Failure {
    let is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    let error = failed("write", path, error);
    if is_full { Failure::new(507, error.message) } else { error.into() }
}

fn written(path: &Path, metadata: Metadata) -> Written {
    let (name, path) = (base_name(path), path.to_string_lossy().into());
    Written { name, path, kind: "file".into(), metadata }
}

pub async fn compose(identity: &Identity, request: Compose) -> Result<Response, Failure> {
    let caller = identity.caller(request.username.as_deref().unwrap_or_default())?;
    Ok(http::json(200, &blocking(move || join(&caller, &request)).await??))
}

/// The destination appears whole or not at all, and only then do the sources go.
fn join(caller: &Caller, request: &Compose) -> Result<Written, Failure> {
    if request.source_paths.is_empty() || request.destination.is_empty() {
        return Err(Failure::new(400, "source_paths and destination must not be empty"));
    }
    let destination = caller.resolve(&request.destination)?;
    let sources = request.source_paths.iter().map(|path| caller.resolve(path));
    let sources = sources.collect::<Result<Vec<_>, _>>()?;
    if sources.contains(&destination) {
        return Err(Failure::new(400, "the destination is also a source"));
    }
    let open = |path: &Path| open_regular(path, File::options().read(true)).map(|(file, _)| file);
    for source in &sources {
        open(source).map_err(|error| failed("read", source, error))?;
    }
    let partial = destination.with_file_name(format!(".compose-{}", rustix::thread::gettid()));
    let joined = create(&partial, &caller.user).and_then(|mut file| {
        sources.iter().try_for_each(|source| io::copy(&mut open(source)?, &mut file).map(drop))?;
        fs::rename(&partial, &destination)
    });
    if let Err(error) = joined {
        let _ = fs::remove_file(&partial);
        return Err(write_failed(&destination, error));
    }
    for source in sources {
        let _ = fs::remove_file(source);
    }
    Ok(written(&destination, Metadata::new()))
}

/// A request's body, for a thread that may block.
struct BodyReader {
    body: Incoming,
    chunk: Bytes,
    runtime: Handle,
}

impl BufRead for BodyReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.chunk.is_empty()
            && let Some(frame) = self.runtime.block_on(self.body.frame())
        {
            let frame = frame.map_err(|error| io::Error::new(ErrorKind::UnexpectedEof, error))?;
            self.chunk = frame.into_data().unwrap_or_default();
        }
        Ok(&self.chunk)
    }

    fn consume(&mut self, count: usize) {
        self.chunk.advance(count);
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
