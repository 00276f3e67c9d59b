//! Shows package indexes as they were at a date, and refuses the files that came later.
//!
//! An index is known by its content, and a package's file by its path, so any mirror is covered. A
//! file passes only if something shows that it is old enough.

mod apt;
mod cache;
mod conda;
mod crates;
mod dates;
mod file;
mod go;
mod index;
mod json;
mod npm;
mod pypi;
mod verdict;

pub use apt::AptSnapshot;
pub use file::PackageFile;
pub use index::{Index, filter};

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use coppice_supervise::unblock;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyDataStream;
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Method, StatusCode};
use jiff::Timestamp;

use self::cache::Downloads;
use self::dates::Dates;
use self::index::MAX_INDEX;
use crate::content::{CONDITIONS, PIECE, select};
use crate::gateway::Gateway;
use crate::message::{
    Body, Head, Response, Result, Stop, content_length, plain_path, response, streamed, text,
};
use crate::spool::Spool;
use crate::upstream::Upstream;

/// The node has only one index in memory that is larger than this.
const LARGE: u64 = 8 << 20;

/// What the sandboxes of a node share.
#[derive(Default)]
pub(crate) struct Packages {
    dates: Dates,
    downloads: Downloads,
}

/// The network as of `cutoff`, for one request.
pub(crate) struct Dated<'a> {
    pub(crate) gateway: &'a Arc<Gateway>,
    pub(crate) upstream: &'a Upstream,
    pub(crate) cutoff: Timestamp,
}

/// What an answer turned out to be.
enum Examined {
    /// An index of which nothing later is left, or no index.
    Fit(Response),
    /// It is about one release, which is to be had at this URL.
    Release(String, Response),
    /// All that it tells of came later.
    Later,
    Undated,
}

/// In the extensions of an answer that was an index.
#[derive(Clone)]
struct Filtered;

impl Dated<'_> {
    fn packages(&self) -> &Packages {
        &self.gateway.shared.packages
    }

    fn too_new(&self, what: &str) -> Stop {
        Stop::refused(format!("{what:.200} was published after coppice.as-of, {:.0}", self.cutoff))
    }

    pub(crate) async fn answer(&self, mut head: Head, body: Body) -> Result<Response> {
        let path = plain_path(head.uri.path()).ok_or_else(Stop::unclear_path)?;
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(answer) = self.answer_apt(&head).await {
            return answer;
        } else if let Some(file) = PackageFile::parse(&path) {
            return self.answer_file(head, body, &file).await;
        } else if self
            .packages()
            .dates
            .of(self.gateway, &head, &path)
            .is_some_and(|at| at > self.cutoff)
        {
            return Err(self.too_new("that file"));
        } else if !head.is_read() {
            return self.upstream.send(head, body).await;
        } else if let Some(answer) = self.answer_go(&head, &path).await {
            return answer;
        } else if let Some(answer) = self.answer_conda(&head, &path).await {
            return answer;
        }
        // What the guest has from earlier may be unfiltered.
        let mut asking = head.clone();
        asking.remove(&CONDITIONS);
        let is_simple = pypi::is_simple(&path, text(&head.headers, header::ACCEPT));
        if is_simple || text(&head.headers, header::ACCEPT).contains(npm::ABBREVIATED) {
            asking
                .headers
                .insert(header::ACCEPT, if is_simple { pypi::ACCEPT } else { npm::ACCEPT });
        }
        let mut answer = self.upstream.send(asking.clone(), body).await?;
        if answer.status() == StatusCode::PARTIAL_CONTENT && is_text(answer.headers()) {
            asking.remove(&[header::RANGE, header::IF_RANGE]);
            answer = self.upstream.send(asking, Body::default()).await?;
        }
        self.shown(&head, self.examine(&head, answer).await?).await
    }

    /// What the guest gets of an answer that may have been an index.
    async fn shown(&self, head: &Head, examined: Examined) -> Result<Response> {
        match examined {
            Examined::Fit(response) => Ok(response),
            Examined::Release(url, response) => {
                let file = head
                    .get(&url)
                    .and_then(|it| Some((PackageFile::parse(&plain_path(it.uri.path())?)?, it)));
                match file {
                    Some((file, at))
                        if self.published(&at, &file).await?.is_some_and(|at| at > self.cutoff) =>
                    {
                        Err(self.too_new(&file.id))
                    }
                    _ => Ok(response),
                }
            }
            Examined::Later => {
                Err(Stop { status: StatusCode::NOT_FOUND, ..self.too_new("all of it") })
            }
            Examined::Undated => Err(Stop::refused(format!(
                "the index at {} gives no dates, which coppice.as-of needs: use another, or put it in coppice.live",
                head.host()
            ))),
        }
    }

    /// Filters an answer if it is an index, and learns its dates.
    async fn examine(&self, head: &Head, answer: Response) -> Result<Examined> {
        let (kind, len) =
            (text(answer.headers(), header::CONTENT_TYPE), content_length(answer.headers()));
        let path = plain_path(head.uri.path()).unwrap_or_default();
        let accept = text(&head.headers, header::ACCEPT).to_owned();
        let is_endless = ["event-stream", "ndjson", "grpc"].iter().any(|it| kind.contains(it));
        if answer.status() != StatusCode::OK || head.method == Method::HEAD || is_endless {
            return Ok(Examined::Fit(answer));
        }
        let is_expected = pypi::is_simple(&path, &accept) || conda::is_index(&path);
        let is_zipped =
            text(answer.headers(), header::CONTENT_ENCODING) == "gzip" && is_text(answer.headers());
        let (parts, body) = answer.into_parts();
        let mut chunks = BodyDataStream::new(body);
        let first = chunks.try_next().await?.unwrap_or_default();
        let is_json = first.trim_ascii_start().starts_with(b"{");
        let answer = Response::from_parts(parts, streamed(stream::iter([Ok(first)]).chain(chunks)));
        if !(is_expected || (is_json || is_zipped) && len.is_none_or(|len| len <= MAX_INDEX)) {
            return Ok(Examined::Fit(answer));
        }

        let spool =
            Spool::start(self.gateway, answer, Box::new(|_, _| Box::pin(async { Ok(()) })))?;
        let as_it_is = |len: Option<u64>| {
            let (mut response, range) = select(head, spool.status, spool.headers.clone(), len);
            *response.body_mut() = spool.read(range);
            response
        };
        let Some(len) = spool.wait(MAX_INDEX).await? else {
            let too_large = || {
                Stop::failed(format!(
                    "the gateway filters indexes of up to {} MiB",
                    MAX_INDEX >> 20
                ))
            };
            return if is_expected { Err(too_large()) } else { Ok(Examined::Fit(as_it_is(None))) };
        };
        let tasks = &self.gateway.shared.store.tasks;
        let is_large = len > LARGE || is_zipped || conda::is_index(&path);
        let turn = tasks
            .locks
            .turn(format!("filter {is_large}"), if is_large { 1 } else { tasks.cores })
            .await;
        let (file, cutoff, gateway, at) =
            (spool.file.clone(), self.cutoff, self.gateway.clone(), head.clone());
        let work = move || {
            let (_turn, mut bytes) = (turn, vec![0; usize::try_from(len)?]);
            file.read_exact_at(&mut bytes, 0)?;
            let (index, dates) = filter(&path, &accept, bytes, cutoff).map_err(Stop::failed)?;
            gateway.shared.packages.dates.learn(&gateway, &at, dates);
            // On the disk, where a guest that reads slowly holds no memory.
            let written = match &index {
                Index::Filtered { body, .. } => Some(spill(gateway.shared.store.dir.path(), body)?),
                _ => None,
            };
            Result::Ok((index.without_body(), written))
        };
        Ok(match unblock(work).await?? {
            (Index::Filtered { kind, .. }, Some((body, len))) => {
                Examined::Fit(made(kind, body, len))
            }
            (Index::Release(url), _) => Examined::Release(url, as_it_is(Some(len))),
            (Index::Later, _) => Examined::Later,
            (Index::Undated, _) => Examined::Undated,
            _ => Examined::Fit(as_it_is(Some(len))),
        })
    }
}

fn is_text(headers: &HeaderMap) -> bool {
    let kind = text(headers, header::CONTENT_TYPE);
    kind.is_empty() || ["json", "text/", "html"].iter().any(|it| kind.contains(it))
}

fn spill(folder: &std::path::Path, bytes: &[u8]) -> std::io::Result<(Body, u64)> {
    if bytes.len() as u64 <= PIECE {
        return Ok((crate::message::whole(Bytes::copy_from_slice(bytes)), bytes.len() as u64));
    }
    let file = tempfile::tempfile_in(folder)?;
    file.write_all_at(bytes, 0)?;
    let chunks =
        tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::from_std(file), 64 << 10);
    Ok((streamed(chunks), bytes.len() as u64))
}

/// An index of the gateway's own making. It has no validator, since a cache must ask for it again.
fn made(kind: &'static str, body: Body, len: u64) -> Response {
    let headers = [
        (header::CONTENT_TYPE, HeaderValue::from_static(kind)),
        (header::CONTENT_LENGTH, len.into()),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-cache")),
        (header::VARY, HeaderValue::from_static("Accept")),
    ];
    let mut made = response(StatusCode::OK, headers.into_iter().collect(), body);
    made.extensions_mut().insert(Filtered);
    made
}
