//! A sandbox that is a container, and how to find and reach one.

use std::sync::Arc;

use coppice_client::Envd;
use coppice_protocol::api::{Connect, NewContainer, PauseMode, SandboxInfo, State, VolumeMount};
use coppice_protocol::container::{Phase, Status};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Engine;
use crate::binds::Mount;
use crate::config::Config;
use crate::error::{Error, Result};

const ID_LEN: usize = 21;

#[derive(Clone)]
pub(crate) struct Container {
    pub(crate) info: SandboxInfo,
    pub(crate) config: Arc<NewContainer>,
    pub(crate) volumes: Vec<VolumeMount>,
    pub(crate) status: Status,
}

/// What a container was created with, in Docker's terms. The node stores it as its annotation.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    pub(crate) config: Config,
    pub(crate) host_config: Value,
    pub(crate) mounts: Vec<Mount>,
}

impl Container {
    pub(crate) fn new(mut info: SandboxInfo) -> Option<Self> {
        let own = info.container.take()?;
        Some(Self { info, config: own.config, volumes: own.volumes, status: own.status })
    }

    pub(crate) fn id(&self) -> &str {
        &self.info.sandbox_id
    }

    pub(crate) fn name(&self) -> &str {
        self.config.name.as_deref().unwrap_or(self.id())
    }

    /// As it was named at the create.
    pub(crate) fn image(&self) -> &str {
        self.info.alias.as_deref().unwrap_or(&self.config.image_id)
    }

    pub(crate) fn settings(&self) -> Settings {
        serde_json::from_str(&self.config.annotation).unwrap_or_default()
    }

    /// A sandbox that was paused with its processes is a paused container too.
    pub(crate) fn phase(&self) -> Phase {
        if self.status.is_alive() && !self.has_vm() { Phase::Paused } else { self.status.phase }
    }

    /// Hibernation does not count, since any request wakes it.
    pub(crate) fn has_vm(&self) -> bool {
        self.info.state == State::Running
    }

    pub(crate) fn has_processes(&self) -> bool {
        self.status.is_alive() && self.has_vm()
    }

    pub(crate) fn ensure_running(&self) -> Result<()> {
        let state = match self.phase() {
            Phase::Running => return Ok(()),
            Phase::Paused => "is paused, unpause the container first",
            Phase::Restarting => "is restarting, wait until the container is running",
            Phase::Created | Phase::Exited => "is not running",
        };
        Err(Error::conflict(format!("container {} {state}", self.id())))
    }
}

pub(crate) fn missing(name: &str) -> Error {
    Error::new(404, format!("No such container: {name:.300}"))
}

impl Engine {
    /// By its ID, its name or the start of its ID.
    pub(crate) async fn find(&self, name: &str) -> Result<Container> {
        let name = name.trim_start_matches('/');
        let is_id = name.len() == ID_LEN
            && name.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit());
        let by_id = if is_id { Some(self.client.sandbox(name).await) } else { None };
        let found = match by_id {
            // It says why, if the sandbox was lost.
            Some(Err(error)) if error.is_not_found() => {
                self.client.container(name).await.map_err(|_| {
                    Error::new(404, format!("{}: {}", missing(name), Error::from(error)))
                })?
            }
            Some(found) => found?,
            None if matches!(name, "" | "." | "..") => return Err(missing(name)),
            None => self.client.container(name).await?,
        };
        Container::new(found).ok_or_else(|| missing(name))
    }

    /// A request to it wakes a container that is hibernated or stopped.
    pub(crate) fn envd(&self, container: &Container) -> Result<Envd> {
        Ok(self.client.envd(
            container.id(),
            container.info.envd_access_token.as_deref().unwrap_or_default(),
        )?)
    }

    /// Gives a container a VM and its volumes, waiting for the node to have room.
    pub(crate) async fn enter(&self, container: &Container) -> Result<Envd> {
        if !container.has_vm() || !container.status.is_alive() && !container.volumes.is_empty() {
            self.client.connect(container.id(), &Connect::default()).await?;
        }
        self.envd(container)
    }

    /// The same for reading. It leaves a stopped container's volumes to others.
    pub(crate) async fn visit(&self, container: &Container) -> Result<Envd> {
        match container.info.pause_mode {
            Some(PauseMode::Full) if container.status.is_alive() => Err(Error::conflict(format!(
                "container {} was paused as a sandbox, unpause the container first",
                container.id()
            ))),
            Some(PauseMode::Full) => self.enter(container).await,
            _ if container.volumes.is_empty() => self.enter(container).await,
            _ => self.envd(container),
        }
    }
}
