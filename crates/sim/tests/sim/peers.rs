//! The network between nodes, in place of the fronts and their HTTP.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_cluster::Peers;
use coppice_layers::LayerId;
use coppice_model::{ForkBatch, Record, Runtime};
use coppice_orchestrator::Command;

use crate::world::{Process, Server};

pub struct Others(pub Arc<Process>);

impl Others {
    fn server(&self, node: &str) -> Option<Server> {
        self.0.world.named(node).server().filter(|_| !self.0.is_dead())
    }

    fn any_open(&self) -> Option<Server> {
        let servers = self.0.world.hosts.iter().filter_map(|host| self.server(&host.name()));
        fastrand::choice(
            servers.filter(|it| it.sandboxes.services.ownership.takes_work()).collect::<Vec<_>>(),
        )
    }
}

/// The answer of a server, unless it dies first.
pub async fn ask<T>(server: &Server, work: impl Future<Output = T>) -> io::Result<T> {
    let answer = server.process.death.run_until_cancelled(work).await;
    answer.filter(|_| !server.process.is_dead()).ok_or_else(|| io::Error::other("the server died"))
}

#[async_trait]
impl Peers for Others {
    async fn read(&self, node: &str, layer: LayerId, bytes: Range<u64>) -> io::Result<Bytes> {
        let server = self.server(node).ok_or(io::ErrorKind::ConnectionRefused)?;
        let lend = ask(&server, server.sandboxes.services.store.cache.lend(layer, bytes));
        Ok(tokio::time::timeout(std::time::Duration::from_secs(15), lend).await???.into())
    }

    fn spread(&self, count: u32, _: u32, _: &Runtime) -> Vec<(String, u32)> {
        let other = self.any_open().filter(|other| !Arc::ptr_eq(&other.process, &self.0));
        other.map(|other| (other.process.host.name(), count / 2)).into_iter().collect()
    }

    async fn start_batch(&self, node: &str, batch: &ForkBatch) -> io::Result<Vec<Record>> {
        let Some(server) = self.server(node) else { return Ok(Vec::new()) };
        let batch = serde_json::from_value(serde_json::to_value(batch)?)?;
        let children = ask(&server, server.sandboxes.start_batch(batch)).await?.unwrap_or_default();
        Ok(children.iter().map(|child| Record::clone(child)).collect())
    }

    async fn place(&self, sandbox: &str) {
        let Some(server @ Server { cluster: Some(_), .. }) = self.any_open() else { return };
        let hold = async {
            server.cluster.as_ref().unwrap().hold(sandbox, false).await?;
            server.sandboxes.run(&server.sandboxes.status(sandbox)?.record, Command::Wait).await
        };
        let _ = ask(&server, hold).await;
    }

    async fn answers(&self, node: &str) -> bool {
        self.server(node).is_some()
    }
}
