//! `POST /containers/create`: from Docker's terms to a request for a sandbox.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use coppice_protocol::api::{JsonMap, NewContainer, NewSandbox, VolumeMount};
use coppice_protocol::container::Main;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::binds::{Kind, Mount};
use crate::config::{self, Config, given};
use crate::container::Settings;
use crate::error::{Error, Result};
use crate::host_config::HostConfig;
use crate::networks::EndpointConfig;
use crate::wire::{Given, Params, Shared, refuse_rest};
use crate::{Engine, live};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Request {
    #[serde(flatten)]
    config: Config,
    host_config: JsonMap,
    networking_config: Networking,
    #[serde(flatten)]
    rest: JsonMap,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Networking {
    endpoints_config: BTreeMap<String, EndpointConfig>,
}

pub(crate) async fn create(
    State(engine): Shared,
    params: Params,
    Given(request): Given<Request>,
) -> Result<(StatusCode, Json<Value>)> {
    let Request { mut config, host_config, networking_config, rest } = request;
    refuse_rest("", &rest)?;
    engine.check_platform(params.get("platform"))?;
    let host = HostConfig::deserialize(&host_config)
        .map_err(|error| Error::invalid(format!("HostConfig: {error}")))?;
    let limits = host.main(config.tty)?;
    let mode = if config.network_disabled { "none" } else { &host.network_mode };
    let (networks, allow_internet_access) =
        engine.networks_for(mode, networking_config.endpoints_config).await?;
    let mut mounts =
        host.binds.iter().map(|it| Mount::from_text(it)).collect::<Result<Vec<_>>>()?;
    mounts.extend(host.mounts.iter().map(Mount::from_fields).collect::<Result<Vec<_>>>()?);
    let mut settings = Settings { config: config.clone(), host_config: host_config.into(), mounts };
    live::wishes(&settings)?;

    // Only now, since a client that is told of a missing image pulls it.
    let image = engine.client.image(&config.image).await?;
    config.inherit(image.config.into());
    given(&config.stop_signal).map(|signal| config::signal(&signal)).transpose()?;
    let mut main = Main {
        command: config.command(),
        hostname: given(&config.hostname),
        stdin: config.open_stdin,
        health: config.health_check()?,
        ..limits
    };
    settings.config = config;
    let volumes = engine.place_mounts(&mut settings, &mut main).await?;
    let (config, options) = (&settings.config, &engine.options);
    main.folders.extend(given(&config.working_dir));
    let usual_memory = options.memory_mib.filter(|_| main.memory_bytes.is_none());
    let container = NewContainer {
        name: params.get("name").map(|name| name.trim_start_matches('/').into()),
        image_id: image.image_id,
        user: given(&config.user),
        workdir: given(&config.working_dir),
        auto_remove: host.auto_remove,
        annotation: json!(settings).to_string(),
        main,
    };
    let new = NewSandbox {
        image: Some(config.image.clone()),
        metadata: Some(config.labels.clone().into_iter().chain(engine.group_label()).collect()),
        env_vars: Some(config.env()),
        cpu_count: host.cpus().or(options.cpus),
        memory_mb: usual_memory.max(host.reserved_mib()),
        disk_size_mb: host.disk_mib()?.or(options.disk_mib),
        allow_internet_access,
        volume_mounts: Some(volumes),
        networks: Some(networks),
        container: Some(container),
        ..NewSandbox::default()
    };
    let id = engine.client.create(&new).await?.sandbox_id;
    engine.events.note_created(&id, &new);
    Ok((StatusCode::CREATED, Json(json!({"Id": id, "Warnings": []}))))
}

impl Engine {
    /// Gives the main process its part of the mounts, and returns the volumes, which it makes.
    async fn place_mounts(
        &self,
        settings: &mut Settings,
        main: &mut Main,
    ) -> Result<Vec<VolumeMount>> {
        let Settings { config, mounts, .. } = settings;
        let is_at = |mount: &Mount, path: &str| {
            mount.destination.trim_end_matches('/') == path.trim_end_matches('/')
        };
        for path in config.volumes.keys().filter(|path| path.starts_with('/')) {
            if !mounts.iter().any(|mount| is_at(mount, path)) {
                mounts.push(Mount::new(Kind::Volume, "", path, true));
            }
        }
        // One that is inside another comes after it.
        mounts.sort_by_key(|mount| mount.destination.len());
        let mut volumes = Vec::new();
        for (index, mount) in mounts.iter().enumerate() {
            let (name, path) = (mount.name.clone(), mount.destination.clone());
            if mounts[..index].iter().any(|other| is_at(other, &path)) {
                return Err(Error::invalid(format!("Duplicate mount point: {path}")));
            }
            let is_written_twice =
                |it: &Mount| it.name == name && (it.is_writable || mount.is_writable);
            if !name.is_empty() && mounts[..index].iter().any(is_written_twice) {
                let what = format_args!("the volume {name:.128} at two paths");
                return Err(Error::refused(what, "unless both are read-only"));
            }
            // Binds are mounted last.
            let covers = |it: &&Mount| {
                it.r#type == Kind::Bind && std::path::Path::new(&path).starts_with(&it.destination)
            };
            if let Some(outer) =
                mounts[..index].iter().find(covers).filter(|_| mount.r#type != Kind::Bind)
            {
                return Err(Error::refused(
                    format_args!("a mount at {path}, inside the bind at {}", outer.destination),
                    "",
                ));
            }
            match mount.r#type {
                Kind::Bind => main.binds.push(path),
                Kind::Tmpfs => drop(main.tmpfs.insert(path, mount.mode.clone())),
                Kind::Volume if name.is_empty() => main.folders.push(path),
                Kind::Volume => {
                    volumes.push(VolumeMount { name, path, read_only: !mount.is_writable });
                }
            }
        }
        // Only now, so that a refused mount leaves no volume behind.
        for volume in &volumes {
            self.ensure_volume(&volume.name, Default::default()).await?;
        }
        Ok(volumes)
    }
}
