//! Builds, which the node's own builder runs. This has the classic route, and `buildkit` the other.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use coppice_client::Client;
use coppice_oci::digest::{Digest, Hashing};
use coppice_oci::reference::{Reference, canonical};
use coppice_protocol::builds::{AsImage, BuildLog, Dockerfile, NewBuild, Reserved, StartBuild};
use coppice_recipe::{Archive, Recipe};
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio_util::io::StreamReader;

use crate::error::{Error, Result};
use crate::images::{Login, decoded};
use crate::wire::{Params, Shared, progress};
use crate::{Engine, binds};

/// The node's limit.
const MAX_DOCKERFILE: u64 = 2 << 20;

pub(crate) struct Order {
    pub(crate) file: Dockerfile,
    pub(crate) image: AsImage,
    pub(crate) uses_cache: bool,
}

impl Order {
    pub(crate) fn new(text: String, names: Vec<String>) -> Self {
        let file = Dockerfile { text, no_start: true, ..Dockerfile::default() };
        Self { file, image: AsImage { names, ..AsImage::default() }, uses_cache: true }
    }
}

/// Cancels a build that is dropped before its end, as when its client has gone.
struct Running(Client, Option<Reserved>);

impl Drop for Running {
    fn drop(&mut self) {
        if let (client, Some(build)) = (self.0.clone(), self.1.take()) {
            tokio::spawn(async move { client.cancel_build(&build).await });
        }
    }
}

/// The text of the first of these files that a tar has.
pub(crate) async fn text_in(tar: &File, names: Vec<String>) -> Result<Option<String>> {
    let tar = tar.try_clone()?;
    let read = move || {
        let archive = Archive::open(tar, &std::env::temp_dir())?;
        names.iter().find_map(|name| archive.text(name, MAX_DOCKERFILE).transpose()).transpose()
    };
    spawn_blocking(read)
        .await?
        .map_err(|error| Error::invalid(format!("cannot read the build's files: {error}")))
}

/// The names that a Dockerfile may have, if it is asked for by this one.
pub(crate) fn dockerfile_names(asked: Option<&str>) -> Vec<String> {
    match asked {
        None | Some("Dockerfile") => vec!["Dockerfile".into(), "dockerfile".into()],
        Some(name) => vec![name.into()],
    }
}

pub(crate) async fn dockerfile_in(tar: &File, asked: Option<&str>) -> Result<String> {
    let missing = || {
        Error::invalid(format!(
            "Cannot locate specified Dockerfile: {}",
            asked.unwrap_or("Dockerfile")
        ))
    };
    text_in(tar, dockerfile_names(asked)).await?.ok_or_else(missing)
}

impl Engine {
    /// Returns the image's ID. `logins` are by registry, and come before those in the user's own
    /// Docker configuration.
    pub(crate) async fn build(
        self: &Arc<Self>,
        Order { mut file, image, uses_cache }: Order,
        context: Option<File>,
        logins: BTreeMap<String, Login>,
        show: impl FnMut(&BuildLog),
    ) -> Result<String> {
        // The node has the last word on the file, since it may have another architecture.
        let recipe = Recipe::from_dockerfile(&file.text, file.args.clone(), file.target.as_deref());
        for name in recipe.iter().flat_map(Recipe::images).cloned().collect::<Vec<_>>() {
            let Ok(reference) = Reference::parse(&name) else { continue };
            let is_its = |(key, _): &(&String, _)| {
                key.rsplit("://").take(1).any(|it| {
                    it.split('/').next().map(canonical).as_ref() == Some(&reference.registry)
                })
            };
            let (given, own) = (
                logins.iter().find(is_its).and_then(|(_, login)| login.credentials()),
                name.clone(),
            );
            let stored =
                spawn_blocking(move || coppice_oci::credentials::login(&own).ok().flatten());
            file.logins.extend(given.or(stored.await?).map(|login| (name, login)));
        }
        // Builds of one name take turns, so that the later ones find the steps of the first.
        let name = Some(format!(
            "docker-{:.32}",
            Digest::of(json!([image.names, file.text]).to_string()).hex()
        ));
        let options = &self.options;
        let new = NewBuild {
            name,
            cpu_count: options.cpus,
            memory_mb: options.memory_mib,
            min_free_disk_mb: options.disk_mib,
            ..NewBuild::default()
        };
        let build = self.client.reserve_build(&new).await?;
        let mut running = Running(self.client.clone(), Some(build.clone()));
        if let Some(tar) = context {
            file.context = Some(self.send_context(&build, tar).await?);
        }
        let (names, force) = (image.names.clone(), Some(!uses_cache));
        let dockerfile = Some(Dockerfile { image: Some(image), ..file });
        self.client
            .start_build(&build, &StartBuild { dockerfile, force, ..StartBuild::default() })
            .await?;
        let ended = self.client.follow_build(&build, show).await?;
        running.1 = None;
        let why = ended.reason.map(|reason| reason.message).unwrap_or_default();
        let id = ended.image_id.ok_or_else(|| Error::new(500, why))?;
        names.iter().for_each(|name| self.events.emit_named("image", "tag", &id, name));
        Ok(id)
    }

    /// Uploads it unless the node has it, and returns its hash.
    async fn send_context(&self, build: &Reserved, mut tar: File) -> Result<String> {
        let hash = move || {
            tar.rewind()?;
            let hash = Hashing::new(&tar).finish()?.hex();
            tar.rewind().map(|()| (tar, hash))
        };
        let (tar, hash) = spawn_blocking(hash).await??;
        let link = self.client.upload_link(build, &hash).await?;
        if !link.present {
            self.client.upload(&link, binds::upload(tar)).await?;
        }
        Ok(hash)
    }
}

/// Refuses what a build asks for and would not get.
fn check(params: &Params) -> Result<()> {
    // A build leaves no container to remove, and uses every step that the key has cached.
    const KNOWN: &str =
        "dockerfile t q nocache pull buildargs labels target platform rm forcerm cachefrom";
    let is_harmless = |(name, value): &&(String, String)| {
        KNOWN.split(' ').any(|known| known == name)
            || ["0", "null", "[]", "{}", "default", "false", "False"].contains(&&**value)
            || [("version", "1"), ("networkmode", "bridge"), ("networkmode", "host")]
                .contains(&(name, value))
    };
    match params.0.iter().find(|pair| !is_harmless(pair)) {
        Some((name, value)) => {
            Err(Error::refused(format_args!("a build with {name:.64}={value:.100}"), ""))
        }
        None => Ok(()),
    }
}

pub(crate) async fn classic(
    State(engine): Shared,
    params: Params,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    // All of it is read first, or a client that is still sending would not see a refusal.
    let mut context = tokio::fs::File::from(tempfile::tempfile()?);
    tokio::io::copy_buf(
        &mut StreamReader::new(body.into_data_stream().map_err(io::Error::other)),
        &mut context,
    )
    .await?;
    let context = context.into_std().await;
    check(&params)?;
    engine.check_platform(params.get("platform"))?;
    let names: Vec<_> = params.all("t").map(String::from).collect();
    let mut order =
        Order::new(dockerfile_in(&context, params.get("dockerfile")).await?, names.clone());
    (order.file.target, order.file.args) =
        (params.get("target").map(Into::into), params.json("buildargs")?);
    (order.image.labels, order.image.pull) = (params.json("labels")?, params.flag("pull"));
    order.uses_cache = !params.flag("nocache");
    let (logins, is_quiet) = (decoded(&headers, "x-registry-config")?, params.flag("q"));
    progress(|lines| async move {
        let say = |text: &str| drop(lines.send(json!({"stream": format!("{text}\n")})));
        let show = |entry: &BuildLog| {
            if !is_quiet {
                say(&entry.message);
            }
        };
        let id = engine.build(order, Some(context), logins, show).await?;
        if is_quiet {
            say(&id);
            return Ok(());
        }
        let _ = lines.send(json!({"aux": {"ID": id}}));
        say(&format!("Successfully built {:.12}", id.trim_start_matches("sha256:")));
        names.iter().for_each(|name| say(&format!("Successfully tagged {name}")));
        Ok(())
    })
    .await
}
