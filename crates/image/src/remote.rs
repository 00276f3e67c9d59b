//! Reads ranges of a blob that stays in its registry.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use reqwest::header::{CONTENT_RANGE, RANGE};
use reqwest::{Response, StatusCode, Url};
use serde::{Deserialize, Serialize};

use crate::access::Access;
use crate::blob::Exact;
use crate::credentials::Credentials;
use crate::digest::{Digest, Hashing};
use crate::download::Download;
use crate::error::{Error, Result};
use crate::reference::Reference;
use crate::registry::Registry;

/// Where a layer is. The catalog stores this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remote {
    /// With its registry.
    pub repository: String,
    pub(crate) digest: Digest,
    pub size: u64,
    /// Only in what the first release stored. A request's password may expire, so a blob that needs
    /// one is now downloaded whole, and gets no `Remote`.
    pub credentials: Option<Credentials>,
}

impl Remote {
    /// The SHA-256 of the layer's file, in hex.
    pub fn sha256(&self) -> String {
        self.digest.hex()
    }
}

/// Shares connections and tokens between the layers of one repository.
#[derive(Default)]
pub struct Connections(Mutex<HashMap<Key, Weak<Registry>>>);

/// The repository, whether the operator asks, and with which credentials.
type Key = (String, bool, Option<Credentials>);

impl Connections {
    pub async fn open(&self, remote: &Remote, access: Access) -> Result<RemoteBlob> {
        let key = (remote.repository.clone(), access.is_operator, access.credentials.clone());
        let known = self.0.lock().get(&key).and_then(Weak::upgrade);
        let registry = match known {
            Some(registry) => registry,
            None => {
                let opened = Registry::open(Reference::parse(&key.0)?, access, false).await?;
                let (registry, mut all) = (Arc::new(opened), self.0.lock());
                all.retain(|_, registry| registry.strong_count() > 0);
                all.insert(key, Arc::downgrade(&registry));
                registry
            }
        };
        Ok(RemoteBlob::new(registry, remote.digest, remote.size))
    }
}

pub struct RemoteBlob {
    registry: Arc<Registry>,
    digest: Digest,
    size: u64,
    /// Where the registry last sent us. Such links expire, so it is used until it fails.
    shortcut: Mutex<Option<Url>>,
}

impl RemoteBlob {
    pub(crate) fn new(registry: Arc<Registry>, digest: Digest, size: u64) -> Self {
        Self { registry, digest, size, shortcut: Mutex::default() }
    }

    /// `bytes` is not empty. A server that ignores `Range` is read from the start.
    pub async fn read(&self, bytes: Range<u64>) -> Result<Vec<u8>> {
        self.take(self.ask(&bytes).await?, bytes).await
    }

    /// All of it, verified, in a nameless file in `folder`.
    pub async fn download(&self, folder: &Path) -> Result<File> {
        let (digest, size) = (self.digest, self.size);
        let mut file = tempfile::tempfile_in(folder).map_err(Error::store)?;
        let save = move |source| {
            let mut source = Hashing::new(Exact { inner: source, left: size });
            io::copy(&mut source, &mut file)
                .map_err(|error| error.downcast().unwrap_or_else(Error::store))?;
            digest.verify("the layer", source.finish()?).map(|()| file)
        };
        Download::blob(&self.registry, digest).await?.feed(save).await
    }

    /// Like [`Self::read`], but nothing if the server ignores `Range`.
    pub(crate) async fn probe(&self, bytes: Range<u64>) -> Result<Option<Vec<u8>>> {
        let response = self.ask(&bytes).await?;
        let is_ranged = response.status() == StatusCode::PARTIAL_CONTENT;
        if is_ranged { self.take(response, bytes).await.map(Some) } else { Ok(None) }
    }

    async fn ask(&self, bytes: &Range<u64>) -> Result<Response> {
        let (registry, range) =
            (&self.registry, format!("bytes={}-{}", bytes.start, bytes.end - 1));
        let shortcut = self.shortcut.lock().clone();
        if let Some(url) = shortcut {
            match registry.send(registry.client.get(url).header(RANGE, &range)).await {
                Ok(response) if response.status().is_success() => return Ok(response),
                _ => *self.shortcut.lock() = None,
            }
        }
        let url = registry.url(&format!("blobs/{}", self.digest));
        let request = || Ok(registry.client.get(&url).header(RANGE, &range));
        let response = registry.call(request, &format!("blob {}", self.digest)).await?;
        if response.url().origin() != registry.reference.origin.origin() {
            *self.shortcut.lock() = Some(response.url().clone());
        }
        Ok(response)
    }

    async fn take(&self, mut response: Response, bytes: Range<u64>) -> Result<Vec<u8>> {
        let wrong = || self.registry.wrong_range();
        let mut position = match response.status() {
            StatusCode::PARTIAL_CONTENT => self.first_byte(&response).ok_or_else(wrong)?,
            _ => 0,
        };
        if position > bytes.start {
            return Err(wrong());
        }
        let mut data = Vec::new();
        while position < bytes.end {
            let chunk = response.chunk().await.map_err(|error| self.registry.failed(error))?;
            let chunk = chunk.ok_or_else(wrong)?;
            let within = |at: u64| {
                usize::try_from(at.saturating_sub(position)).unwrap_or(usize::MAX).min(chunk.len())
            };
            data.extend_from_slice(&chunk[within(bytes.start)..within(bytes.end)]);
            position += chunk.len() as u64;
        }
        Ok(data)
    }

    /// Nothing if the answer is about a blob of another size.
    fn first_byte(&self, response: &Response) -> Option<u64> {
        let (first, size) = content_range(response)?;
        (size == "*" || size.parse() == Ok(self.size)).then_some(first)
    }
}

/// The first and last parts of `bytes FIRST-LAST/SIZE`.
pub(crate) fn content_range(response: &Response) -> Option<(u64, &str)> {
    let text = response.headers().get(CONTENT_RANGE)?.to_str().ok()?.strip_prefix("bytes ")?;
    let (range, size) = text.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, size))
}
