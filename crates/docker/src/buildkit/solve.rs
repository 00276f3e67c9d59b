//! From buildx's request to a build of the node's, and from that build's log to buildx's progress.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use coppice_oci::digest::Digest;
use coppice_protocol::api::StringMap;
use coppice_protocol::builds::BuildLog;
use coppice_protocol::paths::normalise;
use tokio::sync::mpsc;
use tonic::Status;

use super::Job;
use super::messages::{
    Exporter, FrontendRequest, SolveRequest, SolveResponse, StatusResponse, Time, Vertex, VertexLog,
};
use super::session::Session;
use crate::Engine;
use crate::build::{Order, dockerfile_in, dockerfile_names, text_in};
use crate::error::{Error, Result};

/// How the name of a context that came on the client's standard input starts.
const UPLOAD: &str = "http://buildkit-session/";
const SESSION_PATIENCE: Duration = Duration::from_secs(30);

/// Shows each of the builder's steps as one of BuildKit's.
struct Progress {
    updates: Option<mpsc::UnboundedSender<StatusResponse>>,
    reference: String,
    step: Option<(String, Vertex)>,
}

impl Progress {
    fn send(&self, steps: Option<Vertex>, logs: Option<VertexLog>) {
        let update = StatusResponse { steps: Vec::from_iter(steps), logs: Vec::from_iter(logs) };
        self.updates.iter().for_each(|updates| drop(updates.send(update.clone())));
    }

    fn begin(&mut self, step: &str, name: &str) {
        self.end("");
        let digest = Digest::of(format!("{} {step} {:?}", self.reference, Time::now())).into();
        let vertex =
            Vertex { digest, name: name.into(), started: Time::now(), ..Vertex::default() };
        self.send(Some(vertex.clone()), None);
        self.step = Some((step.into(), vertex));
    }

    fn end(&mut self, error: &str) {
        if let Some((_, vertex)) = self.step.take() {
            self.send(Some(Vertex { completed: Time::now(), error: error.into(), ..vertex }), None);
        }
    }

    fn show(&mut self, BuildLog { step, message, .. }: &BuildLog) {
        match &mut self.step {
            Some((current, vertex)) if current == step && message == "CACHED" => {
                vertex.is_cached = true
            }
            Some((current, vertex))
                if current == step && !(step == "base" && message.starts_with("FROM ")) =>
            {
                let log = VertexLog {
                    vertex: vertex.digest.clone(),
                    at: Time::now(),
                    stream: 1,
                    text: format!("{message}\n"),
                };
                self.send(None, Some(log));
            }
            _ => self.begin(step, message),
        }
    }
}

pub(super) async fn solve(
    engine: Arc<Engine>,
    job: Arc<Job>,
    request: SolveRequest,
) -> Result<SolveResponse, Status> {
    let updates = job.sender.lock().take();
    let mut progress = Progress { updates, reference: request.reference.clone(), step: None };
    let mut asked =
        FrontendRequest { frontend: request.frontend.clone(), options: request.options.clone() };
    if asked.frontend.is_empty() {
        let returned =
            job.returned.subscribe().wait_for(Option::is_some).await.map(|it| it.clone());
        returned.ok().flatten().transpose().map_err(Status::unknown)?;
        // buildx first asks for nothing, to learn the capabilities.
        let Some(through_gateway) = job.request.lock().take() else {
            return Ok(SolveResponse::default());
        };
        asked = through_gateway;
    }
    let built = build(&engine, request, asked, &mut progress).await;
    // Its later lines repeat the step's output, which has been shown.
    let why = built
        .as_ref()
        .err()
        .and_then(|error| error.message.lines().next())
        .unwrap_or_default()
        .to_owned();
    progress.end(&why);
    let (id, names) = built.map_err(|_| Status::unknown(why))?;
    let exported = [
        ("containerimage.digest", &id),
        ("containerimage.config.digest", &id),
        ("image.name", &names),
    ];
    Ok(SolveResponse {
        exported: exported.map(|(key, value)| (key.to_owned(), value.clone())).into(),
    })
}

/// Returns the image's ID and its names.
async fn build(
    engine: &Arc<Engine>,
    request: SolveRequest,
    FrontendRequest { frontend, options }: FrontendRequest,
    progress: &mut Progress,
) -> Result<(String, String)> {
    if frontend != "dockerfile.v0" {
        return Err(Error::refused(
            format_args!("the frontend `{frontend:.64}`"),
            "it builds Dockerfiles",
        ));
    }
    let names = names_of(&request)?;
    let mut order =
        Order::new(String::new(), names.split_terminator(',').map(Into::into).collect());
    options.iter().try_for_each(|(name, value)| apply(engine, &mut order, name, value))?;

    progress.begin("files", "[internal] load the Dockerfile and the context");
    let (session, filename) =
        (engine.session(&request.session).await?, options.get("filename").map(String::as_str));
    let tar;
    (order.file.text, tar) = match options.get("context").and_then(|it| it.strip_prefix(UPLOAD)) {
        Some(name) => {
            let tar = session.upload(name).await?;
            // A Dockerfile that is not in the tar comes in a folder.
            let own = match options.get("dockerfilekey") {
                Some(key) => {
                    session.folder(key, "followpaths", &dockerfile_names(filename)).await?
                }
                None => tar.try_clone()?,
            };
            (dockerfile_in(&own, filename).await?, tar)
        }
        None => read_folders(engine, &request, &options).await?,
    };
    order.file.secrets = secrets(&session, &order.file.text).await?;
    Ok((
        engine.build(order, Some(tar), BTreeMap::new(), |entry| progress.show(entry)).await?,
        names,
    ))
}

/// The Dockerfile, and the context as a tar.
async fn read_folders(
    engine: &Engine,
    request: &SolveRequest,
    options: &StringMap,
) -> Result<(String, File)> {
    // `docker buildx bake` serves a folder that several of its builds use from one session.
    let session_for = async |folder: &str| {
        engine
            .session(options.get(&format!("local-sessionid:{folder}")).unwrap_or(&request.session))
            .await
    };
    let folder_of =
        |role: &'static str| options.get(&format!("{role}key")).map_or(role, String::as_str);
    let (own, context, filename) = (
        folder_of("dockerfile"),
        folder_of("context"),
        options.get("filename").map(String::as_str),
    );
    let own_ignore = format!("{}.dockerignore", filename.unwrap_or("Dockerfile"));
    let wanted = [dockerfile_names(filename), vec![own_ignore.clone()]].concat();
    let tar = session_for(own).await?.folder(own, "followpaths", &wanted).await?;
    let text = dockerfile_in(&tar, filename).await?;
    let (session, usual_ignore) = (session_for(context).await?, vec![".dockerignore".to_owned()]);
    let ignore = match text_in(&tar, vec![own_ignore]).await? {
        None => {
            text_in(
                &session.folder(context, "followpaths", &usual_ignore).await?,
                usual_ignore.clone(),
            )
            .await?
        }
        own => own,
    };
    let tar =
        session.folder(context, "exclude-patterns", &patterns(&ignore.unwrap_or_default())).await?;
    Ok((text, tar))
}

impl Engine {
    /// The client opens it side by side with its calls.
    async fn session(&self, id: &str) -> Result<Session> {
        let mut sessions = self.builds.0.subscribe();
        let opened =
            tokio::time::timeout(SESSION_PATIENCE, sessions.wait_for(|all| all.contains_key(id)))
                .await;
        opened
            .ok()
            .and_then(|all| all.ok()?.get(id).cloned())
            .ok_or_else(|| Error::invalid("the client has no session"))
    }
}

/// With commas between them.
fn names_of(request: &SolveRequest) -> Result<String> {
    if let Some(cache) = request.cache.iter().flat_map(|cache| &cache.exports).next() {
        return Err(Error::refused(
            format_args!("exporting the cache as `{:.64}`", cache.kind),
            "",
        ));
    }
    let single = Exporter {
        kind: request.exporter.clone(),
        attributes: request.exporter_attributes.clone(),
    };
    let mut names = Vec::new();
    for Exporter { kind, attributes } in
        if request.exporters.is_empty() { vec![single] } else { request.exporters.clone() }
    {
        if !["", "moby", "image"].contains(&&*kind)
            || attributes.get("push").is_some_and(|it| it == "true")
        {
            return Err(Error::refused(
                format_args!("the output `{kind:.64}`, or pushing"),
                "a build makes one of the key's images",
            ));
        }
        names.extend(attributes.get("name").cloned());
    }
    Ok(names.join(","))
}

fn apply(engine: &Engine, order: &mut Order, name: &str, value: &str) -> Result<()> {
    match (name.split_once(':').unwrap_or((name, "")), value) {
        (("build-arg", key), _) => drop(order.file.args.insert(key.into(), value.into())),
        (("label", key), _) => drop(order.image.labels.insert(key.into(), value.into())),
        (("target", _), _) => order.file.target = crate::config::given(value),
        (("no-cache", _), _) => order.uses_cache = false,
        (("image-resolve-mode", _), _) => order.image.pull = value == "pull",
        (("platform", _), _) => engine.check_platform(Some(value))?,
        // Where its files are, notes for an attestation, and hints of where steps may be cached.
        (
            (
                "filename" | "dockerfilekey" | "contextkey" | "local-sessionid" | "vcs"
                | "frontend.caps",
                _,
            ),
            _,
        )
        | (("cache-from" | "cache-imports", _), _)
        | (("force-network-mode", _), "host")
        | (_, "") => {}
        (("context", ""), _) if value.starts_with(UPLOAD) => {}
        (("requestid", _), _) => return Err(Error::refused("--check and --call", "")),
        (("attest", _), _)
            if value.contains("disabled=true") || value.contains("inline-only=true") => {}
        _ => {
            return Err(Error::refused(
                format_args!("the build option {name:.64}={value:.100}"),
                "",
            ));
        }
    }
    Ok(())
}

/// The lines of a `.dockerignore`, as the client's matcher takes them.
fn patterns(text: &str) -> Vec<String> {
    let clean = |line: &str| {
        let (sign, path) = line.strip_prefix('!').map_or(("", line), |path| ("!", path.trim()));
        Some(normalise(path.as_ref()).display().to_string())
            .filter(|it| !it.is_empty())
            .map(|it| format!("{sign}{it}"))
    };
    text.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(clean).collect()
}

/// Those that a Dockerfile mounts and the client has, in base64. A client cannot be asked for a list.
async fn secrets(session: &Session, dockerfile: &str) -> Result<StringMap> {
    let mut secrets = StringMap::new();
    for word in dockerfile
        .split_whitespace()
        .filter(|word| word.starts_with("--mount=") && word.contains("type=secret"))
    {
        let fields = word["--mount=".len()..].replace(['"', '\''], "");
        let field = |names: &[&str]| {
            fields.split(',').filter_map(|it| it.split_once('=')).find(|it| names.contains(&it.0))
        };
        let target =
            field(&["target", "dst", "destination"]).and_then(|(_, path)| path.rsplit('/').next());
        let Some(id) = field(&["id"]).map(|(_, id)| id).or(target).map(str::to_owned) else {
            continue;
        };
        secrets.extend(
            session.secret(id.clone()).await?.map(|secret| (id, BASE64_STANDARD.encode(secret))),
        );
    }
    Ok(secrets)
}
