//! Takes a body into a file as fast as its server sends it, while any number of guests read along.
//!
//! So no guest's pace holds up another's, and a body is kept whole although its guest has left.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coppice_supervise::{catch, unblock};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http_body_util::BodyDataStream;
use hyper::{HeaderMap, StatusCode};
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::content::{Content, PIECE};
use crate::gateway::Gateway;
use crate::message::{Body, Response, Result, Stop, content_length, streamed};

const MAX_BODY: u64 = 16 << 30;
/// For each sandbox.
const MAX_SPOOLED: u64 = 64 << 30;
const SILENCE_LIMIT: Duration = Duration::from_secs(600);
/// How long it goes on without a reader.
const UNREAD_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
struct Progress {
    readable: u64,
    end: Option<std::result::Result<(), String>>,
}

pub(crate) struct Spool {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) file: Arc<File>,
    progress: watch::Sender<Progress>,
}

/// What is done with a whole body. No reader sees its end before that has succeeded.
pub(crate) type Finish =
    Box<dyn FnOnce(Arc<Spool>, Content) -> BoxFuture<'static, Result<()>> + Send>;

impl Spool {
    pub(crate) fn start(
        gateway: &Arc<Gateway>,
        response: Response,
        finish: Finish,
    ) -> Result<Arc<Self>> {
        let (parts, body) = response.into_parts();
        let file = tempfile::tempfile_in(gateway.shared.store.dir.path())?.into();
        let spool = Arc::new(Self {
            status: parts.status,
            headers: parts.headers,
            file,
            progress: Default::default(),
        });
        let (this, gateway) = (spool.clone(), gateway.clone());
        tokio::spawn(async move {
            let work = async {
                let content = this.fill(&gateway, body).await?;
                let bytes = content.bytes;
                finish(this.clone(), content).await.map(|()| bytes)
            };
            let ended = catch("a download", work)
                .await
                .unwrap_or_else(|| Err(coppice_model::Error::panicked().into()));
            this.progress.send_modify(|progress| {
                progress.readable = *ended.as_ref().unwrap_or(&progress.readable);
                progress.end = Some(ended.map(drop).map_err(|stop| stop.reason));
            });
        });
        Ok(spool)
    }

    async fn fill(&self, gateway: &Gateway, body: Body) -> Result<Content> {
        let (mut chunks, mut hasher) = (BodyDataStream::new(body).ready_chunks(16), Sha256::new());
        let (mut bytes, mut read_at, announced) =
            (0, Instant::now(), content_length(&self.headers));
        let silent = |_| Stop::failed("its server has gone silent");
        while let Some(ready) = timeout(SILENCE_LIMIT, chunks.next()).await.map_err(silent)? {
            let chunk = ready.into_iter().collect::<io::Result<Vec<_>>>()?.concat();
            let (file, dir, at, len) =
                (self.file.clone(), gateway.shared.store.dir.clone(), bytes, chunk.len() as u64);
            bytes += len;
            let spooled = {
                let mut counts = gateway.client.tally.lock();
                counts.stored_bytes += len;
                counts.stored_bytes
            };
            if bytes.max(announced.unwrap_or(0)) > MAX_BODY || spooled > MAX_SPOOLED {
                let (body, all) = (MAX_BODY >> 30, MAX_SPOOLED >> 30);
                return Err(Stop::failed(format!(
                    "the gateway stores {body} GiB of one answer, and {all} GiB for one sandbox"
                )));
            }
            let write = move || {
                hasher.update(&chunk);
                dir.ensure_room(len).and_then(|()| file.write_all_at(&chunk, at)).map(|()| hasher)
            };
            hasher = unblock(write).await??;
            // A reader that knows the length would take the last byte for the end.
            let readable = bytes.min(announced.map_or(u64::MAX, |it| it.saturating_sub(1)));
            self.progress.send_modify(|progress| progress.readable = readable);
            if self.progress.receiver_count() > 0 {
                read_at = Instant::now();
            } else if read_at.elapsed() > UNREAD_LIMIT {
                return Err(Stop::failed("nothing reads it any more"));
            }
        }
        Ok(Content { sha256: hasher.finalize().into(), bytes })
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.progress.borrow().end, Some(Err(_)))
    }

    /// Waits until it has ended or has more than `most` bytes, and returns its length if it has ended.
    pub(crate) async fn wait(&self, most: u64) -> Result<Option<u64>> {
        let mut progress = self.progress.subscribe();
        let Progress { readable, end } =
            progress.wait_for(|it| it.end.is_some() || it.readable > most).await?.clone();
        end.transpose()
            .map(|end| end.map(|()| readable).filter(|&it| it <= most))
            .map_err(Stop::failed)
    }

    /// `range` may reach beyond the end.
    pub(crate) fn read(self: &Arc<Self>, range: Range<u64>) -> Body {
        let state = (self.clone(), self.progress.subscribe(), range.start);
        streamed(stream::try_unfold(state, move |(this, mut progress, at)| async move {
            if at >= range.end {
                return Ok(None);
            }
            let waited = progress
                .wait_for(|it| it.end.is_some() || it.readable > at)
                .await
                .map(|it| it.clone());
            let Progress { readable, end } = waited.map_err(io::Error::other)?;
            if let Some(Err(why)) = end {
                return Err(io::Error::other(why));
            }
            let (file, len) =
                (this.file.clone(), readable.min(range.end).saturating_sub(at).min(PIECE));
            if len == 0 {
                return Ok(None);
            }
            let read = move || {
                let mut piece = vec![0; usize::try_from(len).map_err(io::Error::other)?];
                file.read_exact_at(&mut piece, at).map(|()| Bytes::from(piece))
            };
            let piece = unblock(read).await??;
            Ok(Some((piece, (this, progress, at + len))))
        }))
    }
}
