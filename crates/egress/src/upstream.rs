//! Reaches the servers that a guest asks for, and adds the headers of its rules on the way.

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use coppice_net::{Destination, Route, Unreachable};
use coppice_protocol::error_chain;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use hyper::header::{self, HeaderValue};
use hyper::rt::ReadBufCursor;
use hyper::{Request, StatusCode, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::gateway::Gateway;
use crate::mask::Mask;
use crate::message::{self, Body, Head, Io, Response, Result, Stop, strip_hop_by_hop, text};
use crate::service::Gateways;
use crate::tunnel::{self, Writer};

const OPEN_LIMIT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 8;
/// How many hosts one connection of a guest remembers the addresses of.
const PLACES_KEPT: usize = 64;

pub(crate) fn connector(roots: Arc<RootCertStore>, protocols: &[&str]) -> io::Result<TlsConnector> {
    let config = ClientConfig::builder_with_provider(coppice_http::tls_provider());
    let config = config.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    let mut config = config.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|&it| it.into()).collect();
    Ok(Arc::new(config).into())
}

/// They trust the host's CAs and the operator's, and differ in the protocols that they offer.
pub(crate) struct Connectors {
    pub(crate) plain: TlsConnector,
    http1: TlsConnector,
    http2: TlsConnector,
}

impl Connectors {
    pub(crate) async fn of(shared: &Gateways) -> io::Result<&Self> {
        let load = async || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                coppice_supervise::unblock(rustls_native_certs::load_native_certs).await?.certs,
            );
            roots.add_parsable_certificates(shared.config.authorities.clone());
            let offering = |protocols| connector(roots.clone().into(), protocols);
            Ok(Self {
                plain: offering(&[])?,
                http1: offering(&["http/1.1"])?,
                http2: offering(&["h2", "http/1.1"])?,
            })
        };
        shared.connectors.get_or_try_init(load).await
    }
}

/// What is to be spoken inside TLS.
#[derive(Clone, Copy)]
pub(crate) enum Protocol {
    Http1,
    /// Or else HTTP/1.
    Http2,
    Other,
}

/// Opens connections for one connection of a guest.
pub(crate) struct Dialer {
    pub(crate) gateway: Arc<Gateway>,
    /// Without one it connects as the node, to a server that the operator has named.
    pub(crate) route: Option<Arc<Route>>,
    places: Mutex<HashMap<(String, u16), Vec<Destination>>>,
}

impl Dialer {
    pub(crate) fn new(gateway: Arc<Gateway>, route: Option<Arc<Route>>) -> Self {
        Self { gateway, route, places: Mutex::default() }
    }

    pub(crate) fn forbidden(&self, host: &str, port: u16) -> Stop {
        self.route.iter().for_each(|route| route.note_refusal(host, port));
        Stop::refused(format!("the network policy does not allow {host}:{port}"))
    }

    /// Where the policy lets it reach `host`. Later connections go there too.
    pub(crate) async fn locate(
        &self,
        host: &str,
        port: u16,
        otherwise: Option<Ipv4Addr>,
    ) -> Result<Vec<Destination>> {
        let (key, Some(route)) = ((host.to_owned(), port), &self.route) else {
            return Ok(Vec::new());
        };
        if let Some(known) = self.places.lock().get(&key) {
            return Ok(known.clone());
        }
        let found = route.find(host, port, otherwise).await.map_err(|why| match why {
            Unreachable::Forbidden => self.forbidden(host, port),
            Unreachable::Unknown => {
                Stop::failed(format!("the node's name servers do not know {host}"))
            }
        })?;
        let mut places = self.places.lock();
        if places.len() < PLACES_KEPT {
            places.insert(key, found.clone());
        }
        Ok(found)
    }

    async fn connect(&self, host: &str, port: u16) -> Result<Io> {
        let failed = |error: io::Error| {
            Stop::failed(format!("cannot connect to {host}:{port}: {}", error_chain(&error)))
        };
        let Some(route) = &self.route else {
            return Ok(Box::new(TcpStream::connect((host, port)).await.map_err(failed)?));
        };
        let (Gateway { shared, client, proxy, .. }, mut last) =
            (&*self.gateway, io::ErrorKind::NotFound.into());
        for to in self.locate(host, port, None).await? {
            let opened = match proxy.as_ref().filter(|_| !to.is_local) {
                Some(proxy) => {
                    (proxy.connect((shared, &client.owner), route, &to).await).map_err(|error| {
                        io::Error::other(format!("its proxy failed: {}", error_chain(&error)))
                    })
                }
                None => route.connect(to.address).await.map(|stream| Box::new(stream) as Io),
            };
            match opened {
                Ok(stream) => return Ok(stream),
                Err(error) => last = error,
            }
        }
        Err(failed(last))
    }

    /// With `tls`, the server's certificate is verified for `host`. Also says if it chose HTTP/2.
    pub(crate) async fn open(
        &self,
        host: &str,
        port: u16,
        tls: Option<Protocol>,
    ) -> Result<(Io, bool)> {
        let open = async {
            let stream = self.connect(host, port).await?;
            let Some(protocol) = tls else { return Ok((stream, false)) };
            let Connectors { plain, http1, http2 } = Connectors::of(&self.gateway.shared).await?;
            let connector = match protocol {
                Protocol::Http1 => http1,
                Protocol::Http2 => http2,
                Protocol::Other => plain,
            };
            let stream = connector.connect(ServerName::try_from(host.to_owned())?, stream).await;
            let stream =
                stream.map_err(|error| Stop::failed(format!("TLS with {host} failed: {error}")))?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Ok((Box::new(stream) as Io, is_http2))
        };
        timeout(OPEN_LIMIT, open)
            .await
            .unwrap_or_else(|_| Err(Stop::failed(format!("{host}:{port} does not answer"))))
    }
}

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
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
            (head.method, head.uri, head.headers);
        let mut answer = self.client.request(request).await.map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or_else(|| error.to_string(), error_chain);
            Stop::failed(if error.is_connect() {
                cause
            } else {
                format!("{host} gave no answer: {cause}")
            })
        })?;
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
