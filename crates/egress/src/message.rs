//! What every part needs of requests and answers.

use std::io;

use bytes::Bytes;
use coppice_protocol::egress::Outcome;
use coppice_protocol::error_chain;
use futures_util::{Stream, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, AsHeaderName, HeaderName, HeaderValue};
use hyper::{HeaderMap, Method, StatusCode, Uri};
use tokio::io::{AsyncRead, AsyncWrite};

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;
/// Its extensions have an [`Outcome`], unless that is `Live`.
pub(crate) type Response = hyper::Response<Body>;
pub(crate) type Result<T> = std::result::Result<T, Stop>;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub(crate) type Io = Box<dyn Duplex>;

/// A request without its body.
#[derive(Clone)]
pub(crate) struct Head {
    pub(crate) method: Method,
    /// Absolute, with a canonical host, and with a port only if that is not the scheme's.
    pub(crate) uri: Uri,
    pub(crate) headers: HeaderMap,
}

impl Head {
    pub(crate) fn host(&self) -> &str {
        self.uri.host().unwrap_or_default()
    }

    pub(crate) fn is_https(&self) -> bool {
        is_https(&self.uri)
    }

    pub(crate) fn is_read(&self) -> bool {
        matches!(self.method, Method::GET | Method::HEAD)
    }

    pub(crate) fn remove(&mut self, names: &[HeaderName]) {
        for name in names {
            self.headers.remove(name);
        }
    }

    /// A `GET` of a URL that is relative to this one's. Another origin gets no credentials.
    pub(crate) fn get(&self, reference: &str) -> Option<Self> {
        let mut url = url::Url::parse(&self.uri.to_string()).ok()?.join(reference).ok()?;
        url.set_fragment(None);
        url.set_username("").and(url.set_password(None)).ok()?;
        url.set_host(Some(&coppice_net::canonical(url.host_str()?))).ok()?;
        let uri: Uri =
            url.as_str().parse().ok().filter(|_| matches!(url.scheme(), "http" | "https"))?;
        let is_same = (uri.scheme(), uri.authority()) == (self.uri.scheme(), self.uri.authority());
        let is_kept = |name: &HeaderName| {
            [header::USER_AGENT, header::ACCEPT].contains(name)
                || is_same && crate::credentials::is_header(name)
        };
        let kept = self.headers.iter().filter(|(name, _)| is_kept(name));
        let headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        Some(Self { method: Method::GET, uri, headers })
    }
}

pub(crate) fn is_https(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

pub(crate) fn port(uri: &Uri) -> u16 {
    uri.port_u16().unwrap_or(if is_https(uri) { 443 } else { 80 })
}

/// Empty if it is absent, or no text.
pub(crate) fn text(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    text(headers, header::CONTENT_LENGTH).parse().ok()
}

/// Removes the headers that are about one connection.
pub(crate) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let named = text(headers, header::CONNECTION).to_owned();
    let always = "connection,keep-alive,proxy-connection,transfer-encoding,upgrade,http2-settings";
    for name in named.split(',').chain(always.split(',')).map(str::trim) {
        // Without it the message would have other bounds.
        if !name.eq_ignore_ascii_case("content-length") {
            headers.remove(name);
        }
    }
}

/// A path decoded and without empty segments and `.`, unless servers could disagree on what it names.
pub fn plain_path(path: &str) -> Option<String> {
    let decoded = percent_encoding::percent_decode_str(path).decode_utf8().ok()?;
    let is_encoded_twice = percent_encoding::percent_decode_str(&decoded).ne(decoded.bytes());
    let is_odd = |it: char| it.is_control() || "\\;?#".contains(it);
    let segments = || decoded.split('/').filter(|it| !matches!(*it, "" | "."));
    if is_encoded_twice
        || decoded.contains(is_odd)
        || segments().any(|it| matches!(it.trim(), "." | ".."))
    {
        return None;
    }
    let end = if decoded.ends_with('/') || decoded.ends_with("/.") { "/" } else { "" };
    Some(segments().flat_map(|segment| ["/", segment]).chain([end]).collect())
}

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub(crate) fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

pub(crate) fn response(status: StatusCode, headers: HeaderMap, body: Body) -> Response {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

/// Why a request gets an answer of the gateway's own.
#[derive(Clone, Debug)]
pub(crate) struct Stop {
    pub(crate) status: StatusCode,
    pub(crate) reason: String,
}

impl Stop {
    pub(crate) fn refused(reason: impl Into<String>) -> Self {
        Self { status: StatusCode::FORBIDDEN, reason: reason.into() }
    }

    pub(crate) fn failed(reason: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, reason: reason.into() }
    }

    pub(crate) fn unclear_path() -> Self {
        Self::refused("its path has `..`, `;` or the like, which servers read in different ways")
    }

    pub(crate) fn outcome(&self) -> Outcome {
        if self.status.is_server_error() { Outcome::Failed } else { Outcome::Refused }
    }

    /// Most package managers show only the status line, and npm only an `error` in JSON.
    pub(crate) fn into_response(self) -> Response {
        let said = format!("Coppice {} this request: {:.1000}", self.outcome(), self.reason);
        let json = [(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))];
        let body = whole(format!("{}\n", serde_json::json!({"error": said})));
        let mut response = response(self.status, json.into_iter().collect(), body);
        response.extensions_mut().insert(self.outcome());
        let line = said.replace(|it: char| !it.is_ascii_graphic(), " ");
        if let Ok(phrase) = ReasonPhrase::try_from(line) {
            response.extensions_mut().insert(phrase);
        }
        response
    }
}

impl<E: std::error::Error + 'static> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::failed(error_chain(&error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_one_reading_or_none() {
        assert_eq!(plain_path("//a/./%40b%2fc//").unwrap(), "/a/@b/c/");
        assert_eq!(plain_path("/").unwrap(), "/");
        for path in
            ["/a/../b", "/a/%2e%2E/b", "/a%252fb", "/a;b", "/a%00", "/a%5cb", "/a%3f", "/%ff"]
        {
            assert_eq!(plain_path(path), None, "{path}");
        }
    }
}
