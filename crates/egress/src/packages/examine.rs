//! Reads an answer that may be an index, and filters it if it is one.

use std::os::unix::fs::FileExt;

use bytes::Bytes;
use coppice_supervise::unblock;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyDataStream;
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Method, StatusCode};

use super::index::{Index, MAX_INDEX, filter};
use super::json::Members;
use super::{Dated, conda, pypi};
use crate::content::{PIECE, select};
use crate::message::{
    Body, Head, Response, Result, Stop, content_length, plain_path, response, streamed, text,
};
use crate::spool::Spool;

/// The node has only one index in memory that is larger than this.
const LARGE: u64 = 8 << 20;
/// Each kind of index in JSON has one of these at its top.
const FIELDS: &str = "files urls versions dist cksum Version packages packages.conda";

/// What an answer turned out to be.
pub(super) enum Examined {
    /// It is no index.
    Other(Response),
    Filtered(Response),
    /// It is about one release, which is to be had at this URL.
    Release(String, Response),
    /// All that it tells of came later.
    Later,
    Undated,
}

impl Dated<'_> {
    /// Filters an answer if it is an index, and learns its dates.
    pub(super) async fn examine(&self, head: &Head, answer: Response) -> Result<Examined> {
        let (kind, len) =
            (text(answer.headers(), header::CONTENT_TYPE), content_length(answer.headers()));
        let path = plain_path(head.uri.path()).unwrap_or_default();
        let accept = text(&head.headers, header::ACCEPT).to_owned();
        let is_endless = ["event-stream", "ndjson", "grpc"].iter().any(|it| kind.contains(it));
        if answer.status() != StatusCode::OK || head.method == Method::HEAD || is_endless {
            return Ok(Examined::Other(answer));
        }
        let is_expected = pypi::is_simple(&path, &accept) || conda::is_index(&path);
        let is_zipped =
            text(answer.headers(), header::CONTENT_ENCODING) == "gzip" && is_text(answer.headers());
        let (parts, body) = answer.into_parts();
        let mut chunks = BodyDataStream::new(body);
        let first = chunks.try_next().await?.unwrap_or_default();
        let is_json =
            first.trim_ascii_start().starts_with(b"{") && !(len.is_none() && is_event(&first));
        // Whatever else it is may be compressed.
        let may_grow = !is_json && !first.trim_ascii_start().starts_with(b"<");
        let answer = Response::from_parts(parts, streamed(stream::iter([Ok(first)]).chain(chunks)));
        if !(is_expected || (is_json || is_zipped) && len.is_none_or(|len| len <= MAX_INDEX)) {
            return Ok(Examined::Other(answer));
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
            return if is_expected {
                Err(too_large())
            } else {
                Ok(Examined::Other(as_it_is(None)))
            };
        };
        let tasks = &self.gateway.shared.store.tasks;
        let is_large = len > LARGE || may_grow;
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
                Examined::Filtered(made(kind, body, len))
            }
            (Index::Release(url), _) => Examined::Release(url, as_it_is(Some(len))),
            (Index::Later, _) => Examined::Later,
            (Index::Undated, _) => Examined::Undated,
            _ => Examined::Other(as_it_is(Some(len))),
        })
    }
}

/// Whether a stream begins with a whole value that is no index. Its end may then never come.
fn is_event(start: &[u8]) -> bool {
    let first = serde_json::Deserializer::from_slice(start).into_iter::<Members<'_>>().next();
    matches!(first, Some(Ok(value)) if FIELDS.split(' ').all(|name| value.raw(name).is_none()))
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
pub(super) fn made(kind: &'static str, body: Body, len: u64) -> Response {
    let headers = [
        (header::CONTENT_TYPE, HeaderValue::from_static(kind)),
        (header::CONTENT_LENGTH, len.into()),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-cache")),
        (header::VARY, HeaderValue::from_static("Accept")),
    ];
    response(StatusCode::OK, headers.into_iter().collect(), body)
}
