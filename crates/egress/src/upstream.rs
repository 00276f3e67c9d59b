//! Sends requests to their servers, and adds the headers of the sandbox's rules on the way.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use coppice_protocol::error_chain;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::rt::ReadBufCursor;
use hyper::{Request, StatusCode, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;

use crate::dial::{Dialer, HTTP2_WINDOW, Protocol};
use crate::gateway::Gateway;
use crate::mask::Mask;
use crate::message::{self, Body, Head, Io, Response, Result, Stop, strip_hop_by_hop, text};
use crate::tunnel::{self, Writer};

const IDLE_LIMIT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 8;

/// A [`Dialer`] as hyper's client wants it.
#[derive(Clone)]
struct Connect(Arc<Dialer>, Protocol);

struct Opened(TokioIo<Io>, bool);

impl tower_service::Service<Uri> for Connect {
    type Response = Opened;
    type Error = String;
    type Future = BoxFuture<'static, std::result::Result<Opened, String>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<std::result::Result<(), String>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let Self(dialer, protocol) = self.clone();
        Box::pin(async move {
            let tls = message::is_https(&uri).then_some(protocol);
            let opened =
                dialer.open(uri.host().unwrap_or_default(), message::port(&uri), tls).await;
            opened
                .map(|(stream, is_http2)| Opened(TokioIo::new(stream), is_http2))
                .map_err(|stop| stop.reason)
        })
    }
}

impl Connection for Opened {
    fn connected(&self) -> Connected {
        if self.1 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl hyper::rt::Read for Opened {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(cx, buffer) {
            // Many servers close without telling TLS. HTTP's own lengths show what was cut short.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            polled => polled,
        }
    }
}

impl hyper::rt::Write for Opened {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// In the extensions of a 101: the way to the server. The body is the way from it.
#[derive(Clone)]
pub(crate) struct Upgraded(Arc<Mutex<Option<Writer>>>);

impl Upgraded {
    pub(crate) fn take(self) -> Option<Writer> {
        self.0.lock().take()
    }
}

/// Its connections are those of one connection of a guest, so no two sandboxes share any.
pub(crate) struct Upstream {
    pub(crate) dialer: Arc<Dialer>,
    client: Client<Connect, Body>,
}

impl Upstream {
    /// Servers are offered the HTTP that the guest speaks.
    pub(crate) fn new(dialer: Arc<Dialer>, is_http2: bool, has_tls: bool) -> Self {
        let mut client = Client::builder(TokioExecutor::new());
        client
            .http1_title_case_headers(true)
            .http1_max_buf_size(256 << 10)
            .pool_max_idle_per_host(8);
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_LIMIT);
        // Some streams can then wait for their guest without holding up the others.
        let window = if has_tls { HTTP2_WINDOW } else { 1 << 20 };
        client
            .http2_initial_connection_window_size(window)
            .http2_initial_stream_window_size(window / 8);
        client.http2_only(is_http2 && !has_tls);
        let protocol = if is_http2 { Protocol::Http2 } else { Protocol::Http1 };
        Self { client: client.build(Connect(dialer.clone(), protocol)), dialer }
    }

    /// Sets the headers of the host's rules, and returns what must not come back from that host.
    async fn transform(&self, head: &mut Head) -> Result<Mask> {
        let (Gateway { shared, client, rules, .. }, mut secrets) =
            (&*self.dialer.gateway, Vec::new());
        // Only a verified certificate shows that the server is the host which the rules are for.
        let is_verified = head.is_https() && self.dialer.route.is_some();
        for rule in if is_verified { rules.of(head.host()) } else { &[] } {
            for (name, template) in &rule.headers {
                let mut value = String::new();
                for (text, reference) in template.parts() {
                    value += text;
                    if let Some(reference) = reference {
                        let secret = shared.secrets.value(&client.owner, reference).await.map_err(
                            |error| match error {
                                coppice_model::Error::Invalid(why) => Stop::refused(why),
                                other => other.into(),
                            },
                        )?;
                        value += &secret;
                        secrets.push(secret);
                    }
                }
                if !rule.matches(head)? {
                    continue;
                }
                let is_asked_for = head.headers.get_all(name).iter().eq([template.0.as_str()]);
                head.headers.remove(name);
                if is_asked_for || !template.is_random() {
                    let mut value = HeaderValue::from_str(&value)?;
                    value.set_sensitive(true);
                    head.headers.insert(name, value);
                }
            }
        }
        Ok(Mask::new(&secrets))
    }

    /// A server may close a kept connection just as a request is sent on it. Its guest would send that
    /// again, if it were harmless to, and so does this.
    async fn request(&self, head: &Head, mut body: Body) -> Result<hyper::Response<Incoming>> {
        let mut may_repeat = head.is_read() && body.is_end_stream();
        loop {
            let mut request = Request::new(std::mem::take(&mut body));
            (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
                (head.method.clone(), head.uri.clone(), head.headers.clone());
            let error = match self.client.request(request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let cause =
                std::error::Error::source(&error).map_or_else(|| error.to_string(), error_chain);
            if error.is_connect() {
                return Err(Stop::failed(cause));
            } else if !std::mem::take(&mut may_repeat) {
                return Err(Stop::failed(format!("{} gave no answer: {cause}", head.host())));
            }
        }
    }

    pub(crate) async fn send(&self, mut head: Head, body: Body) -> Result<Response> {
        self.dialer.locate(head.host(), message::port(&head.uri), None).await?;
        let mask = self.transform(&mut head).await?;
        if !mask.is_empty() {
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
            head.headers.remove("grpc-accept-encoding");
        }
        let (host, wants_upgrade) =
            (head.host().to_owned(), head.headers.contains_key(header::UPGRADE));
        let mut answer = self.request(&head, body).await?;
        let upgrade = (answer.status() == StatusCode::SWITCHING_PROTOCOLS)
            .then(|| hyper::upgrade::on(&mut answer));
        let (parts, body) = answer.into_parts();
        let mut response = message::response(
            parts.status,
            parts.headers,
            body.map_err(io::Error::other).boxed_unsync(),
        );
        match upgrade {
            Some(upgrade) if wants_upgrade => {
                let (from_server, to_server) =
                    tunnel::split(Box::new(TokioIo::new(upgrade.await?)));
                *response.body_mut() = from_server;
                response.extensions_mut().insert(Upgraded(Arc::new(Some(to_server).into())));
            }
            Some(_) => return Err(Stop::failed(format!("{host} switched protocols unasked"))),
            None => strip_hop_by_hop(response.headers_mut()),
        }
        // It would send the guest to HTTP/3, which does not pass the gateway.
        response.headers_mut().remove(header::ALT_SVC);
        let is_encoded =
            !matches!(text(response.headers(), header::CONTENT_ENCODING), "" | "identity");
        if is_encoded && !mask.is_empty() && !response.body().is_end_stream() {
            return Err(Stop::failed(format!(
                "{host} compressed its answer unasked, which could hide a secret in it"
            )));
        }
        Ok(mask.apply(response))
    }

    /// A request of the gateway's own, which follows redirects as far as the sandbox could.
    pub(crate) async fn fetch(&self, mut head: Head) -> Result<Response> {
        for _ in 0..MAX_REDIRECTS {
            if self.dialer.route.is_some() {
                self.dialer.gateway.check_rules(&head)?;
            }
            let response = self.send(head.clone(), Body::default()).await?;
            let location =
                Some(text(response.headers(), header::LOCATION)).filter(|it| !it.is_empty());
            match location
                .filter(|_| response.status().is_redirection())
                .and_then(|it| head.get(it))
            {
                Some(next) => head = next,
                None => return Ok(response),
            }
        }
        Err(Stop::failed(format!("it was redirected {MAX_REDIRECTS} times")))
    }
}
