//! A client's own connection to the main process.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::Response;
use coppice_protocol::container::{Follow, LogQuery, MAIN_TAG, Phase};
use coppice_protocol::envd::process::{Selector, Size};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::Engine;
use crate::container::Container;
use crate::detach::DetachKeys;
use crate::error::{Error, Result};
use crate::hijack::{Writer, feed, hijack, upgrade_of};
use crate::logs::Log;
use crate::watch::Watch;
use crate::wire::{Params, Shared};

/// The attaches that wait for a start, by container. They give it no VM, since the start must be what
/// waits for room and volumes, and what reports a refusal.
#[derive(Default)]
pub(crate) struct Waiting(Mutex<HashMap<String, Vec<oneshot::Sender<Receipt>>>>);

/// An attach drops this when it has its stream.
type Receipt = mpsc::Sender<()>;

impl Waiting {
    fn add(&self, id: &str) -> oneshot::Receiver<Receipt> {
        let ((sender, receiver), mut all) = (oneshot::channel(), self.0.lock());
        all.retain(|_, senders| senders.iter().any(|it| !it.is_closed()));
        all.entry(id.into()).or_default().push(sender);
        receiver
    }

    /// The container has a VM. Returns when its attaches can miss no output.
    pub(crate) async fn admit(&self, id: &str) {
        let ((receipt, mut receipts), senders) = (mpsc::channel(1), self.0.lock().remove(id));
        senders.into_iter().flatten().for_each(|it| drop(it.send(receipt.clone())));
        drop(receipt);
        receipts.recv().await;
    }

    /// Its start has failed.
    pub(crate) fn dismiss(&self, id: &str) {
        self.0.lock().remove(id);
    }
}

/// Clients send this before the start, so that they miss no output.
pub(crate) async fn attach(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
    mut request: Request,
) -> Result<Response> {
    let (container, streams) = (engine.find(&name).await?, params.flag("stream"));
    if container.phase() == Phase::Paused {
        container.ensure_running()?;
    }
    let keys = DetachKeys::parse(params.get("detachKeys"))?;
    let query = LogQuery {
        history: params.flag("logs"),
        follow: if streams { Follow::UntilExit } else { Follow::No },
    };
    let log = if streams && !container.status.is_alive() {
        let start = engine.attaches.add(container.id());
        log_from_start(engine.clone(), container.clone(), query, start).boxed()
    } else {
        let log = Log::open(&engine, &container, engine.visit(&container).await?, query).await?;
        std::future::ready(Ok(Some(log))).boxed()
    };
    let (main, wanted) =
        (&container.config.main, [false, params.flag("stdout"), params.flag("stderr")]);
    let (is_terminal, takes_input) =
        (main.terminal.is_some(), streams && main.stdin && params.flag("stdin"));
    let envd = engine.envd(&container)?;
    Ok(hijack(upgrade_of(&mut request), is_terminal, move |reader, mut writer| async move {
        let input = async {
            if takes_input && let Ok(mut watch) = Watch::open(&engine.client, container.id()).await
            {
                let _ = watch
                    .until(|status| status.is_alive() || status.exits > container.status.exits)
                    .await;
                drop(watch);
                let closes = container.settings().config.stdin_once;
                feed(
                    reader,
                    &envd,
                    Selector::Tag(MAIN_TAG.into()),
                    is_terminal.then_some(keys),
                    closes,
                )
                .await;
            }
            std::future::pending().await
        };
        let ended = tokio::select! {
            ended = output(log, &mut writer, wanted) => ended,
            never = input => never,
        };
        if let Err(error) = ended {
            let _ = writer.write(2, format!("coppice: {error}\n").as_bytes()).await;
        }
    }))
}

/// Nothing if the start fails, or the container goes.
async fn log_from_start(
    engine: Arc<Engine>,
    container: Container,
    query: LogQuery,
    start: oneshot::Receiver<Receipt>,
) -> Result<Option<Log>> {
    let started_elsewhere = async {
        let mut watch = Watch::open(&engine.client, container.id()).await?;
        watch.until(|status| status.starts > container.status.starts).await?;
        Ok::<_, Error>(watch.latest.status.started_at.filter(|_| watch.gone.is_none()))
    };
    let envd = engine.envd(&container)?;
    tokio::select! {
        biased;
        receipt = start => {
            let Ok(_receipt) = receipt else { return Ok(None) };
            Log::open(&engine, &container, envd, query).await.map(Some)
        }
        at = started_elsewhere => {
            let Some(at) = at? else { return Ok(None) };
            let all = LogQuery { history: true, follow: Follow::IfRunning };
            let log = Log::open(&engine, &container, envd, all).await?;
            Ok(Some(if query.history { log } else { log.since(at) }))
        }
    }
}

async fn output(
    log: impl Future<Output = Result<Option<Log>>>,
    writer: &mut Writer,
    wanted: [bool; 3],
) -> Result<()> {
    let Some(mut log) = writer.unless_closed(log).await? else { return Ok(()) };
    while let Some(frame) = writer.unless_closed(log.next()).await? {
        if wanted.get(usize::from(frame.stream)) == Some(&true) {
            writer.write(frame.stream, &frame.bytes).await?;
        }
    }
    Ok(())
}

pub(crate) fn size_of(params: &Params) -> Result<Size> {
    let size = params.parse("h")?.zip(params.parse("w")?).map(|(rows, cols)| Size { rows, cols });
    size.ok_or_else(|| Error::invalid("h and w are missing"))
}

pub(crate) async fn resize(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<()> {
    let container = engine.find(&name).await?;
    container.ensure_running()?;
    Ok(engine.envd(&container)?.resize(Selector::Tag(MAIN_TAG.into()), size_of(&params)?).await?)
}
