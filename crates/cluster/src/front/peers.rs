//! Carries a node's own requests to the others.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_layers::LayerId;
use coppice_machine::Body;
use coppice_model::{ForkBatch, Record, Runtime};
use http_body_util::{BodyExt, Full};
use hyper::{Method, Request, StatusCode};
use tokio::time::timeout;

use super::view::Peer;
use super::{Front, Route};
use crate::member::Peers;
use crate::routed::{Routed, Task};

const PROBE_LIMIT: Duration = Duration::from_secs(5);
/// A peer may have to fetch it first.
const READ_LIMIT: Duration = Duration::from_secs(15);

fn post(body: impl Into<Bytes>) -> Request<Body> {
    let mut request = Request::new(Full::new(body.into()).map_err(Into::into).boxed_unsync());
    *request.method_mut() = Method::POST;
    request
}

impl Front {
    /// `ConnectionRefused` if the node has done nothing.
    async fn ask(&self, peer: &Peer, task: Task, body: Vec<u8>) -> io::Result<Bytes> {
        let routed = Routed { task: Some(task), ..Routed::default() };
        let response = self.deliver(peer, routed, post(body)).await.map_err(|error| {
            let kind = if error.is_connect() {
                io::ErrorKind::ConnectionRefused
            } else {
                io::ErrorKind::Other
            };
            io::Error::new(kind, error)
        })?;
        let status = response.status();
        let body = response.collect().await.map_err(io::Error::other)?.to_bytes();
        match status {
            StatusCode::OK => Ok(body),
            StatusCode::NOT_FOUND => Err(io::ErrorKind::NotFound.into()),
            _ => Err(io::Error::new(
                io::ErrorKind::ConnectionRefused,
                String::from_utf8_lossy(&body),
            )),
        }
    }

    pub(crate) async fn probe(&self, peer: &Peer, sandbox: Option<&str>) -> bool {
        let probe = self.ask(peer, Task::Probe(sandbox.map(str::to_owned)), Vec::new());
        matches!(timeout(PROBE_LIMIT, probe).await, Ok(Ok(_)))
    }
}

#[async_trait]
impl Peers for Front {
    async fn read(&self, node: &str, layer: LayerId, bytes: Range<u64>) -> io::Result<Bytes> {
        let peer = self.peer(node).await.map_err(io::Error::other)?;
        timeout(READ_LIMIT, self.ask(&peer, Task::Lend(layer, bytes), Vec::new())).await?
    }

    fn spread(&self, count: u32, together: u32, needs: &Runtime) -> Vec<(String, u32)> {
        let (peers, own) = (self.peers(), self.own.as_deref().unwrap_or_default());
        let fitting = peers.values().filter(|peer| peer.is_ready() && peer.fits(Some(needs)));
        let mut shares = Vec::new();
        for (peer, share) in super::placement::shares(fitting, own, count, together) {
            peer.placed.fetch_add(share, Relaxed);
            shares.extend((peer.id != own).then(|| (peer.id.clone(), share)));
        }
        shares
    }

    async fn start_batch(&self, node: &str, batch: &ForkBatch) -> io::Result<Vec<Record>> {
        let Ok(peer) = self.peer(node).await else { return Ok(Vec::new()) };
        match self.ask(&peer, Task::Fork, serde_json::to_vec(batch)?).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(Vec::new()),
            answer => Ok(serde_json::from_slice(&answer?)?),
        }
    }

    async fn place(&self, sandbox: &str) {
        self.forget(sandbox);
        // The request would wait for one.
        if !self.knows_a_ready_node() {
            return;
        }
        let _ = self.send(Route::Sandbox(sandbox.to_owned()), Some(Task::Hold), post("")).await;
    }

    async fn answers(&self, node: &str) -> bool {
        match self.peer(node).await {
            Ok(peer) => self.probe(&peer, None).await,
            Err(_) => false,
        }
    }
}
