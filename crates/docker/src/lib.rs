//! Docker's Engine API, served on the client's side in front of a node or a gateway.
//!
//! Containers, images, networks and volumes are the node's, so any number of these front ends see
//! the same ones. This process holds only what must be near its client: published ports, the sources
//! of binds, execs and recent events. `docs/docker.md` says what works and what is refused.

mod archive;
mod attach;
mod binds;
mod build;
mod buildkit;
mod config;
mod container;
mod create;
mod detach;
mod error;
mod events;
mod exec;
mod filters;
mod hijack;
mod host_config;
mod images;
mod inspect;
mod lifecycle;
mod live;
mod logs;
mod networks;
mod routes;
mod system;
mod volumes;
mod watch;
mod wire;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use coppice_client::{Client, SandboxFilter};
use coppice_protocol::api::{NodeInfo, StringMap};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tower::ServiceExt;

use crate::container::Container;
pub use crate::error::Error;
use crate::error::Result;

/// The label, and the key in its sandbox's metadata, that has a container's group.
pub const GROUP_KEY: &str = "coppice.docker";

pub struct Options {
    /// What the containers that it creates are labelled with.
    pub group: String,
    /// These three are for a container that asks for none.
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u64>,
}

pub struct Engine {
    client: Client,
    options: Options,
    node: NodeInfo,
    /// The running containers that it has started or adopted, by ID.
    live: Mutex<HashMap<String, Arc<live::Live>>>,
    attaches: attach::Waiting,
    execs: exec::Execs,
    events: events::Events,
    builds: buildkit::Builds,
}

impl Engine {
    pub async fn open(client: Client, options: Options) -> Result<Arc<Self>> {
        let node = client.node_info().await?;
        if node.architecture.is_empty() {
            return Err(Error::invalid(format!(
                "the node has no containers: upgrade it from {}",
                node.version
            )));
        }
        let (live, attaches, execs, events, builds) = Default::default();
        Ok(Arc::new(Self { client, options, node, live, attaches, execs, events, builds }))
    }

    pub async fn serve(self: &Arc<Self>, listener: UnixListener) -> Infallible {
        let router = routes::router(self.clone());
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // The process is most likely out of descriptors, so a retry would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let router = router.clone();
            let service = hyper::service::service_fn(move |request: hyper::Request<_>| {
                router.clone().oneshot(routes::without_version(request.map(Body::new)))
            });
            let mut builder = http1::Builder::new();
            tokio::spawn(
                builder
                    .title_case_headers(true)
                    .serve_connection(TokioIo::new(stream), service)
                    .with_upgrades(),
            );
        }
    }

    /// Publishes the ports of its group's running containers again. Returns how many containers each
    /// other group has.
    pub async fn adopt_group(self: &Arc<Self>) -> Result<BTreeMap<String, usize>> {
        let mut others = BTreeMap::new();
        for container in self.containers(StringMap::new()).await? {
            match container.info.metadata.get(GROUP_KEY) {
                Some(group) if *group != self.options.group => {
                    *others.entry(group.clone()).or_default() += 1
                }
                // Another front end of the group may have them.
                Some(_) if container.status.is_alive() => drop(self.adopt(&container).await),
                _ => {}
            }
        }
        Ok(others)
    }

    /// The IDs of its group's containers.
    pub async fn group(&self) -> Result<Vec<String>> {
        let members = self.containers(self.group_label()).await?;
        Ok(members.into_iter().map(|container| container.info.sandbox_id).collect())
    }

    pub async fn remove_group(&self) -> Result<()> {
        match self.client.kill_matching(self.group_label()).await?.failed.pop_first() {
            Some((id, why)) => Err(Error::conflict(format!("cannot remove {id}: {why}"))),
            None => Ok(()),
        }
    }

    fn group_label(&self) -> StringMap {
        [(GROUP_KEY.into(), self.options.group.clone())].into()
    }

    /// Those that have all these labels, newest first.
    async fn containers(&self, metadata: StringMap) -> Result<Vec<Container>> {
        let filter = SandboxFilter { metadata, containers: true, ..SandboxFilter::default() };
        Ok(self.client.sandboxes(&filter).await?.into_iter().filter_map(Container::new).collect())
    }
}
