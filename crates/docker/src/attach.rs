//! A client's own connection to the main process.

use axum::extract::{Path, Request, State};
use axum::response::Response;
use coppice_protocol::container::{Follow, LogQuery, MAIN_TAG, Phase};
use coppice_protocol::envd::process::{Selector, Size};

use crate::error::{Error, Result};
use crate::hijack::{Writer, feed, hijack, upgrade_of};
use crate::logs::Log;
use crate::watch::Watch;
use crate::wire::{Params, Shared};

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
    let envd =
        if streams { engine.enter(&container).await? } else { engine.visit(&container).await? };
    let query = LogQuery {
        history: params.flag("logs"),
        follow: if streams { Follow::UntilExit } else { Follow::No },
    };
    let log = Log::open(&engine, &container, envd.clone(), query).await?;
    let (main, wanted) =
        (&container.config.main, [false, params.flag("stdout"), params.flag("stderr")]);
    let (is_terminal, takes_input) =
        (main.terminal.is_some(), streams && main.stdin && params.flag("stdin"));
    Ok(hijack(upgrade_of(&mut request), is_terminal, move |reader, writer| async move {
        let input = async {
            if takes_input && let Ok(mut watch) = Watch::open(&engine.client, container.id()).await
            {
                let _ = watch
                    .until(|status| status.is_alive() || status.exits > container.status.exits)
                    .await;
                drop(watch);
                let closes = container.settings().config.stdin_once;
                feed(reader, &envd, Selector::Tag(MAIN_TAG.into()), is_terminal, closes).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            _ = output(log, writer, wanted) => {}
            () = input => {}
        }
    }))
}

async fn output(mut log: Log, mut writer: Writer, wanted: [bool; 3]) -> std::io::Result<()> {
    loop {
        let next = tokio::select! {
            biased;
            next = log.next() => next,
            () = writer.closed() => return Ok(()),
        };
        match next {
            Ok(Some(frame)) if wanted.get(usize::from(frame.stream)) == Some(&true) => {
                writer.write(frame.stream, &frame.bytes).await?
            }
            Ok(Some(_)) => {}
            Ok(None) => return Ok(()),
            Err(error) => return writer.write(2, format!("coppice: {error}\n").as_bytes()).await,
        }
    }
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
