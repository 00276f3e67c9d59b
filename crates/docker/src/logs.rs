//! The main process's output.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::Response;
use bytes::BytesMut;
use coppice_client::{Download, Envd};
use coppice_protocol::container::{Follow, LogFrame, LogQuery};
use jiff::Timestamp;

use crate::Engine;
use crate::container::Container;
use crate::error::{Error, Result};
use crate::hijack::{content_type, framed};
use crate::watch::{Watch, patiently};
use crate::wire::{self, Params, Shared, streamed};

/// It goes on where it was if its stream breaks.
pub(crate) struct Log {
    engine: Arc<Engine>,
    id: String,
    envd: Envd,
    follows: bool,
    stream: Download,
    buffer: BytesMut,
    /// The time of the last frame, and up to which frames are repeats.
    latest: u64,
    seen: u64,
}

impl Log {
    pub(crate) async fn open(
        engine: &Arc<Engine>,
        container: &Container,
        envd: Envd,
        query: LogQuery,
    ) -> Result<Self> {
        let (stream, follows) = (envd.logs(query).await?, query.follow != Follow::No);
        let (engine, id) = (engine.clone(), container.id().into());
        Ok(Self { engine, id, envd, follows, stream, buffer: BytesMut::new(), latest: 0, seen: 0 })
    }

    pub(crate) fn since(self, at: Timestamp) -> Self {
        let seen = u64::try_from(at.as_nanosecond() - 1).unwrap_or(0);
        Self { seen, latest: seen, ..self }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<LogFrame>> {
        loop {
            match LogFrame::decode(&mut self.buffer) {
                Some(frame) if frame.nanos <= self.seen => {}
                Some(frame) => {
                    self.latest = frame.nanos;
                    return Ok(Some(frame));
                }
                None => match self.stream.chunk().await {
                    Ok(Some(chunk)) => self.buffer.extend_from_slice(&chunk),
                    Ok(None) => return Ok(None),
                    Err(_) => match self.reopen().await {
                        Err(error)
                            if error.is_not_found() && !error.message.contains("was lost") =>
                        {
                            return Ok(None);
                        }
                        reopened => reopened?,
                    },
                },
            }
        }
    }

    async fn reopen(&mut self) -> Result<()> {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let query = LogQuery {
            history: true,
            follow: if self.follows { Follow::IfRunning } else { Follow::No },
        };
        let (client, id, envd) = (&self.engine.client, &self.id, &self.envd);
        let open = move || async move {
            let mut watch = Watch::open(client, id).await?;
            // It was paused as a sandbox.
            while watch.latest.status.is_alive() && !watch.latest.has_vm() && watch.next().await? {}
            Ok(envd.logs(query).await?)
        };
        (self.stream, self.seen) = (patiently(open).await?, self.latest);
        self.buffer.clear();
        Ok(())
    }
}

/// Cuts frames into lines, as Docker's log has them.
struct Lines {
    is_terminal: bool,
    has_times: bool,
    /// For each stream, whether its last line is yet to end.
    is_open: [bool; 2],
    lines: VecDeque<Vec<u8>>,
}

impl Lines {
    fn add(&mut self, frame: &LogFrame, at: Timestamp) {
        let is_open = &mut self.is_open[usize::from(frame.stream == 2)];
        for piece in frame.bytes.split_inclusive(|&byte| byte == b'\n') {
            let prefix = if self.has_times && !*is_open {
                format!("{} ", wire::time(Some(at)))
            } else {
                String::new()
            };
            let bytes =
                framed(self.is_terminal, frame.stream, &[prefix.as_bytes(), piece].concat());
            match self.lines.back_mut().filter(|_| *is_open) {
                Some(line) => line.extend(bytes),
                None => self.lines.push_back(bytes),
            }
            *is_open = !piece.ends_with(b"\n");
        }
    }
}

pub(crate) async fn logs(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
) -> Result<Response> {
    let wanted = [false, params.flag("stdout"), params.flag("stderr")];
    if !wanted.contains(&true) {
        return Err(Error::invalid("Bad parameters: you must choose at least one stream"));
    }
    let (container, since, until) =
        (engine.find(&name).await?, params.time("since")?, params.time("until")?);
    let is_terminal = container.config.main.terminal.is_some();
    if container.status.starts == 0 {
        return Ok(streamed(content_type(is_terminal), async |_| Ok(())));
    }
    let mut tail = params.get("tail").and_then(|count| count.parse::<usize>().ok());
    let follow = if params.flag("follow") { Follow::IfRunning } else { Follow::No };
    let query = LogQuery { history: tail != Some(0), follow };
    let mut log = Log::open(&engine, &container, engine.visit(&container).await?, query).await?;
    let mut lines = Lines {
        is_terminal,
        has_times: params.flag("timestamps"),
        is_open: [false; 2],
        lines: VecDeque::new(),
    };
    Ok(streamed(content_type(is_terminal), |sink| async move {
        while let Some(frame) = log.next().await? {
            let at = Timestamp::from_nanosecond(frame.nanos.into()).unwrap_or_default();
            let is_late = until.is_some_and(|until| at > until);
            if frame.stream == 0 || is_late {
                tail = None;
            } else if wanted.get(usize::from(frame.stream)) == Some(&true)
                && since.is_none_or(|since| at >= since)
            {
                lines.add(&frame, at);
            }
            match tail {
                Some(count) => drop(lines.lines.drain(..lines.lines.len().saturating_sub(count))),
                None => sink.bytes(Vec::from(std::mem::take(&mut lines.lines)).concat()).await,
            }
            if is_late {
                break;
            }
        }
        Ok(())
    }))
}
