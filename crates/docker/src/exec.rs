//! Execs. Each is one of envd's commands, and is known only to the front end that made it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use coppice_client::{Command, Envd, Process, ProcessEvent};
use coppice_protocol::api::JsonMap;
use coppice_protocol::container::{Phase, Status};
use coppice_protocol::envd::process::{self, Size};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::container::Container;
use crate::detach::DetachKeys;
use crate::error::{Error, Result};
use crate::hijack::{Reader, Writer, feed, hijack, upgrade_of};
use crate::watch::patiently;
use crate::wire::{Given, Params, Shared, random_id, read_json, refuse_rest};
use crate::{Engine, attach, config};

/// How long one that does not run is remembered.
const KEPT: Duration = Duration::from_secs(3600);
/// The exit code when Coppice has failed, and not the program.
const OWN_FAILURE: i32 = 125;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Config {
    #[serde(deserialize_with = "config::words")]
    cmd: Option<Vec<String>>,
    env: Vec<String>,
    user: String,
    working_dir: String,
    privileged: bool,
    tty: bool,
    console_size: (u16, u16),
    attach_stdin: bool,
    attach_stdout: bool,
    attach_stderr: bool,
    #[serde(alias = "detachKeys")]
    detach_keys: String,
    #[serde(flatten)]
    rest: JsonMap,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Start {
    detach: bool,
    tty: bool,
    console_size: Option<(u16, u16)>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    is_started: bool,
    /// As the container's processes see it.
    pid: Option<u32>,
    exit_code: Option<i32>,
}

struct Exec {
    id: String,
    container: Container,
    config: Config,
    keys: Option<DetachKeys>,
    progress: watch::Sender<Progress>,
    changed_at: Mutex<Instant>,
}

impl Exec {
    fn is_running(&self) -> bool {
        let progress = *self.progress.borrow();
        progress.is_started && progress.exit_code.is_none()
    }

    fn words(&self) -> &[String] {
        self.config.cmd.as_deref().unwrap_or_default()
    }
}

#[derive(Default)]
pub(crate) struct Execs(Mutex<HashMap<String, Arc<Exec>>>);

impl Execs {
    fn add(&self, exec: Arc<Exec>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|_, exec| exec.is_running() || exec.changed_at.lock().elapsed() < KEPT);
        }
        all.insert(exec.id.clone(), exec);
    }

    fn get(&self, id: &str) -> Result<Arc<Exec>> {
        self.0
            .lock()
            .get(id)
            .cloned()
            .ok_or_else(|| Error::new(404, format!("No such exec instance: {id:.64}")))
    }

    pub(crate) fn running_in(&self, container: &str) -> Option<Vec<String>> {
        let all = self.0.lock();
        let running =
            all.values().filter(|exec| exec.container.id() == container && exec.is_running());
        Some(running.map(|exec| exec.id.clone()).collect()).filter(|ids: &Vec<_>| !ids.is_empty())
    }
}

pub(crate) async fn create(
    State(engine): Shared,
    Path(name): Path<String>,
    Given(mut config): Given<Config>,
) -> Result<(StatusCode, Json<Value>)> {
    // The path has the first, and the start the second.
    config.rest.retain(|field, _| !["Container", "Detach"].contains(&&**field));
    refuse_rest("", &config.rest)?;
    if config.cmd.as_ref().is_none_or(Vec::is_empty) {
        return Err(Error::invalid("No exec command specified"));
    }
    let keys = Some(DetachKeys::parse(Some(&config.detach_keys))?).filter(|_| config.tty);
    // envd refuses the start if this is out of date.
    let known = engine.live(&name).map(|live| live.container.lock().clone());
    let container = match known.filter(|container| container.phase() == Phase::Running) {
        Some(container) => container,
        None => engine.find(&name).await?,
    };
    container.ensure_running()?;
    let (id, progress) = (random_id()?, watch::Sender::default());
    let exec = Arc::new(Exec {
        id: id.clone(),
        container,
        config,
        keys,
        progress,
        changed_at: Instant::now().into(),
    });
    engine.note_exec(&exec, "exec_create");
    engine.execs.add(exec);
    Ok((StatusCode::CREATED, Json(json!({"Id": id}))))
}

pub(crate) async fn start(
    State(engine): Shared,
    Path(id): Path<String>,
    mut request: Request,
) -> Result<Response> {
    let (exec, upgrade) = (engine.execs.get(&id)?, upgrade_of(&mut request));
    let start: Start = read_json(request.into_body()).await?;
    if !exec
        .progress
        .send_if_modified(|progress| !std::mem::replace(&mut progress.is_started, true))
    {
        return Err(Error::conflict(format!("exec command {id} has already run")));
    }
    engine.note_exec(&exec, "exec_start");
    // In a task, so that its end is noted even if the client hangs up.
    let answer = async move {
        let started = engine.launch(&exec, &start).await;
        match started {
            // The container is not running, or not there. That is no result of the command's.
            Err(error) if !matches!(error.status, 400 | 401 | 403 | 404) || start.detach => {
                engine.finish(&exec, exit_code_of(&error));
                Err(if error.status == 502 {
                    engine.find(exec.container.id()).await.err().unwrap_or(error)
                } else {
                    error
                })
            }
            started if start.detach => {
                tokio::spawn(async move { engine.run(&exec, started, None).await });
                Ok(().into_response())
            }
            started => Ok(hijack(upgrade, start.tty, move |reader, writer| async move {
                engine.run(&exec, started, Some((reader, writer))).await;
            })),
        }
    };
    tokio::spawn(answer).await?
}

fn exit_code_of(failed_start: &Error) -> i32 {
    match failed_start.status {
        404 => 127,
        400 if failed_start.message.starts_with("cwd") => 127,
        400 | 401 | 403 | 409 => 126,
        _ => OWN_FAILURE,
    }
}

impl Engine {
    fn note_exec(&self, exec: &Exec, action: &str) {
        let action = format!("{action}: {:.1000}", exec.words().join(" "));
        self.events.note(&exec.container, &action, [("execID", exec.id.clone())]);
    }

    async fn launch(&self, exec: &Exec, start: &Start) -> Result<(Envd, Process)> {
        let (config, (program, args)) = (&exec.config, exec.words().split_at(1));
        let envd = self.envd(&exec.container)?.with_user(config::given(&config.user));
        if let Some(live) = self.live(exec.container.id()) {
            live.copies.refresh(&envd).await.map_err(|error| Error { status: 500, ..error })?;
        }
        let (rows, cols) = start.console_size.unwrap_or(config.console_size);
        let command = Command {
            env: config::variables(&config.env),
            cwd: config::given(&config.working_dir),
            stdin: config.attach_stdin && !start.detach,
            pty: config.tty.then_some(Size { cols, rows }),
            exec: Some(process::Exec { privileged: config.privileged }),
            ..Command::new(&program.concat(), args)
        };
        let process = envd.start(&command).await?;
        exec.progress.send_modify(|progress| progress.pid = Some(process.pid));
        Ok((envd, process))
    }

    /// The connection closes only after the exit code is noted, since its client then asks for that.
    async fn run(
        &self,
        exec: &Exec,
        started: Result<(Envd, Process)>,
        client: Option<(Reader, Writer)>,
    ) {
        let (reader, mut writer) = client.unzip();
        let (stream, code, remark) = match started {
            Ok((envd, process)) => {
                let (pid, Config { attach_stdin, .. }) = (process.pid, &exec.config);
                let input = async {
                    if let Some(reader) = reader.filter(|_| *attach_stdin) {
                        feed(reader, &envd, pid.into(), exec.keys.clone(), true).await;
                    }
                    std::future::pending().await
                };
                match tokio::select! { ended = self.relay(exec, &envd, process, &mut writer) => ended, never = input => never }
                {
                    Ok(code) => return self.finish(exec, code),
                    Err(error) => (2, OWN_FAILURE, format!("coppice: {error}\n")),
                }
            }
            // Docker puts these words on standard output, where frameworks look for them.
            Err(error) => (
                1,
                exit_code_of(&error),
                format!(
                    "OCI runtime exec failed: exec failed: unable to start container process: {error}: unknown\r\n"
                ),
            ),
        };
        if let Some(writer) = &mut writer {
            let _ = writer.write(stream, remark.as_bytes()).await;
        }
        self.finish(exec, code);
    }

    /// Passes the output on for as long as there is a client, and returns the exit code.
    async fn relay(
        &self,
        exec: &Exec,
        envd: &Envd,
        mut process: Process,
        writer: &mut Option<Writer>,
    ) -> Result<i32> {
        loop {
            let (stream, bytes, is_wanted) = match process.next().await {
                Ok(ProcessEvent::End(end)) => return Ok(end.shell_status().into()),
                Ok(ProcessEvent::Stdout(bytes)) => (1, bytes, exec.config.attach_stdout),
                Ok(ProcessEvent::Stderr(bytes)) => (2, bytes, exec.config.attach_stderr),
                Err(_) => {
                    let pid = process.pid;
                    let reattach = move || async move {
                        match self.find(exec.container.id()).await {
                            Ok(container) if container.status.is_alive() => {
                                Ok(Some(envd.reattach(pid).await?))
                            }
                            Err(error)
                                if !error.is_not_found() || error.message.contains("was lost") =>
                            {
                                Err(error)
                            }
                            _ => Ok(None),
                        }
                    };
                    let Some(again) = patiently(reattach).await? else { return Ok(Status::KILLED) };
                    process = again;
                    continue;
                }
            };
            if let Some(client) = writer.as_mut().filter(|_| is_wanted)
                && client.write(stream, &bytes).await.is_err()
            {
                *writer = None;
            }
        }
    }

    fn finish(&self, exec: &Exec, code: i32) {
        exec.progress.send_modify(|progress| progress.exit_code = Some(code));
        *exec.changed_at.lock() = Instant::now();
        self.events.note(
            &exec.container,
            "exec_die",
            [("execID", exec.id.clone()), ("exitCode", code.to_string())],
        );
    }
}

pub(crate) async fn resize(
    State(engine): Shared,
    Path(id): Path<String>,
    params: Params,
) -> Result<StatusCode> {
    let (exec, size) = (engine.execs.get(&id)?, attach::size_of(&params)?);
    let mut progress = exec.progress.subscribe();
    let begun = progress.wait_for(|it| it.pid.is_some() || it.exit_code.is_some());
    let pid =
        tokio::time::timeout(Duration::from_secs(10), begun).await.ok().and_then(|it| it.ok()?.pid);
    let pid = pid
        .filter(|_| exec.is_running())
        .ok_or_else(|| Error::conflict("the exec is not running"))?;
    engine.envd(&exec.container)?.resize(pid, size).await?;
    Ok(StatusCode::CREATED)
}

pub(crate) async fn inspect(State(engine): Shared, Path(id): Path<String>) -> Result<Json<Value>> {
    let exec = engine.execs.get(&id)?;
    let (Progress { pid, exit_code, .. }, config) = (*exec.progress.borrow(), &exec.config);
    Ok(Json(json!({
        "ID": id,
        "ContainerID": exec.container.id(),
        "Running": exec.is_running(),
        "ExitCode": exit_code,
        "Pid": pid.unwrap_or(0),
        "OpenStdin": config.attach_stdin,
        "OpenStdout": config.attach_stdout,
        "OpenStderr": config.attach_stderr,
        "CanRemove": false,
        "ProcessConfig": {
            "entrypoint": exec.words().first(),
            "arguments": exec.words().get(1..),
            "tty": config.tty,
            "privileged": config.privileged,
            "user": config.user,
        },
    })))
}
