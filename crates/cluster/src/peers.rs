//! What a node asks of the others for itself.

use std::io;
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_layers::LayerId;
use coppice_model::{ForkBatch, Record, Runtime};

#[async_trait]
pub trait Peers: Send + Sync {
    /// Some bytes of a layer, from that node's cache.
    async fn read(&self, node: &str, layer: LayerId, bytes: Range<u64>) -> io::Result<Bytes>;
    /// How many of `count` children should go to which others, in shares of about `together`.
    fn spread(&self, count: u32, together: u32, needs: &Runtime) -> Vec<(String, u32)>;
    /// Has a node start its share of a fork. An error means that any of them may have started.
    async fn start_batch(&self, node: &str, batch: &ForkBatch) -> io::Result<Vec<Record>>;
    /// Has some node hold a sandbox that nobody does, if one is ready.
    async fn place(&self, sandbox: &str);
    async fn answers(&self, node: &str) -> bool;
}
