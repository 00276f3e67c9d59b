//! Containers as Docker's clients see them.

use axum::Json;
use axum::extract::{Path, State};
use coppice_protocol::api::JsonMap;
use coppice_protocol::container::{HealthState, Phase};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::container::{Container, Settings};
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::wire::{Params, Shared, time};
use crate::{Engine, networks};

pub(crate) async fn inspect(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<Json<Value>> {
    if params.flag("size") {
        return Err(Error::refused("a container's size", ""));
    }
    let container = engine.find(&name).await?;
    let (mut settings, command) = (container.settings(), &container.config.main.command);
    let mut ports = JsonMap::new();
    for (name, place) in engine.ports(&container, &settings) {
        let places = ports.entry(name).or_insert(Value::Null);
        if let Some((address, port)) = place {
            let mut all = places.take().as_array().cloned().unwrap_or_default();
            all.push(json!({"HostIp": address, "HostPort": port.to_string()}));
            *places = all.into();
        }
    }
    settings.config.labels.clone_from(&container.info.metadata);
    settings.config.hostname =
        container.config.main.hostname.clone().unwrap_or_else(|| container.id().into());
    // Clients that send only some of its fields expect these among those that they read back.
    let mut host = json!({"NetworkMode": "default", "AutoRemove": false, "LogConfig": {"Type": "", "Config": {}}});
    settings
        .host_config
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(name, value)| host[name] = value.clone());
    if host["LogConfig"]["Type"].as_str().is_none_or(str::is_empty) && host["LogConfig"].is_object()
    {
        host["LogConfig"]["Type"] = "json-file".into();
    }
    Ok(Json(json!({
        "Id": container.id(),
        "Name": format!("/{}", container.name()),
        "Created": time(Some(container.info.started_at)),
        "Path": command.first(),
        "Args": command.get(1..),
        "State": state(&container),
        "Image": container.config.image_id,
        "RestartCount": container.status.restarts,
        "Driver": "overlaybd",
        "Platform": "linux",
        "ExecIDs": engine.execs.running_in(container.id()),
        "Config": settings.config,
        "HostConfig": host,
        "Mounts": settings.mounts,
        "NetworkSettings": {"IPAddress": "", "Ports": ports, "Networks": networks::endpoints(&container)},
    })))
}

fn state(container: &Container) -> Value {
    let (status, phase) = (&container.status, container.phase());
    let mut state = json!({
        "Status": phase,
        "Running": status.is_alive(),
        "Paused": phase == Phase::Paused,
        "Restarting": phase == Phase::Restarting,
        "OOMKilled": status.oom_killed,
        "Dead": false,
        // As its own processes see it. It has none on the client's host.
        "Pid": u8::from(status.is_alive()),
        "ExitCode": if matches!(phase, Phase::Running | Phase::Paused) { 0 } else { status.exit_code },
        "Error": status.error,
        "StartedAt": time(status.started_at),
        "FinishedAt": time(status.finished_at),
    });
    if let Some(health) = &status.health {
        let check = |at| json!({"Start": at, "End": at, "ExitCode": health.exit_code, "Output": health.output});
        let log = Vec::from_iter(health.checked_at.map(check));
        state["Health"] =
            json!({"Status": health.state, "FailingStreak": health.failing_streak, "Log": log});
    }
    state
}

impl Engine {
    /// A running container's ports, and where this process has published each.
    fn ports(
        &self,
        container: &Container,
        settings: &Settings,
    ) -> Vec<(String, Option<(String, u16)>)> {
        let published =
            self.live(container.id()).map(|live| live.ports.clone()).unwrap_or_default();
        let place = |(port, at): (u16, std::net::SocketAddr)| {
            (format!("{port}/tcp"), Some((at.ip().to_string(), at.port())))
        };
        let mut ports: Vec<_> = published.into_iter().map(place).collect();
        for name in settings.config.exposed_ports.keys() {
            if !ports.iter().any(|(known, _)| known == name) {
                ports.push((name.clone(), None));
            }
        }
        if container.status.is_alive() { ports } else { Vec::new() }
    }

    fn summary(&self, container: &Container) -> Value {
        let settings = container.settings();
        let port = |(name, place): (String, Option<(String, u16)>)| {
            let (number, protocol) = name.split_once('/').unwrap_or((&name, "tcp"));
            let mut port =
                json!({"PrivatePort": number.parse::<u16>().unwrap_or(0), "Type": protocol});
            if let Some((address, public)) = place {
                (port["IP"], port["PublicPort"]) = (address.into(), public.into());
            }
            port
        };
        json!({
            "Id": container.id(),
            "Names": [format!("/{}", container.name())],
            "Image": container.image(),
            "ImageID": container.config.image_id,
            "Command": container.config.main.command.join(" "),
            "Created": container.info.started_at.as_second(),
            "Labels": container.info.metadata,
            "State": container.phase(),
            "Status": in_words(container),
            "Ports": self.ports(container, &settings).into_iter().map(port).collect::<Vec<_>>(),
            "HostConfig": {"NetworkMode": settings.host_config["NetworkMode"].as_str().unwrap_or("default")},
            "NetworkSettings": {"Networks": networks::endpoints(container)},
            "Mounts": settings.mounts,
        })
    }
}

/// Such as `Up 3 minutes (healthy)`.
fn in_words(container: &Container) -> String {
    let since = |at: Option<Timestamp>| match at
        .map_or(0, |at| Timestamp::now().duration_since(at).as_secs())
    {
        ..2 => "1 second".into(),
        seconds @ ..120 => format!("{seconds} seconds"),
        seconds @ ..7200 => format!("{} minutes", seconds / 60),
        seconds @ ..172_800 => format!("{} hours", seconds / 3600),
        seconds => format!("{} days", seconds / 86400),
    };
    let status = &container.status;
    let (up, ago, code) = (since(status.started_at), since(status.finished_at), status.exit_code);
    match (container.phase(), status.health.as_ref().map(|health| health.state)) {
        (Phase::Created, _) => "Created".into(),
        (Phase::Exited, _) => format!("Exited ({code}) {ago} ago"),
        (Phase::Restarting, _) => format!("Restarting ({code}) {ago} ago"),
        (Phase::Paused, _) => format!("Up {up} (Paused)"),
        (Phase::Running, None) => format!("Up {up}"),
        (Phase::Running, Some(HealthState::Starting)) => format!("Up {up} (health: starting)"),
        (Phase::Running, Some(HealthState::Healthy)) => format!("Up {up} (healthy)"),
        (Phase::Running, Some(HealthState::Unhealthy)) => format!("Up {up} (unhealthy)"),
    }
}

/// It has no sizes. It cannot refuse to give them, since `docker ps --format json` always asks.
pub(crate) async fn list(State(engine): Shared, params: Params) -> Result<Json<Vec<Value>>> {
    let known = [
        "id", "name", "status", "exited", "health", "ancestor", "network", "volume", "before",
        "since",
    ];
    let filters = Filters::parse(&params, &known)?;
    let limit =
        params.parse::<i64>("limit")?.and_then(|it| usize::try_from(it).ok()).filter(|&it| it > 0);
    let wants_all = params.flag("all") || limit.is_some() || !filters.values("status").is_empty();
    let mut images = Vec::new();
    for name in filters.values("ancestor") {
        images.extend(engine.client.image(name).await.ok().map(|image| image.image_id));
    }
    let mut all = engine.containers(filters.label_pairs()).await?;
    for (filter, order) in
        [("before", std::cmp::Ordering::Less), ("since", std::cmp::Ordering::Greater)]
    {
        for name in filters.values(filter).iter().map(String::as_str).chain(params.get(filter)) {
            let other = engine.find(name).await?.info.started_at;
            all.retain(|container| container.info.started_at.cmp(&other) == order);
        }
    }
    let is_wanted = |it: &&Container| {
        let health = json!(it.status.health.as_ref().map(|health| health.state));
        (wants_all || it.status.is_alive())
            && filters.allows_labels(&it.info.metadata)
            && (filters.allows_name(it.name()) || filters.allows_name(&format!("/{}", it.name())))
            && filters.any("id", |id| it.id().starts_with(id))
            && filters.any("status", |word| json!(it.phase()) == word)
            && filters.any("exited", |code| {
                it.phase() == Phase::Exited && code.parse() == Ok(it.status.exit_code)
            })
            && filters.any("health", |word| health.as_str().unwrap_or("none") == word)
            && filters.any("ancestor", |_| images.contains(&it.config.image_id))
            && filters.any("volume", |name| {
                it.volumes.iter().any(|own| own.name == name || own.path == name)
            })
            && filters.any("network", |name| {
                networks::endpoints(it)
                    .iter()
                    .any(|(own, endpoint)| own == name || endpoint["NetworkID"] == name)
            })
    };
    Ok(Json(
        all.iter()
            .filter(is_wanted)
            .take(limit.unwrap_or(usize::MAX))
            .map(|it| engine.summary(it))
            .collect(),
    ))
}
