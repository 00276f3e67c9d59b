//! Named volumes, which are the key's own.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use coppice_protocol::api::{JsonMap, StringMap};
use coppice_protocol::volumes::{NewVolume, Volume};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Engine;
use crate::container::Container;
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::wire::{Given, Params, Shared, random_id, refuse_rest};

fn view(volume: &Volume) -> Value {
    json!({"Name": volume.name, "Driver": "local", "Scope": "local", "Mountpoint": "", "Labels": volume.metadata, "Options": {}})
}

fn user_of<'a>(volume: &Volume, containers: &'a [Container]) -> Option<&'a Container> {
    containers.iter().find(|container| container.volumes.iter().any(|own| own.name == volume.name))
}

impl Engine {
    async fn volume(&self, name: &str) -> Result<Volume> {
        let found = self.client.volumes().await?.into_iter().find(|volume| volume.name == name);
        found.ok_or_else(|| Error::new(404, format!("get {name:.128}: no such volume")))
    }

    /// Makes it unless it is there.
    pub(crate) async fn ensure_volume(&self, name: &str, metadata: StringMap) -> Result<Volume> {
        match self
            .client
            .create_volume(&NewVolume {
                name: name.into(),
                size_mb: self.options.disk_mib,
                metadata,
            })
            .await
        {
            Err(error) if error.status() == Some(409) => self.volume(name).await,
            made => Ok(made.inspect(|_| self.events.emit_named("volume", "create", name, name))?),
        }
    }

    async fn remove_volume(&self, volume: &Volume) -> Result<()> {
        self.client.remove_volume(&volume.volume_id).await?;
        self.events.emit_named("volume", "destroy", &volume.name, &volume.name);
        Ok(())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Create {
    name: String,
    labels: StringMap,
    #[serde(flatten)]
    rest: JsonMap,
}

pub(crate) async fn create(
    State(engine): Shared,
    Given(request): Given<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let Create { name, labels, mut rest } = request;
    rest.retain(|field, value| field != "Driver" || value != "local");
    refuse_rest("a volume's ", &rest)?;
    let name = if name.is_empty() { random_id()? } else { name };
    Ok((StatusCode::CREATED, Json(view(&engine.ensure_volume(&name, labels).await?))))
}

pub(crate) async fn list(State(engine): Shared, params: Params) -> Result<Json<Value>> {
    let filters = Filters::parse(&params, &["name", "driver", "dangling"])?;
    let mut volumes = engine.client.volumes().await?;
    volumes.retain(|it| {
        filters.allows_labels(&it.metadata)
            && filters.allows_name(&it.name)
            && filters.any("driver", |it| it == "local")
    });
    if let Some(is_dangling) = filters.flag("dangling") {
        let containers = engine.containers(StringMap::new()).await?;
        volumes.retain(|volume| user_of(volume, &containers).is_none() == is_dangling);
    }
    Ok(Json(json!({"Volumes": volumes.iter().map(view).collect::<Vec<_>>(), "Warnings": []})))
}

pub(crate) async fn inspect(
    State(engine): Shared,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(view(&engine.volume(&name).await?)))
}

pub(crate) async fn remove(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<StatusCode> {
    let volume = match engine.volume(&name).await {
        Err(error) if error.is_not_found() && params.flag("force") => {
            return Ok(StatusCode::NO_CONTENT);
        }
        found => found?,
    };
    if let Some(container) = user_of(&volume, &engine.containers(StringMap::new()).await?) {
        return Err(Error::conflict(format!(
            "remove {name}: volume is in use - [{}]",
            container.id()
        )));
    }
    engine.remove_volume(&volume).await.map(|()| StatusCode::NO_CONTENT)
}

/// Anonymous volumes go with their containers, so there is something to do only with `all`.
pub(crate) async fn prune(State(engine): Shared, params: Params) -> Result<Json<Value>> {
    let (filters, containers) =
        (Filters::parse(&params, &["all"])?, engine.containers(StringMap::new()).await?);
    let mut volumes = engine.client.volumes().await?;
    volumes.retain(|it| {
        filters.flag("all") == Some(true)
            && filters.allows_labels(&it.metadata)
            && user_of(it, &containers).is_none()
    });
    for volume in &volumes {
        engine.remove_volume(volume).await?;
    }
    Ok(Json(
        json!({"VolumesDeleted": volumes.iter().map(|it| &it.name).collect::<Vec<_>>(), "SpaceReclaimed": 0}),
    ))
}
