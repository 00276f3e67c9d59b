//! Connections that a client takes over after its request, for a process's input and output.

use std::io::{self, Cursor};
use std::time::Duration;

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{BufMut, Bytes};
use coppice_client::Envd;
use coppice_protocol::envd::process::{Input, Selector};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Chain};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::{Instant, sleep};

use crate::detach::DetachKeys;
use crate::wire::{Sink, streamed};

const INPUT_CHUNK: usize = 256 << 10;
/// The longest that output waits for a client to read the answer's head.
const HEAD_PATIENCE: Duration =
    Duration::from_millis(if cfg!(target_os = "linux") { 1000 } else { 20 });

/// What came with the request, and then the socket. A client that asked for no upgrade has none.
pub(crate) type Reader = Option<Chain<Cursor<Bytes>, OwnedReadHalf>>;

pub(crate) fn content_type(is_terminal: bool) -> &'static str {
    if is_terminal {
        "application/vnd.docker.raw-stream"
    } else {
        "application/vnd.docker.multiplexed-stream"
    }
}

/// Without a terminal each piece has a header: its stream, three zeros, and its length.
pub(crate) fn framed(is_terminal: bool, stream: u8, bytes: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(bytes.len() + 8);
    if !is_terminal {
        frame.put_u32_le(stream.into());
        frame.put_u32(bytes.len().try_into().unwrap_or(u32::MAX));
    }
    frame.put_slice(bytes);
    frame
}

enum Way {
    /// With the time at which the head was sent, until output has followed it.
    Socket(OwnedWriteHalf, Option<Instant>),
    /// The client asked for no upgrade.
    Body(Sink),
}

pub(crate) struct Writer {
    way: Way,
    is_terminal: bool,
}

impl Writer {
    pub(crate) async fn write(&mut self, stream: u8, bytes: &[u8]) -> io::Result<()> {
        let frame = framed(self.is_terminal, stream, bytes);
        match &mut self.way {
            Way::Body(sink) => sink.bytes(frame).await,
            Way::Socket(socket, head_sent) => {
                // docker-py reads the head through a buffer and the rest beneath it, so it would lose
                // output that arrived with the head.
                while head_sent.is_some_and(|at| at.elapsed() < HEAD_PATIENCE)
                    && has_unread(socket.as_ref())
                {
                    sleep(Duration::from_millis(1)).await;
                }
                *head_sent = None;
                socket.write_all(&frame).await?;
            }
        }
        Ok(())
    }

    /// Nothing if the client goes first.
    pub(crate) async fn unless_closed<T, E>(
        &self,
        work: impl Future<Output = Result<Option<T>, E>>,
    ) -> Result<Option<T>, E> {
        tokio::select! {
            biased;
            done = work => done,
            () = self.closed() => Ok(None),
        }
    }

    /// Returns when the client has gone. The end of its input does not tell, since it may read on.
    async fn closed(&self) {
        let Way::Socket(socket, _) = &self.way else { return std::future::pending().await };
        while !socket.try_write(&[]).is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            sleep(Duration::from_secs(2)).await;
        }
    }
}

#[cfg(target_os = "linux")]
fn has_unread(socket: &UnixStream) -> bool {
    use std::os::fd::AsRawFd;
    let mut queued: libc::c_int = 0;
    // SAFETY: the request writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    queued > 0
}

/// Other systems do not tell.
#[cfg(not(target_os = "linux"))]
fn has_unread(_: &UnixStream) -> bool {
    true
}

/// Nothing if the client asked for none.
pub(crate) fn upgrade_of(request: &mut Request) -> Option<OnUpgrade> {
    request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(request))
}

pub(crate) fn switched(protocol: &'static str) -> Response {
    (
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "Upgrade"), (header::UPGRADE, protocol)],
    )
        .into_response()
}

/// The answer to a request whose connection then belongs to `serve`.
pub(crate) fn hijack<F>(
    upgrade: Option<OnUpgrade>,
    is_terminal: bool,
    serve: impl FnOnce(Reader, Writer) -> F + Send + 'static,
) -> Response
where
    F: Future<Output = ()> + Send + 'static,
{
    let Some(upgrade) = upgrade else {
        return streamed(content_type(is_terminal), |sink| async move {
            let served = serve(None, Writer { way: Way::Body(sink), is_terminal });
            // In a task of its own, so that an exec's end is noted even if its client has gone.
            Ok(tokio::spawn(served).await?)
        });
    };
    tokio::spawn(async move {
        let parts = upgrade.await.ok()?.downcast::<TokioIo<UnixStream>>().ok()?;
        let (reader, writer) = parts.io.into_inner().into_split();
        let reader = AsyncReadExt::chain(Cursor::<Bytes>::new(parts.read_buf), reader);
        serve(Some(reader), Writer { way: Way::Socket(writer, Some(Instant::now())), is_terminal })
            .await;
        Some(())
    });
    let mut response = switched("tcp");
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type(is_terminal)));
    response
}

/// Gives a process all that the client sends, and then perhaps the end of its input. It has `keys` if
/// it has a terminal.
pub(crate) async fn feed(
    mut reader: Reader,
    envd: &Envd,
    process: Selector,
    mut keys: Option<DetachKeys>,
    closes: bool,
) {
    let mut bytes = Vec::with_capacity(INPUT_CHUNK);
    while let Some(reader) = &mut reader
        && let Ok(1..) = reader.read_buf(&mut bytes).await
    {
        let (input, has_detached) = match keys.as_mut().map(|keys| keys.filter(&bytes)) {
            Some((typed, has_detached)) => (Input::Pty(typed), has_detached),
            None => (Input::Stdin(bytes.clone()), false),
        };
        if envd.send_input(process.clone(), input).await.is_err() && !has_detached {
            // A client that cannot send the rest would never come to read the output.
            let _ = tokio::io::copy(reader, &mut tokio::io::sink()).await;
        }
        if has_detached {
            let _ = rustix::net::shutdown(reader.get_ref().1.as_ref(), rustix::net::Shutdown::Both);
            return;
        }
        bytes.clear();
    }
    if closes && keys.is_none() {
        let _ = envd.close_stdin(process).await;
    }
}
