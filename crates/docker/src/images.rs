//! The key's images.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use coppice_client::SandboxFilter;
use coppice_oci::credentials::IDENTITY_TOKEN;
use coppice_oci::reference::full_name;
use coppice_protocol::images::{Commit, Image, PullImage, TagImage, template_id};
use coppice_protocol::templates::Credentials;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Engine;
use crate::build::Order;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::routes::no_route;
use crate::wire::{Given, Params, Shared, parse_json, progress};

/// The instructions that a commit can apply.
const CHANGES: &str =
    "CMD ENTRYPOINT ENV EXPOSE HEALTHCHECK LABEL ONBUILD STOPSIGNAL USER VOLUME WORKDIR";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Login {
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Password")]
    password: String,
    #[serde(alias = "IdentityToken")]
    identitytoken: String,
}

impl Login {
    pub(crate) fn credentials(&self) -> Option<Credentials> {
        let (username, password) = match &*self.identitytoken {
            "" => (&*self.username, &*self.password),
            token => (IDENTITY_TOKEN, token),
        };
        (!username.is_empty())
            .then(|| Credentials { username: username.into(), password: password.into() })
    }
}

/// The JSON in a header that holds logins.
pub(crate) fn decoded<T: DeserializeOwned + Default>(headers: &HeaderMap, name: &str) -> Result<T> {
    let text = headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok();
    // The parser's own message could quote a secret.
    bytes
        .and_then(|bytes| parse_json(&bytes).ok())
        .ok_or_else(|| Error::invalid(format!("the header {name} is malformed")))
}

/// A full name, as Docker shows it.
pub(crate) fn familiar(name: &str) -> &str {
    let short = name.strip_prefix("docker.io/").unwrap_or(name);
    short
        .strip_prefix("library/")
        .filter(|rest| short != name && !rest.contains('/'))
        .unwrap_or(short)
}

/// The name in a query's `repository` and `tag`, which may be a digest.
fn name_in(params: &Params, repository: &str) -> Option<String> {
    let name = params.get(repository)?;
    let Some(tag) = params.get("tag") else { return Some(name.into()) };
    let name = name.split('@').next().unwrap_or(name);
    let bare = name
        .rsplit_once(':')
        .filter(|(_, last)| !last.contains('/'))
        .map_or(name, |(bare, _)| bare);
    Some(format!("{bare}{}{tag}", if tag.contains(':') { '@' } else { ':' }))
}

fn tags(image: &Image) -> Vec<&str> {
    image.names.iter().filter(|name| !name.contains('@')).map(|name| familiar(name)).collect()
}

fn digests(image: &Image) -> Vec<&str> {
    image.digests.iter().map(|name| familiar(name)).collect()
}

pub(crate) async fn pull(
    State(engine): Shared,
    params: Params,
    headers: HeaderMap,
) -> Result<Response> {
    let image = name_in(&params, "fromImage")
        .ok_or_else(|| Error::refused("importing an image", "build it from `scratch`"))?;
    engine.check_platform(params.get("platform"))?;
    let credentials = decoded::<Login>(&headers, "x-registry-auth")?.credentials();
    progress(|lines| async move {
        let before = engine.client.image(&image).await.ok().map(|known| known.image_id);
        let report = |step: &str, current, total| {
            let _ = lines.send(json!({"status": "Converting", "id": step, "progressDetail": {"current": current, "total": total}}));
        };
        let name = full_name(&image).unwrap_or(image.clone());
        let (asked, name) = (PullImage { image, credentials }, familiar(&name));
        let pulled = engine.client.pull_image(&asked, report).await.map_err(|error| match Error::from(error) {
            // docker-py knows a missing image by these words.
            error if error.is_not_found() => Error::new(404, format!("No such image: {name}: {error}")),
            error => error,
        })?;
        engine.events.emit_named("image", "pull", name, name);
        let outcome = if before == Some(pulled.image_id) { "Image is up to date" } else { "Downloaded newer image" };
        let digest = pulled.digests.first().and_then(|it| Some(format!("Digest: {}", it.split_once('@')?.1)));
        for status in digest.into_iter().chain([format!("Status: {outcome} for {name}")]) {
            let _ = lines.send(json!({"status": status}));
        }
        Ok(())
    })
    .await
}

pub(crate) async fn list(State(engine): Shared, params: Params) -> Result<Json<Vec<Value>>> {
    let filters = Filters::parse(&params, &["reference", "dangling"])?;
    let glob = |pattern: &str| {
        globset::GlobBuilder::new(pattern)
            .literal_separator(true)
            .build()
            .map(|it| it.compile_matcher())
    };
    let patterns =
        filters.values("reference").iter().map(String::as_str).chain(params.get("filter"));
    let patterns = patterns
        .map(|it| glob(familiar(it)))
        .collect::<Result<Vec<_>, _>>()
        .map_err(|error| Error::invalid(error.to_string()))?;
    let matches = |name: &&str| {
        let repository = name.rsplit_once(':').map_or(*name, |(repository, _)| repository);
        patterns.is_empty()
            || patterns.iter().any(|it| it.is_match(name) || it.is_match(repository))
    };
    let mut images = engine.client.images().await?;
    images.sort_by_key(|image| std::cmp::Reverse(image.created_at));
    let summary = |image: &Image| {
        let (labels, tags) = (
            &image.config.details.labels,
            tags(image).into_iter().filter(matches).collect::<Vec<_>>(),
        );
        let is_wanted = filters.allows_labels(labels)
            && filters.flag("dangling").is_none_or(|it| it == image.names.is_empty())
            && (patterns.is_empty() || !tags.is_empty());
        is_wanted.then(|| {
            json!({
                "Id": image.image_id,
                "ParentId": "",
                "RepoTags": tags,
                "RepoDigests": digests(image),
                "Created": image.created_at.as_second(),
                "Size": image.bytes,
                "SharedSize": -1,
                "Containers": -1,
                "Labels": labels,
            })
        })
    };
    Ok(Json(images.iter().filter_map(summary).collect()))
}

/// A name may have slashes, so what is asked of it is told by the method and the path's end.
pub(crate) async fn by_name(
    State(engine): Shared,
    Path(rest): Path<String>,
    method: Method,
    uri: Uri,
    params: Params,
) -> Result<Response> {
    match (&method, rest.rsplit_once('/')) {
        (&Method::DELETE, _) => {
            Ok(Json(engine.remove_image(&rest, params.flag("force")).await?).into_response())
        }
        (&Method::GET, Some((name, "json"))) => {
            Ok(Json(engine.describe(&engine.client.image(name).await?)).into_response())
        }
        (&Method::POST, Some((image, "tag"))) => {
            let name = name_in(&params, "repo").ok_or_else(|| Error::invalid("repo is missing"))?;
            let tagged = engine
                .client
                .tag_image(&TagImage { image: image.into(), name: name.clone() })
                .await?;
            engine.events.emit_named("image", "tag", &tagged.image_id, &name);
            Ok(StatusCode::CREATED.into_response())
        }
        _ => Err(no_route(&method, &uri)),
    }
}

impl Engine {
    fn describe(&self, image: &Image) -> Value {
        json!({
            "Id": image.image_id,
            "RepoTags": tags(image),
            "RepoDigests": digests(image),
            "Parent": "",
            "Created": image.created_at,
            "Config": Config::from(image.config.clone()),
            "Architecture": self.node.architecture,
            "Os": "linux",
            "Size": image.bytes,
            "RootFS": {"Type": "layers", "Layers": []},
            "Metadata": {},
        })
    }

    /// A container that was made from it.
    async fn user_of(&self, image: &Image) -> Result<Option<String>> {
        let filter = SandboxFilter {
            template: Some(template_id(&image.image_id)),
            containers: true,
            ..Default::default()
        };
        Ok(self.client.sandboxes(&filter).await?.pop().map(|sandbox| sandbox.sandbox_id))
    }

    async fn remove_image(&self, reference: &str, force: bool) -> Result<Vec<Value>> {
        let image = self.client.image(reference).await?;
        let name = full_name(reference).ok().filter(|name| image.names.contains(name));
        let is_last = name.is_none() || image.names.len() == 1;
        let conflict = |why: String| {
            Error::conflict(format!(
                "conflict: unable to delete {reference} (must be forced) - {why}"
            ))
        };
        if !force && name.is_none() && image.names.len() > 1 {
            return Err(conflict("image is referenced in multiple repositories".into()));
        } else if !force
            && is_last
            && let Some(container) = self.user_of(&image).await?
        {
            return Err(conflict(format!("container {container} is using it")));
        }
        self.client.remove_image(name.as_ref().unwrap_or(&image.image_id)).await?;
        let mut steps = Vec::new();
        for gone in image.names.iter().filter(|own| name.as_ref().is_none_or(|name| name == *own)) {
            self.events.emit_named("image", "untag", &image.image_id, familiar(gone));
            steps.push(json!({"Untagged": familiar(gone)}));
        }
        if is_last {
            self.events.emit_named("image", "delete", &image.image_id, &image.image_id);
            steps.push(json!({"Deleted": image.image_id}));
        }
        Ok(steps)
    }

    /// The changes are a Dockerfile's instructions, so a build makes them.
    async fn amend(
        self: &Arc<Self>,
        image: &Image,
        changes: &[&str],
        names: Vec<String>,
    ) -> Result<String> {
        let text = format!("FROM {}\n{}", image.image_id, changes.join("\n"));
        let built = self.build(Order::new(text, names), None, BTreeMap::new(), |_| {}).await;
        // If the changes came to nothing, it is the very same image.
        if !built.as_ref().is_ok_and(|id| *id == image.image_id) && image.names.is_empty() {
            self.client.remove_image(&image.image_id).await?;
        }
        built
    }
}

pub(crate) async fn prune(State(engine): Shared, params: Params) -> Result<Json<Value>> {
    let (filters, mut steps) = (Filters::parse(&params, &["dangling", "until"])?, Vec::new());
    for image in engine.client.images().await? {
        let is_wanted = image.names.is_empty() || filters.flag("dangling") == Some(false);
        if is_wanted
            && filters.allows_pruning(&image.config.details.labels, image.created_at)
            && engine.user_of(&image).await?.is_none()
        {
            steps.extend(engine.remove_image(&image.image_id, true).await?);
        }
    }
    Ok(Json(json!({"ImagesDeleted": steps, "SpaceReclaimed": 0})))
}

pub(crate) async fn commit(
    State(engine): Shared,
    params: Params,
    Given(mut config): Given<Config>,
) -> Result<(StatusCode, Json<Value>)> {
    if let Some(field) = ["author", "comment"].into_iter().find(|field| params.get(field).is_some())
    {
        return Err(Error::refused(
            format_args!("a commit's {field}"),
            "put it in a label, with --change",
        ));
    }
    let container = engine.find(params.get("container").unwrap_or_default()).await?;
    config.inherit(container.settings().config);
    let (name, changes) = (name_in(&params, "repo"), params.all("changes").collect::<Vec<_>>());
    let mut words =
        changes.iter().flat_map(|it| it.lines()).filter_map(|it| it.split_whitespace().next());
    if let Some(word) =
        words.find(|word| !CHANGES.split(' ').any(|it| it.eq_ignore_ascii_case(word)))
    {
        return Err(Error::invalid(format!("{word:.64} is not a valid change command")));
    }
    let commit =
        Commit { name: name.clone().filter(|_| changes.is_empty()), config: config.into() };
    let image = engine.client.commit(container.id(), &commit).await?;
    let id = if changes.is_empty() {
        image.image_id
    } else {
        engine.amend(&image, &changes, Vec::from_iter(name)).await?
    };
    engine.events.note(&container, "commit", [("imageID", id.clone())]);
    Ok((StatusCode::CREATED, Json(json!({"Id": id}))))
}
