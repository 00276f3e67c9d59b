//! Start, stop, pause, wait and remove.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use coppice_protocol::container::{Phase, Status, Stop};
use serde_json::{Value, json};

use crate::Engine;
use crate::binds::Copies;
use crate::config::{self, SIGKILL};
use crate::container::Container;
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::live::Listeners;
use crate::watch::Watch;
use crate::wire::{JSON, Params, Shared, streamed};

const STOP_SECONDS: i64 = 10;
const DONE: StatusCode = StatusCode::NO_CONTENT;

impl Engine {
    /// After a failure, Docker's CLI waits for its attach to end, and for what `--rm` does.
    async fn start(self: &Arc<Self>, container: &Container) -> Result<StatusCode> {
        let started = self.try_start(container).await;
        if started.is_err() {
            self.attaches.dismiss(container.id());
            let is_spent = |it: Container| {
                it.config.auto_remove && it.status.starts == 0 && it.status.exits == 0
            };
            if self.find(container.id()).await.is_ok_and(is_spent) {
                let _ = self.remove(container).await;
            }
        }
        started
    }

    async fn try_start(self: &Arc<Self>, container: &Container) -> Result<StatusCode> {
        let (settings, id) = (container.settings(), container.id());
        self.release(id).await;
        let (listeners, copies) = (Listeners::bind(&settings).await?, Copies::new(&settings));
        let start = async || {
            let envd = self.enter(container).await?;
            tokio::join!(copies.refresh(&envd), self.attaches.admit(id)).0?;
            Result::Ok(envd.start_main().await?)
        };
        let (watch, mut started) = tokio::join!(Watch::open(&self.client, id), start());
        // Its VM was stopped in between, and woken without its volumes.
        if started.as_ref().is_err_and(|error: &Error| error.status == 412) {
            started = start().await;
        }
        let (mut watch, status) = match (watch, started) {
            (_, Err(error)) if error.message.ends_with("is running") => {
                return Ok(StatusCode::NOT_MODIFIED);
            }
            // It has ended already, and was removed for that.
            (Err(error), Ok(_)) if error.is_not_found() => return Ok(DONE),
            (Ok(mut watch), Err(error)) if error.status == 400 => {
                let recorded = watch.until(|status| status.exits > container.status.exits);
                let _ = tokio::time::timeout(std::time::Duration::from_secs(2), recorded).await;
                return Err(Error::invalid(format!("unable to start container process: {error}")));
            }
            (watch, started) => started.and_then(|status| Ok((watch?, status)))?,
        };
        self.events.observe(container);
        watch.until_recorded(&status).await?;
        self.attend(watch, listeners, copies);
        Ok(DONE)
    }

    /// Has envd make a change, and returns when the node has recorded that.
    async fn change(
        &self,
        container: &Container,
        change: impl Future<Output = coppice_client::Result<Status>>,
    ) -> Result<()> {
        self.events.observe(container);
        let mut watch = Watch::open(&self.client, container.id()).await?;
        let status = change.await?;
        watch.until_recorded(&status).await?;
        self.events.observe(&watch.latest);
        if !status.is_alive() {
            self.release(container.id()).await;
        }
        Ok(())
    }

    /// False if it had stopped already.
    async fn stop(&self, container: &Container, stop: Stop) -> Result<bool> {
        if !container.status.is_alive() {
            return Ok(false);
        }
        let envd = self.enter(container).await?;
        self.events.note(container, "kill", [("signal", stop.signal.to_string())]);
        match self.change(container, envd.stop_main(stop)).await {
            // It has ended by itself meanwhile, or another client has removed it.
            Err(error)
                if error.status == 409
                    || self.find(container.id()).await.is_err_and(|it| it.is_not_found()) =>
            {
                Ok(false)
            }
            stopped => stopped.map(|()| true),
        }
    }

    async fn remove(&self, container: &Container) -> Result<()> {
        self.events.observe(container);
        match self.client.kill(container.id()).await {
            // It has removed itself.
            Err(error) if error.is_not_found() => {}
            killed => killed?,
        }
        self.release(container.id()).await;
        self.events.note_gone(container.id());
        Ok(())
    }
}

/// How a request, or else the container, wants it stopped.
fn stop_of(container: &Container, params: &Params, restart: bool) -> Result<Stop> {
    let config = container.settings().config;
    let own = config::given(&config.stop_signal).unwrap_or_else(|| "TERM".into());
    let seconds = params.parse("t")?.or(config.stop_timeout).unwrap_or(STOP_SECONDS);
    Ok(Stop {
        signal: config::signal(params.get("signal").unwrap_or(&own))?,
        seconds: seconds.try_into().ok(),
        restart,
    })
}

pub(crate) async fn start(State(engine): Shared, Path(name): Path<String>) -> Result<StatusCode> {
    let container = engine.find(&name).await?;
    match container.phase() {
        Phase::Paused => {
            Err(Error::conflict("cannot start a paused container, try unpause instead"))
        }
        Phase::Running | Phase::Restarting => Ok(StatusCode::NOT_MODIFIED),
        // In a task, so that a client that hangs up does not leave it without its ports.
        Phase::Created | Phase::Exited => {
            tokio::spawn(async move { engine.start(&container).await }).await?
        }
    }
}

pub(crate) async fn stop(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<StatusCode> {
    let container = engine.find(&name).await?;
    if !engine.stop(&container, stop_of(&container, &params, false)?).await? {
        return Ok(StatusCode::NOT_MODIFIED);
    }
    engine.events.note(&container, "stop", []);
    Ok(DONE)
}

pub(crate) async fn restart(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<StatusCode> {
    let container = engine.find(&name).await?;
    if container.has_processes() {
        Copies::new(&container.settings()).refresh(&engine.envd(&container)?).await?;
    }
    if !engine.stop(&container, stop_of(&container, &params, true)?).await? {
        engine.start(&engine.find(container.id()).await?).await?;
    }
    engine.events.note(&container, "restart", []);
    Ok(DONE)
}

pub(crate) async fn kill(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<StatusCode> {
    let (container, signal) =
        (engine.find(&name).await?, config::signal(params.get("signal").unwrap_or("KILL"))?);
    if !container.status.is_alive() {
        container.ensure_running()?;
    }
    if signal == SIGKILL {
        engine.stop(&container, Stop { signal, seconds: None, restart: false }).await?;
    } else {
        engine.enter(&container).await?.signal_main(signal).await?;
        engine.events.note(&container, "kill", [("signal", signal.to_string())]);
    }
    Ok(DONE)
}

pub(crate) async fn pause(State(engine): Shared, Path(name): Path<String>) -> Result<StatusCode> {
    let container = engine.find(&name).await?;
    container.ensure_running()?;
    engine.change(&container, engine.envd(&container)?.set_frozen(true)).await.map(|()| DONE)
}

pub(crate) async fn unpause(State(engine): Shared, Path(name): Path<String>) -> Result<StatusCode> {
    let container = engine.find(&name).await?;
    if container.phase() != Phase::Paused {
        return Err(Error::conflict(format!("container {} is not paused", container.id())));
    }
    let envd = engine.enter(&container).await?;
    if container.status.phase == Phase::Paused {
        engine.change(&container, envd.set_frozen(false)).await?;
    }
    Ok(DONE)
}

pub(crate) async fn rename(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<StatusCode> {
    let (container, new) = (engine.find(&name).await?, params.get("name").unwrap_or_default());
    engine.events.observe(&container);
    engine.client.rename(container.id(), new.trim_start_matches('/').into()).await?;
    engine.events.observe(&engine.find(container.id()).await?);
    Ok(DONE)
}

/// Clients send this before the start, and go on when they have its head.
pub(crate) async fn wait(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<Response> {
    let mut watch = Watch::open(&engine.client, engine.find(&name).await?.id()).await?;
    let exits = watch.latest.status.exits;
    let is_over: fn(&Status, u32) -> bool = match params.get("condition").unwrap_or("not-running") {
        "not-running" => |status, before| !status.is_alive() || status.exits > before,
        "next-exit" => |status, before| status.exits > before,
        "removed" => |_, _| false,
        other => return Err(Error::invalid(format!("invalid condition: {other:.64?}"))),
    };
    Ok(streamed(JSON, |sink| async move {
        watch.until(|status| is_over(status, exits)).await?;
        // A machine's failure must not pass for the program's own.
        let lost = watch.gone.filter(|gone| gone.message.contains("was lost"));
        let error = lost.map(|lost| json!({"Message": lost.message}));
        let mut answer = json!({"StatusCode": watch.latest.status.exit_code});
        error.into_iter().for_each(|error| answer["Error"] = error);
        sink.line(answer).await;
        Ok(())
    }))
}

pub(crate) async fn remove(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<StatusCode> {
    let container = engine.find(&name).await?;
    if params.flag("link") {
        return Err(Error::refused("links", ""));
    } else if container.status.is_alive() && !params.flag("force") {
        return Err(Error::conflict(format!(
            "cannot remove container \"/{}\": container is running: stop the container before removing or force remove",
            container.name()
        )));
    }
    engine.remove(&container).await.map(|()| DONE)
}

pub(crate) async fn prune(State(engine): Shared, params: Params) -> Result<Json<Value>> {
    let filters = Filters::parse(&params, &["until"])?;
    let mut stopped = engine.containers(filters.label_pairs()).await?;
    stopped.retain(|it| {
        !it.status.is_alive() && filters.allows_pruning(&it.info.metadata, it.info.started_at)
    });
    for container in &stopped {
        engine.remove(container).await?;
    }
    Ok(Json(
        json!({"ContainersDeleted": stopped.iter().map(Container::id).collect::<Vec<_>>(), "SpaceReclaimed": 0}),
    ))
}
