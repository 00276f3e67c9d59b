//! Keeps small stored bodies in memory. Opening a layer takes longer than sending one of those.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::Mutex;

use crate::content::Content;
use crate::message::{Body, whole};
use crate::service::Gateways;

const LARGEST: u64 = 16 << 10;
const MOST: usize = 1024;

/// A body is known by its digest, so none is ever out of date.
pub(crate) type SmallBodies = Mutex<HashMap<Content, Bytes>>;

/// As [`Content::read`], for a body of any size.
pub(crate) async fn read(
    Gateways { store, buffers, small, .. }: &Gateways,
    content: Content,
    range: Range<u64>,
) -> io::Result<Body> {
    if content.bytes > LARGEST || range != (0..content.bytes) {
        return content.read(store, buffers, range).await;
    } else if let Some(bytes) = small.lock().get(&content) {
        return Ok(whole(bytes.clone()));
    }
    let bytes = content.read(store, buffers, range).await?.collect().await?.to_bytes();
    let mut kept = small.lock();
    if kept.len() == MOST {
        kept.clear();
    }
    kept.insert(content, bytes.clone());
    Ok(whole(bytes))
}
