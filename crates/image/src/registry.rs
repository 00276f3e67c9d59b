//! A client for one repository of an OCI registry.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use reqwest::header::ACCEPT;
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use crate::access::Access;
use crate::auth::Authorization;
use crate::digest::Digest;
use crate::download::Download;
use crate::error::{Error, Result};
use crate::fetcher::{Bounds, client_for, unreachable};
use crate::manifest::{self, Document, MAX_DOCUMENT, MAX_NESTING, Manifest};
use crate::reference::Reference;
use crate::retry::{Backoff, LONGEST_WAIT};

pub(crate) const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const DIGEST_HEADER: &str = "docker-content-digest";

pub struct Registry {
    pub(crate) client: Client,
    pub(crate) bounds: Bounds,
    pub(crate) reference: Reference,
    pub(crate) access: Access,
    pub(crate) is_pushing: bool,
    /// Another mirror can be asked, and this one has not answered yet. So if no connection to it
    /// can be made, that is not tried again.
    pub(crate) is_dispensable: AtomicBool,
    authorization: tokio::sync::Mutex<Arc<Authorization>>,
    /// No request is sent before this, since the registry asked for that.
    quiet_until: Mutex<Instant>,
}

impl Registry {
    pub(crate) async fn open(
        reference: Reference,
        access: Access,
        is_pushing: bool,
    ) -> Result<Self> {
        let open = move || {
            let (client, bounds) = client_for(&reference.origin, &access, is_pushing)?;
            let (is_dispensable, authorization) = Default::default();
            let quiet_until = Mutex::new(Instant::now());
            Ok(Self {
                client,
                bounds,
                reference,
                access,
                is_pushing,
                is_dispensable,
                authorization,
                quiet_until,
            })
        };
        spawn_blocking(open).await?
    }

    /// The digest that the reference has now. It asks with HEAD, which Docker Hub does not count
    /// as a pull, and with GET only if that gives no digest.
    pub(crate) async fn digest(&self) -> Result<Digest> {
        let url = self.url(&self.manifest_path(self.reference.digest));
        let head = || Ok(self.client.head(&url).header(ACCEPT, MANIFEST_TYPES));
        let (response, used) = self.exchange(head).await?;
        if !matches!(response.status().as_u16(), 400 | 405 | 501) {
            let response = self.accept(response, &used, &self.image_name()).await?;
            let header = response.headers().get(DIGEST_HEADER);
            let named = header.and_then(|value| Digest::parse(value.to_str().ok()?));
            if let Some(digest) = self.reference.digest.or(named) {
                return Ok(digest);
            }
        }
        Ok(self.document(self.reference.digest).await?.1)
    }

    /// The manifest for this machine, and the digest of the reference, which may be an index's.
    pub(crate) async fn manifest(&self) -> Result<(Manifest, Digest)> {
        let (mut bytes, digest) = self.document(self.reference.digest).await?;
        for _ in 0..=MAX_NESTING {
            let entry = match Document::parse(&bytes)? {
                Document::Index(entries) => manifest::choose(&entries)?.digest,
                Document::Manifest(manifest) => return Ok((manifest, digest)),
            };
            (bytes, _) = self.document(Some(entry)).await?;
        }
        Err(Error::invalid("the image's indexes are nested too deeply"))
    }

    /// The manifest or index that has this digest, or else the reference's tag, and its digest.
    async fn document(&self, digest: Option<Digest>) -> Result<(Vec<u8>, Digest)> {
        let download = Download::start(self, self.manifest_path(digest), self.image_name()).await?;
        let bytes = download.document("the manifest").await?;
        let actual = Digest::of(&bytes);
        digest.map_or(Ok(()), |digest| digest.verify("the manifest", actual))?;
        Ok((bytes, actual))
    }

    fn manifest_path(&self, digest: Option<Digest>) -> String {
        format!("manifests/{}", digest.map_or_else(|| self.reference.tag.clone(), String::from))
    }

    fn image_name(&self) -> String {
        format!("image {}", self.reference)
    }

    pub(crate) async fn config(&self, digest: Digest) -> Result<Vec<u8>> {
        let bytes = Download::blob(self, digest).await?.document("the configuration").await?;
        digest.verify("the configuration", Digest::of(&bytes)).map(|()| bytes)
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("{}v2/{}/{path}", self.reference.origin, self.reference.repository)
    }

    /// Sends a request until it has a final answer, which must be a success.
    pub(crate) async fn call(
        &self,
        request: impl Fn() -> Result<RequestBuilder>,
        what: &str,
    ) -> Result<Response> {
        let (response, used) = self.exchange(request).await?;
        self.accept(response, &used, what).await
    }

    /// Sends a request until it has a final answer. Returns that, and the login that it was for.
    async fn exchange(
        &self,
        request: impl Fn() -> Result<RequestBuilder>,
    ) -> Result<(Response, Arc<Authorization>)> {
        let (mut backoff, mut may_log_in) = (Backoff::default(), true);
        loop {
            let quiet_until = *self.quiet_until.lock();
            let wait = quiet_until.saturating_duration_since(Instant::now());
            if wait > LONGEST_WAIT {
                let seconds = wait.as_secs();
                return Err(self.misbehaved(&format!("it asked for no requests for {seconds} s")));
            } else if !wait.is_zero() {
                sleep_until(quiet_until).await;
            }
            let used = self.authorization.lock().await.clone();
            let response = match self.send(self.sign(request()?, &used)?).await {
                Ok(response) => response,
                Err(error) if self.is_dispensable.load(Relaxed) => return Err(error),
                Err(error) => {
                    backoff.after_error(error).await?;
                    may_log_in = true;
                    continue;
                }
            };
            self.is_dispensable.store(false, Relaxed);
            // Only the registry may ask for credentials, not a server that it redirects to.
            if response.status() == StatusCode::UNAUTHORIZED
                && response.url().origin() == self.reference.origin.origin()
                && std::mem::take(&mut may_log_in)
            {
                // This also replaces an expired token, once for all the requests that had it.
                let mut current = self.authorization.lock().await;
                if Arc::ptr_eq(&current, &used) {
                    *current = Arc::new(self.answer(&response).await?);
                }
            } else if let Some(pause) = backoff.pause_after(&response) {
                let mut quiet_until = self.quiet_until.lock();
                *quiet_until = (Instant::now() + pause).max(*quiet_until);
                may_log_in = true;
            } else {
                return Ok((response, used));
            }
        }
    }

    /// Credentials go to the registry alone, and not to a place that it names for an upload.
    fn sign(&self, request: RequestBuilder, login: &Authorization) -> Result<RequestBuilder> {
        let (client, request) = request.build_split();
        let request = request.map_err(|error| self.failed(error))?;
        let is_ours = request.url().origin() == self.reference.origin.origin();
        let request = RequestBuilder::from_parts(client, request);
        Ok(if is_ours { login.sign(request) } else { request })
    }

    /// One try, with its redirects.
    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let registry = self.reference.registry.clone();
        self.bounds.send(request).await.map_err(|source| Error::Unreachable { registry, source })
    }

    async fn accept(
        &self,
        response: Response,
        used: &Authorization,
        what: &str,
    ) -> Result<Response> {
        let registry = &self.reference.registry;
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => {
                Err(Error::NotFound(format!("the registry {registry} has no {what}")))
            }
            // Registries with tokens answer alike for what is private and what is missing.
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if used.token.is_some() => {
                let message = format!("the registry {registry} has no {what}, or denies access");
                Err(Error::NotFound(message))
            }
            _ => Err(self.refusal(response, used).await),
        }
    }

    pub(crate) async fn body(&self, mut response: Response, what: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.failed(error))? {
            bytes.extend(chunk);
            if bytes.len() as u64 > MAX_DOCUMENT {
                return Err(manifest::too_large(what));
            }
        }
        Ok(bytes)
    }

    pub(crate) async fn refusal(&self, response: Response, used: &Authorization) -> Error {
        let status = response.status();
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            let cause = match &used.credentials {
                Some(it) => format!("refused the credentials of {:?}", it.username),
                None => "needs credentials".into(),
            };
            return Error::invalid(format!("the registry {} {cause}", self.reference.registry));
        }
        let body = self.body(response, "the answer").await.unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let detail = body["errors"][0]["message"].as_str().map(|text| format!(" ({text:.300})"));
        self.misbehaved(&format!("it answered {status}{}", detail.unwrap_or_default()))
    }

    pub(crate) fn failed(&self, error: reqwest::Error) -> Error {
        unreachable(&self.reference.registry, error)
    }

    pub(crate) fn wrong_range(&self) -> Error {
        self.misbehaved("it answered with another range than was asked for")
    }

    pub(crate) fn misbehaved(&self, how: &str) -> Error {
        Error::Unreachable { registry: self.reference.registry.clone(), source: how.into() }
    }
}
