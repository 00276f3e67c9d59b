//! What a front and a node tell each other, in headers beside a client's.
//!
//! Nodes of different releases exchange these, so fields may be added, with a default, but not changed.

use std::ops::Range;

use coppice_layers::LayerId;
use coppice_model::Elsewhere;
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) const SECRET: &str = "x-coppice-secret";
/// It holds a [`Routed`]. The name is the first release's.
pub(crate) const ROUTED: &str = "x-coppice-errand";
pub(crate) const ELSEWHERE: &str = "x-coppice-elsewhere";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Routed {
    /// The node that it is meant for. Another may have got that one's address.
    pub to: String,
    /// The node must hold this first.
    pub sandbox: Option<String>,
    /// It is new work, which starts from this: see [`crate::origin`].
    pub origin: Option<u32>,
    /// There are other nodes to try, so this one should refuse what would wait or not fit.
    pub is_choosy: bool,
    /// In place of a client's request.
    pub task: Option<Task>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Answer, with a 404 unless it has this sandbox, if one is named.
    Probe(Option<String>),
    /// Answer when the sandbox has done what was due.
    Hold,
    Lend(LayerId, Range<u64>),
    /// The body is a `ForkBatch`, and the answer an array of records. The name is the first
    /// release's.
    #[serde(rename = "foster")]
    Fork,
}

pub(crate) fn write(headers: &mut HeaderMap, name: &'static str, value: &impl Serialize) {
    if let Ok(Ok(value)) = serde_json::to_vec(value).map(HeaderValue::try_from) {
        headers.insert(name, value);
    }
}

pub(crate) fn take<T: DeserializeOwned>(headers: &mut HeaderMap, name: &'static str) -> Option<T> {
    serde_json::from_slice(headers.remove(name)?.as_bytes()).ok()
}

/// Marks an answer as a refusal that has had no effect, or as none, whatever a guest put there.
pub fn refer(headers: &mut HeaderMap, to: Option<&Elsewhere>) {
    headers.remove(ELSEWHERE);
    to.into_iter().for_each(|to| write(headers, ELSEWHERE, to));
}
