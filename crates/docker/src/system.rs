//! What the engine says of itself, and of a container's use of its machine.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::response::Response;
use coppice_protocol::container::{Phase, Stats};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::Engine;
use crate::container::Container;
use crate::error::{Error, Result};
use crate::wire::{self, JSON, Params, Shared, streamed};

pub(crate) const API_VERSION: &str = "1.44";
/// The release of Docker that has this API. Clients choose what they ask for by it.
const DOCKER_VERSION: &str = "25.0.0";

pub(crate) async fn version(State(engine): Shared) -> Json<Value> {
    let mut version = json!({
        "Version": DOCKER_VERSION,
        "ApiVersion": API_VERSION,
        "MinAPIVersion": "1.24",
        "Os": "linux",
        "Arch": engine.node.architecture,
    });
    version["Components"] =
        json!([{"Name": "Engine", "Version": DOCKER_VERSION, "Details": version}]);
    version["Platform"] = json!({"Name": format!("Coppice {}", engine.node.version)});
    Json(version)
}

pub(crate) async fn info(State(engine): Shared) -> Result<Json<Value>> {
    let (containers, node) = (engine.containers(Default::default()).await?, &engine.node);
    let count =
        |phases: &[Phase]| containers.iter().filter(|it| phases.contains(&it.phase())).count();
    Ok(Json(json!({
        "ID": engine.client.url(),
        "Name": engine.client.url(),
        "ServerVersion": DOCKER_VERSION,
        "OperatingSystem": format!("Coppice {}", node.version),
        "OSType": "linux",
        "Architecture": engine.machine(),
        "NCPU": node.cpu_count,
        "MemTotal": node.memory_mb << 20,
        "Containers": containers.len(),
        "ContainersRunning": count(&[Phase::Running, Phase::Restarting]),
        "ContainersPaused": count(&[Phase::Paused]),
        "ContainersStopped": count(&[Phase::Created, Phase::Exited]),
        "Images": engine.client.images().await?.len(),
        "Driver": "overlaybd",
        "DefaultRuntime": node.engine,
        "LoggingDriver": "json-file",
        "CgroupDriver": "cgroupfs",
        "CgroupVersion": "2",
        "SecurityOptions": [],
        "IndexServerAddress": "https://index.docker.io/v1/",
        "MemoryLimit": true,
        "SwapLimit": true,
        "PidsLimit": true,
        "CpuCfsQuota": true,
        "CpuCfsPeriod": true,
        "IPv4Forwarding": true,
        "ExperimentalBuild": false,
        "Swarm": {"LocalNodeState": "inactive"},
    })))
}

impl Engine {
    /// The node's architecture, as `uname` names it.
    fn machine(&self) -> &str {
        match &*self.node.architecture {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            other => other,
        }
    }

    pub(crate) fn check_platform(&self, platform: Option<&str>) -> Result<()> {
        let own = ["", "linux", &self.node.architecture, self.machine(), "v1", "v8"];
        match platform.filter(|it| !it.split('/').all(|part| own.contains(&&*part.to_lowercase())))
        {
            Some(other) => Err(Error::refused(
                format_args!("the platform {other:.100}"),
                &format!("the node runs linux/{}", self.node.architecture),
            )),
            None => Ok(()),
        }
    }
}

pub(crate) async fn stats(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<Response> {
    let mut container = engine.find(&name).await?;
    let streams = params.get("stream").is_none() || params.flag("stream");
    if streams && params.flag("one-shot") {
        return Err(Error::invalid("cannot have stream=true and one-shot=true"));
    }
    // A single answer needs an earlier sample to compare with, unless it is to be quick.
    let mut is_due = streams || params.flag("one-shot") || !container.has_processes();
    Ok(streamed(JSON, |sink| async move {
        let mut before = (None, Stats::default());
        loop {
            let now = match container.has_processes() {
                true => (Some(Timestamp::now()), engine.envd(&container)?.stats().await?),
                false => Default::default(),
            };
            if is_due {
                sink.line(sample(&container, &before, &now)).await;
            }
            if is_due && !streams {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            (before, is_due) = (now, true);
            container = match engine.find(container.id()).await {
                Err(error) if error.is_not_found() => return Ok(()),
                found => found?,
            };
        }
    }))
}

type Sample = (Option<Timestamp>, Stats);

fn sample(container: &Container, (earlier, before): &Sample, (at, now): &Sample) -> Value {
    let cpu = |it: &Stats| {
        json!({
            "cpu_usage": {"total_usage": it.cpu_nanos},
            "system_cpu_usage": it.uptime_nanos.saturating_mul(it.cpus),
            "online_cpus": it.cpus,
        })
    };
    json!({
        "id": container.id(),
        "name": format!("/{}", container.name()),
        "read": wire::time(*at),
        "preread": wire::time(*earlier),
        "cpu_stats": cpu(now),
        "precpu_stats": cpu(before),
        "pids_stats": {"current": now.pids},
        "memory_stats": {
            "usage": now.memory_bytes,
            "limit": now.memory_limit,
            "stats": {"inactive_file": now.inactive_file_bytes},
        },
        "blkio_stats": {},
        "networks": {"eth0": {"rx_bytes": now.received_bytes, "tx_bytes": now.sent_bytes}},
    })
}
