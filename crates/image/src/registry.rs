//! A client for one repository of an OCI registry.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use reqwest::header::{ACCEPT, RETRY_AFTER};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use crate::access::Access;
use crate::auth::Authorization;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::fetcher::{Bounds, Fetcher, unreachable};
use crate::manifest::{self, Document, MAX_DOCUMENT, MAX_NESTING, Manifest};
use crate::reference::Reference;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
/// The pauses after a 429 or a 5xx that names none.
const BACKOFF_MS: [u64; 4] = [100, 300, 900, 2700];
/// A request fails rather than wait longer than this for a `Retry-After`.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub struct Registry {
    pub(crate) client: Client,
    pub(crate) bounds: Bounds,
    pub(crate) reference: Reference,
    pub(crate) access: Access,
    pub(crate) is_pushing: bool,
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
            let Fetcher { client, bounds } = Fetcher::new(&reference.origin, &access, is_pushing)?;
            let (authorization, quiet_until) = (Default::default(), Mutex::new(Instant::now()));
            Ok(Self { client, bounds, reference, access, is_pushing, authorization, quiet_until })
        };
        spawn_blocking(open).await?
    }

    /// The manifest for this machine, and its digest: that of `digest`, or else of the reference.
    pub(crate) async fn manifest(&self, digest: Option<Digest>) -> Result<(Manifest, Digest)> {
        let mut digest = digest.or(self.reference.digest);
        for _ in 0..=MAX_NESTING {
            let name = digest.map_or_else(|| self.reference.tag.clone(), String::from);
            let what = format!("image {}", self.reference);
            let bytes = self.document(&format!("manifests/{name}"), &what).await?;
            let actual = Digest::of(&bytes);
            digest.map_or(Ok(()), |digest| digest.verify("the manifest", actual))?;
            match Document::parse(&bytes)? {
                Document::Index(entries) => digest = Some(manifest::choose(&entries)?.digest),
                Document::Manifest(manifest) => return Ok((manifest, actual)),
            }
        }
        Err(Error::invalid("the image's indexes are nested too deeply"))
    }

    /// A manifest or an index.
    pub(crate) async fn document(&self, path: &str, what: &str) -> Result<Vec<u8>> {
        let request = || Ok(self.client.get(self.url(path)).header(ACCEPT, MANIFEST_TYPES));
        self.body(self.call(request, what).await?, "the manifest").await
    }

    pub(crate) async fn config(&self, digest: Digest) -> Result<Vec<u8>> {
        let bytes = self.body(self.blob(digest).await?, "the configuration").await?;
        digest.verify("the configuration", Digest::of(&bytes)).map(|()| bytes)
    }

    /// Starts a download, which the caller verifies.
    pub(crate) async fn blob(&self, digest: Digest) -> Result<Response> {
        let request = || Ok(self.client.get(self.url(&format!("blobs/{digest}"))));
        self.call(request, &format!("blob {digest}")).await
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
        let (mut pauses, mut may_log_in) = (BACKOFF_MS.into_iter(), true);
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
            let response = self.send(request()?, &used).await?;
            let status = response.status();
            // Only the registry may ask for credentials, not a server that it redirects to.
            if status == StatusCode::UNAUTHORIZED
                && response.url().origin() == self.reference.origin.origin()
                && std::mem::take(&mut may_log_in)
            {
                // This also replaces an expired token, once for all the requests that had it.
                let mut current = self.authorization.lock().await;
                if Arc::ptr_eq(&current, &used) {
                    *current = Arc::new(self.answer(&response).await?);
                }
            } else if is_passing(status)
                && let Some(pause) = pauses.next()
            {
                let pause = retry_after(&response).unwrap_or(Duration::from_millis(pause));
                let mut quiet_until = self.quiet_until.lock();
                *quiet_until = (Instant::now() + pause).max(*quiet_until);
                may_log_in = true;
            } else {
                return self.accept(response, &used, what).await;
            }
        }
    }

    /// Credentials go to the registry alone, and not to a place that it names for an upload.
    async fn send(&self, request: RequestBuilder, login: &Authorization) -> Result<Response> {
        let (client, request) = request.build_split();
        let request = request.map_err(|error| self.failed(error))?;
        let is_ours = request.url().origin() == self.reference.origin.origin();
        let request = RequestBuilder::from_parts(client, request);
        let request = if is_ours { login.sign(request) } else { request };
        request.send().await.map_err(|error| self.failed(error))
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

    pub(crate) fn misbehaved(&self, how: &str) -> Error {
        Error::Unreachable { registry: self.reference.registry.clone(), source: how.into() }
    }
}

fn is_passing(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504)
}

/// It is a number of seconds or a date. More than an hour counts as an hour.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    Some(text.parse().ok().map(Duration::from_secs).or_else(date)?.min(Duration::from_secs(3600)))
}
