//! Stored answers, and the part of one that a request asks for.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::{Bound, Range};
use std::sync::Arc;

use bytes::Bytes;
use coppice_layers::{LayerId, Stack};
use coppice_store::{Pins, Store};
use coppice_supervise::unblock;
use futures_util::{StreamExt, stream};
use headers::{
    ContentRange, ETag, HeaderMapExt, IfModifiedSince, IfNoneMatch, IfRange, LastModified,
};
use http_body_util::BodyExt;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::buffers::Buffers;
use crate::credentials::{REDACTED, is_header, pseudonymise};
use crate::message::{self, Body, Head, Response, Result, streamed, whole};
use crate::service::Gateways;

/// How much is read at a time, without one of the large [`Buffers`].
pub(crate) const PIECE: u64 = 128 << 10;
/// With these a server may leave out the body. The gateway answers them itself.
pub(crate) const CONDITIONS: [HeaderName; 2] = [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE];

/// Opening a layer takes longer than sending a small body, so those stay in memory. A body is known by
/// its digest, so none is ever out of date.
pub(crate) type SmallBodies = Mutex<HashMap<Content, Bytes>>;
const LARGEST_SMALL: u64 = 16 << 10;
const MOST_SMALL: usize = 1024;

/// A body. Unless it is empty it is a layer, padded with zeros to a whole block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Content {
    #[serde(with = "hex")]
    pub(crate) sha256: [u8; 32],
    pub(crate) bytes: u64,
}

impl Content {
    pub(crate) fn layer(&self) -> Option<LayerId> {
        let hash = Sha256::new().chain_update("body").chain_update(self.sha256).finalize();
        (self.bytes > 0).then(|| LayerId::from_bytes(std::array::from_fn(|index| hash[index])))
    }

    pub(crate) async fn put(
        &self,
        store: &Arc<Store>,
        file: Arc<File>,
    ) -> coppice_model::Result<Pins> {
        match self.layer() {
            Some(layer) => store.put_content(layer, file, self.bytes).await,
            None => Ok(store.pin(&[])),
        }
    }

    /// The caller keeps it pinned until this returns.
    pub(crate) async fn read(&self, shared: &Gateways, range: Range<u64>) -> io::Result<Body> {
        if self.bytes > LARGEST_SMALL || range != (0..self.bytes) {
            return self.read_layer(shared, range).await;
        } else if let Some(bytes) = shared.small.lock().get(self) {
            return Ok(whole(bytes.clone()));
        }
        let bytes = self.read_layer(shared, range).await?.collect().await?.to_bytes();
        let mut kept = shared.small.lock();
        if kept.len() == MOST_SMALL {
            kept.clear();
        }
        kept.insert(*self, bytes.clone());
        Ok(whole(bytes))
    }

    async fn read_layer(
        &self,
        Gateways { store, buffers, .. }: &Gateways,
        range: Range<u64>,
    ) -> io::Result<Body> {
        let Some(layer) = self.layer().filter(|_| !range.is_empty()) else {
            return Ok(Body::default());
        };
        let (pins, dir, end) = (store.pin(&[layer]), store.dir.clone(), range.end.min(self.bytes));
        store.cache.summon(layer).await?;
        let read = move |(stack, buffers): (Stack, Buffers), at: u64| {
            let mut piece = buffers.lend(end.saturating_sub(at));
            stack.read_at(&mut piece.bytes, at).map_err(io::Error::other)?;
            let next = at + piece.bytes.len() as u64;
            io::Result::Ok((Bytes::from_owner(piece), ((stack, buffers), next)))
        };
        let buffers = buffers.clone();
        // With its first piece at hand, a small answer goes out in one write.
        let open =
            move || read((dir.stack(&[layer]).map_err(io::Error::other)?, buffers), range.start);
        let (first, position) = unblock(open).await??;
        let rest = stream::try_unfold((position, pins), move |((source, at), pins)| async move {
            if at >= end {
                return io::Result::Ok(None);
            }
            let (piece, position) = unblock(move || read(source, at)).await??;
            Ok(Some((piece, (position, pins))))
        });
        let pieces = stream::iter([Ok(first)]).chain(rest);
        Ok(streamed(pieces))
    }
}

/// An answer as recordings and the cache of packages store it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: Content,
}

impl Stored {
    /// Leaves out the credentials that a server hands out in its headers.
    pub(crate) fn new(status: StatusCode, headers: &HeaderMap, body: Content) -> Self {
        let stored = |(name, value): (&HeaderName, &HeaderValue)| {
            let value = String::from_utf8_lossy(value.as_bytes());
            let value = match *name {
                header::SET_COOKIE => {
                    let (pair, attributes) = value.split_at(value.find(';').unwrap_or(value.len()));
                    format!("{}={REDACTED}{attributes}", pair.split_once('=').unwrap_or_default().0)
                }
                header::LOCATION | header::CONTENT_LOCATION => pseudonymise(&value),
                _ if is_header(name) => REDACTED.into(),
                _ => value.into(),
            };
            (name.to_string(), value)
        };
        Self { status: status.as_u16(), headers: headers.iter().map(stored).collect(), body }
    }

    pub(crate) fn head(&self) -> Option<(StatusCode, HeaderMap)> {
        let mut headers = HeaderMap::new();
        for (name, value) in &self.headers {
            headers.try_append(name.parse::<HeaderName>().ok()?, value.parse().ok()?).ok()?;
        }
        message::strip_hop_by_hop(&mut headers);
        Some((StatusCode::from_u16(self.status).ok().filter(|it| !it.is_informational())?, headers))
    }

    /// The caller keeps its body pinned until this returns.
    pub(crate) async fn answer(&self, shared: &Gateways, request: &Head) -> Result<Response> {
        let (status, headers) =
            self.head().ok_or_else(|| message::Stop::failed("its stored answer is damaged"))?;
        // What answered a `HEAD` has the length of a body that it lacks.
        let len = Some(self.body.bytes).filter(|&len| len > 0 || request.method != Method::HEAD);
        let (mut response, range) = select(request, status, headers, len);
        *response.body_mut() = self.body.read(shared, range).await?;
        Ok(response)
    }
}

/// The head of the answer that `request` gets of a whole one, and which bytes go with it.
pub(crate) fn select(
    request: &Head,
    status: StatusCode,
    mut headers: HeaderMap,
    len: Option<u64>,
) -> (Response, Range<u64>) {
    let (asked, is_whole) = (&request.headers, status == StatusCode::OK && request.is_read());
    let (tag, modified) = (headers.typed_get::<ETag>(), headers.typed_get::<LastModified>());
    let is_unchanged =
        match (asked.typed_get::<IfNoneMatch>(), asked.typed_get::<IfModifiedSince>()) {
            (Some(known), _) => tag.as_ref().is_some_and(|tag| !known.precondition_passes(tag)),
            (None, Some(since)) => modified.is_some_and(|at| !since.is_modified(at.into())),
            (None, None) => false,
        };
    let is_stale = asked
        .typed_get::<IfRange>()
        .is_some_and(|it| it.is_modified(tag.as_ref(), modified.as_ref()));
    let wanted = asked.typed_get::<headers::Range>().filter(|_| is_whole && !is_stale).zip(len);
    let (status, range) =
        match wanted.and_then(|(wanted, len)| Some((one_range(&wanted, len)?, len))) {
            _ if is_whole && is_unchanged => (StatusCode::NOT_MODIFIED, 0..0),
            Some((range, len)) if range.is_empty() => {
                headers.typed_insert(ContentRange::unsatisfied_bytes(len));
                (StatusCode::RANGE_NOT_SATISFIABLE, 0..0)
            }
            Some((range, len)) => {
                ContentRange::bytes(range.clone(), len)
                    .into_iter()
                    .for_each(|it| headers.typed_insert(it));
                (StatusCode::PARTIAL_CONTENT, range)
            }
            None => (status, 0..len.unwrap_or(u64::MAX)),
        };
    if matches!(status, StatusCode::NOT_MODIFIED | StatusCode::NO_CONTENT) {
        headers.remove(header::CONTENT_LENGTH);
    } else if len.is_some() {
        headers.insert(header::CONTENT_LENGTH, (range.end - range.start).into());
    }
    let range = if request.method == Method::HEAD { 0..0 } else { range };
    (message::response(status, headers, Body::default()), range)
}

/// A request for several ranges gets the whole, as HTTP allows.
fn one_range(wanted: &headers::Range, len: u64) -> Option<Range<u64>> {
    let [(Bound::Included(start), end)] =
        wanted.satisfiable_ranges(len).take(2).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let end = if let Bound::Included(last) = end { last.saturating_add(1).min(len) } else { len };
    Some(start.min(end)..end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(pairs: &[(&str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn a_whole_answer_serves_ranges_and_conditions() {
        let (then, later) = ("Mon, 01 Jan 2024 00:00:00 GMT", "Tue, 02 Jan 2024 00:00:00 GMT");
        for (asked, status, range) in [
            (&[("range", "bytes=2-4")][..], 206, 2..5),
            (&[("range", "bytes=-3")], 206, 7..10),
            (&[("range", "bytes=8-99")], 206, 8..10),
            (&[("range", "bytes=10-")], 416, 0..0),
            (&[("range", "bytes=0-1,4-5")], 200, 0..10),
            (&[("range", "bytes=2-"), ("if-range", "\"old\"")], 200, 0..10),
            (&[("if-none-match", "W/\"now\"")], 304, 0..0),
            (&[("if-none-match", "\"old\""), ("if-modified-since", later)], 200, 0..10),
            (&[("if-modified-since", then)], 304, 0..0),
        ] {
            let head = Head { method: Method::GET, uri: Default::default(), headers: map(asked) };
            let stored = map(&[("etag", "\"now\""), ("last-modified", then)]);
            let (response, bytes) = select(&head, StatusCode::OK, stored, Some(10));
            assert_eq!((response.status().as_u16(), bytes), (status, range), "{asked:?}");
        }
    }
}
