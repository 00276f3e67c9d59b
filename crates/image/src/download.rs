//! Reads a document or a blob from a registry, and resumes where the connection breaks.

use std::io::{self, Read};

use bytes::Bytes;
use reqwest::header::{ACCEPT, RANGE};
use reqwest::{Response, StatusCode};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::digest::Digest;
use crate::error::Result;
use crate::manifest::{self, MAX_DOCUMENT};
use crate::registry::{MANIFEST_TYPES, Registry};
use crate::remote::content_range;
use crate::retry::Backoff;

/// How many chunks the download may run ahead of its reader.
const READ_AHEAD: usize = 64;

pub(crate) struct Download<'a> {
    registry: &'a Registry,
    path: String,
    /// What errors call it.
    what: String,
    response: Response,
    /// The offset of the response's next byte. It is behind `done` if a server ignored `Range`.
    position: u64,
    /// How many bytes the reader has had.
    done: u64,
}

impl<'a> Download<'a> {
    pub(crate) async fn start(registry: &'a Registry, path: String, what: String) -> Result<Self> {
        let (response, position) = request(registry, &path, &what, 0).await?;
        Ok(Self { registry, path, what, response, position, done: 0 })
    }

    /// The caller verifies it.
    pub(crate) async fn blob(registry: &'a Registry, digest: Digest) -> Result<Self> {
        Self::start(registry, format!("blobs/{digest}"), format!("blob {digest}")).await
    }

    /// It gives up only after several breaks in a row that brought nothing new.
    async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let mut backoff = Backoff::default();
        loop {
            match self.response.chunk().await {
                Ok(None) => return Ok(None),
                Ok(Some(chunk)) => {
                    let seen = usize::try_from(self.done - self.position).unwrap_or(usize::MAX);
                    self.position += chunk.len() as u64;
                    if seen < chunk.len() {
                        self.done = self.position;
                        return Ok(Some(chunk.slice(seen..)));
                    }
                }
                Err(error) => {
                    backoff.after_error(self.registry.failed(error)).await?;
                    (self.response, self.position) =
                        request(self.registry, &self.path, &self.what, self.done).await?;
                }
            }
        }
    }

    /// All of a manifest or a configuration, which errors call `kind`.
    pub(crate) async fn document(mut self, kind: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            bytes.extend(chunk);
            if self.done > MAX_DOCUMENT {
                return Err(manifest::too_large(kind));
            }
        }
        Ok(bytes)
    }

    /// Has `consume` read it, on a thread that may block.
    pub(crate) async fn feed<T: Send + 'static>(
        mut self,
        consume: impl FnOnce(Box<dyn Read + Send>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, mut receiver) = mpsc::channel::<io::Result<Bytes>>(READ_AHEAD);
        let chunks = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
        let source = Box::new(SyncIoBridge::new(StreamReader::new(chunks)));
        let mut consumer = spawn_blocking(move || consume(source));
        let download = async move {
            while let Some(chunk) = self.chunk().await.transpose() {
                let failed = chunk.is_err();
                if sender.send(chunk.map_err(Into::into)).await.is_err() || failed {
                    break;
                }
            }
        };
        tokio::select! {
            outcome = &mut consumer => outcome?,
            () = download => consumer.await?,
        }
    }
}

/// Asks for all from `offset` on. Returns the answer and the offset at which that really starts.
async fn request(
    registry: &Registry,
    path: &str,
    what: &str,
    offset: u64,
) -> Result<(Response, u64)> {
    let request = || {
        let mut request = registry.client.get(registry.url(path));
        if path.starts_with("manifests/") {
            request = request.header(ACCEPT, MANIFEST_TYPES);
        }
        Ok(if offset == 0 { request } else { request.header(RANGE, format!("bytes={offset}-")) })
    };
    let response = registry.call(request, what).await?;
    let start = match response.status() {
        StatusCode::PARTIAL_CONTENT => content_range(&response).map(|(start, _)| start),
        _ => Some(0),
    };
    let start = start.filter(|&start| start <= offset).ok_or_else(|| registry.wrong_range())?;
    Ok((response, start))
}
