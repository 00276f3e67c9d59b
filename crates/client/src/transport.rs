//! Requests and answers, as the control plane and envd have them in common.

use std::time::Duration;

use bytes::Bytes;
use coppice_protocol::api::ErrorBody;
use coppice_protocol::envd::connect;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A base URL, a pool of connections to it, and the headers that every request carries.
#[derive(Clone, Debug)]
pub struct Transport {
    http: reqwest::Client,
    base: Url,
    headers: HeaderMap,
    longest_body: usize,
}

impl Transport {
    pub fn new(url: &str) -> Result<Self> {
        let base = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.ok_or_else(|| Error::BadUrl(url.into()))?;
        let builder = || {
            // A redirect would carry the key or the token elsewhere.
            let mut http = reqwest::Client::builder()
                .http1_only()
                .connect_timeout(CONNECT_TIMEOUT)
                .redirect(reqwest::redirect::Policy::none());
            // reqwest's 30 seconds would also end an upload whose reader has merely stalled.
            #[cfg(target_os = "linux")]
            {
                http = http.tcp_user_timeout(None);
            }
            if is_direct(&base) {
                // Loading the system's certificates takes longer than most requests do.
                http = http.tls_certs_only([]);
            }
            if is_local(&base) { http.no_proxy() } else { http }
        };
        let http = coppice_http::client(builder, &[])
            .map_err(|e| Error::Unreachable { url: url.into(), source: e.into() });
        Ok(Self { http: http?, base, headers: HeaderMap::new(), longest_body: usize::MAX })
    }

    /// For answers that come from a guest.
    pub fn bounded(self) -> Self {
        Self { longest_body: connect::MAX_MESSAGE, ..self }
    }

    /// The same connections, for requests with these headers instead. Each is a name, a value,
    /// and what to call it in an error.
    pub fn with_headers(&self, headers: &[(&'static str, &str, &'static str)]) -> Result<Self> {
        let mut this = Self { headers: HeaderMap::new(), ..self.clone() };
        for &(name, value, what) in headers {
            let mut value = HeaderValue::from_str(value).map_err(|_| Error::BadHeader(what))?;
            value.set_sensitive(true);
            this.headers.insert(name, value);
        }
        Ok(this)
    }

    pub fn url(&self) -> &str {
        self.base.as_str().trim_end_matches('/')
    }

    /// Each element of `path` is one segment, whatever characters it has. `.` and `..` are dropped.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        self.http.request(method, url).headers(self.headers.clone())
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        self.accept(request.send().await.map_err(|error| self.failed(error))?).await
    }

    /// Turns any answer but a success into an error.
    pub async fn accept(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = self.body(response).await.unwrap_or_default();
        let message = match serde_json::from_slice::<ErrorBody>(&body) {
            Ok(error) => error.message,
            Err(_) => match serde_json::from_slice::<connect::Error>(&body) {
                Ok(error) => return Err(error.into()),
                Err(_) => {
                    let reason = status.canonical_reason().unwrap_or("an error");
                    format!("{} answered: {reason}", self.url())
                }
            },
        };
        Err(Error::Status { status: status.as_u16(), message })
    }

    pub async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.json(self.send(request).await?).await
    }

    pub async fn json<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        serde_json::from_slice(&self.body(response).await?).map_err(|error| self.malformed(error))
    }

    async fn body(&self, mut response: Response) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk(&mut response).await? {
            body.extend_from_slice(&chunk);
            if body.len() > self.longest_body {
                return Err(self.malformed("it is too long"));
            }
        }
        Ok(body)
    }

    pub async fn chunk(&self, response: &mut Response) -> Result<Option<Bytes>> {
        response.chunk().await.map_err(|error| self.failed(error))
    }

    /// Reports the innermost cause. The layers around it say nothing that a user can act on.
    pub fn failed(&self, error: reqwest::Error) -> Error {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
        let source = causes.last().map(ToString::to_string).unwrap_or_default();
        if error.is_connect() { self.unreachable(source) } else { self.broken(source) }
    }

    pub fn unreachable(&self, source: impl ToString) -> Error {
        Error::Unreachable { url: self.url().into(), source: source.to_string().into() }
    }

    pub fn broken(&self, source: impl ToString) -> Error {
        Error::Broken { url: self.url().into(), source: source.to_string().into() }
    }

    pub fn malformed(&self, source: impl ToString) -> Error {
        Error::Malformed { url: self.url().into(), source: source.to_string().into() }
    }
}

fn is_local(url: &Url) -> bool {
    coppice_http::is_loopback(url)
        || coppice_http::address(url).is_some_and(|it| it.is_unspecified())
}

/// Whether requests to `url` are sure to go over plain TCP, with no proxy between.
pub fn is_direct(url: &Url) -> bool {
    let proxies = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"];
    url.scheme() == "http"
        && (is_local(url) || proxies.iter().all(|name| std::env::var_os(name).is_none()))
}
