//! A node in this process, with its API on loopback.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use coppice_api::Api;
use coppice_orchestrator::{Config, Node};
use coppice_store::DataDir;
use tokio::net::TcpSocket;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::report::Stages;
use crate::subject::Subject;
use crate::{host, timed};

pub struct Served {
    pub node: Arc<Node>,
    pub api: Subject,
    stop: CancellationToken,
    server: JoinHandle<()>,
}

impl Served {
    pub async fn open(folder: PathBuf, config: Config) -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let (listener, key) = (socket.listen(4096)?, coppice_model::ids::secret());
        let api = Subject::new(&format!("http://{}", listener.local_addr()?), &key)?;
        let (node, stop) =
            (Node::open(DataDir::lock(&folder).await?, config).await?, CancellationToken::new());
        let (key, options) = (key.into(), Arc::default());
        let served = Api { node: node.clone(), key, options, cluster: None, stop: stop.clone() };
        let server = tokio::spawn(coppice_api::serve(vec![(listener, None)], served));
        Ok(Self { node, api, stop, server })
    }

    /// Removes the sandboxes and snapshots that are left, and closes the node.
    pub async fn close(self) -> Result<()> {
        let tidied = self.api.tidy().await;
        self.stop.cancel();
        self.server.await?;
        self.node.close().await?;
        tidied
    }

    /// The milliseconds that `work` took, its result, and the node's stages meanwhile.
    pub async fn staged<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(f64, T, Stages)> {
        let recent = || self.node.store.tasks.stages.recent().into_iter();
        let before: HashMap<_, _> = recent().map(|it| (it.name, it.count)).collect();
        let ((time, value), mut stages) = (timed(work).await?, Stages::default());
        for stage in recent() {
            let new = usize::try_from(stage.count - before.get(&stage.name).unwrap_or(&0))?;
            stages
                .0
                .extend((new > 0).then(|| (stage.name, stage.ms.into_iter().take(new).collect())));
        }
        Ok((time, value, stages))
    }

    pub async fn await_calm(&self) -> Result<()> {
        host::until("the work that follows a start", || {
            Arc::strong_count(&self.node.hypervisor.busy) == 1
        })
        .await
    }

    /// Waits until the pools have all that the latest starts have made them want.
    pub async fn await_pools(&self) -> Result<()> {
        let pooled = || self.node.sandboxes.services.hypervisor.pooled();
        self.await_calm().await?;
        loop {
            let before = pooled();
            host::settle().await?;
            if pooled() == before {
                return Ok(());
            }
        }
    }
}
