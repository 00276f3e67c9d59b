//! Serves HTTP on one connection of a guest, and sends each request on its way.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use coppice_net::{Route, canonical, is_host_name};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use crate::dial::Dialer;
use crate::drain;
use crate::evidence::Evidence;
use crate::gateway::Gateway;
use crate::message::{Body, Head, Io, Response, Result, Stop, strip_hop_by_hop, text};
use crate::packages::Dated;
use crate::recording;
use crate::tunnel::{self, Writer};
use crate::upstream::{Upgraded, Upstream};

/// With the limit on a guest's connections, these bound what it can make the node hold.
pub(crate) const WIDE_CONNECTIONS: usize = 16;
const WIDE_STREAMS: u32 = 100;
const NARROW_STREAMS: u32 = 4;
const MAX_BUFFER: usize = 128 << 10;

pub(crate) struct Connection {
    gateway: Arc<Gateway>,
    route: Arc<Route>,
    upstream: Upstream,
    /// Present if it came in TLS, with the server name that it gave.
    tls: Option<Option<String>>,
    /// The guest's end and the server's, once a request has made it a WebSocket.
    upgrade: Mutex<Option<(OnUpgrade, Body, Writer)>>,
}

impl Connection {
    pub(crate) async fn serve(
        dialer: &Arc<Dialer>,
        guest: Io,
        tls: Option<Option<String>>,
        is_http2: bool,
    ) -> io::Result<()> {
        let (gateway, route) =
            (dialer.gateway.clone(), dialer.route.clone().ok_or(io::ErrorKind::NotConnected)?);
        let upstream = Upstream::new(dialer.clone(), is_http2, tls.is_some());
        let this = Arc::new(Self { gateway, route, upstream, tls, upgrade: Mutex::default() });
        let (serving, guest) = (this.clone(), TokioIo::new(guest));
        let service = service_fn(move |request| {
            let this = serving.clone();
            Box::pin(async move { Ok::<_, Infallible>(this.handle(request).await) })
        });
        let served = if is_http2 {
            let mut server = http2::Builder::new(TokioExecutor::new());
            let wide = this.gateway.wide.try_acquire();
            let streams = if wide.is_ok() { WIDE_STREAMS } else { NARROW_STREAMS };
            server.max_concurrent_streams(streams).max_send_buf_size(MAX_BUFFER / 2);
            server.initial_stream_window_size(64 << 10).initial_connection_window_size(2 << 20);
            server.max_header_list_size(64 << 10).serve_connection(guest, service).await
        } else {
            let mut server = http1::Builder::new();
            server.title_case_headers(true).half_close(true).max_buf_size(MAX_BUFFER);
            server.serve_connection(guest, service).with_upgrades().await
        };
        // hyper has answered what it could not parse, and that answer should arrive.
        served.or_else(
            |error| if error.is_parse() { Ok(()) } else { Err(io::Error::other(error)) },
        )?;
        let Some((guest, from_server, to_server)) = this.upgrade.lock().take() else {
            return Ok(());
        };
        let guest = TokioIo::new(guest.await.map_err(io::Error::other)?);
        tunnel::relay(Box::new(guest), from_server, to_server).await
    }

    async fn handle(&self, mut request: Request<Incoming>) -> Response {
        let upgrade = hyper::upgrade::on(&mut request);
        let (parts, body) = request.into_parts();
        let (uri, objection) = self.target(&parts);
        let evidence = Evidence::new(&self.gateway, parts.method.as_str(), &uri.to_string());
        let mut head = Head { method: parts.method, uri, headers: parts.headers };
        let is_head = head.method == Method::HEAD;
        let is_websocket = text(&head.headers, header::UPGRADE).eq_ignore_ascii_case("websocket");
        strip_hop_by_hop(&mut head.headers);
        head.remove(&[header::HOST, header::EXPECT]);
        if is_websocket {
            head.headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
            head.headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        }
        if parts.version == Version::HTTP_2 {
            join_cookies(&mut head);
        }
        let (body, drain) = drain::lend(body.map_err(io::Error::other).boxed_unsync());
        let answer = async move {
            objection.map_or(Ok(()), Err)?;
            self.answer(head, body).await
        };
        let answer = answer.await;
        if answer.is_err() && parts.version == Version::HTTP_2 {
            drain.await;
        }
        // Counting a body hides its length, without which hyper would send it in chunks.
        let length =
            answer.as_ref().ok().and_then(|it| it.body().size_hint().exact()).filter(|&it| it > 0);
        let mut response = evidence.answer(answer);
        if is_head {
            // hyper would send it in HTTP/2.
            *response.body_mut() = Body::default();
        }
        if let Some(length) = length {
            response.headers_mut().entry(header::CONTENT_LENGTH).or_insert(length.into());
        }
        if let Some(to_server) = response.extensions_mut().remove().and_then(Upgraded::take) {
            *self.upgrade.lock() = Some((upgrade, std::mem::take(response.body_mut()), to_server));
        }
        response
    }

    /// The URL that a request is for, and why it may not be sent there, if it may not.
    fn target(&self, parts: &Parts) -> (Uri, Option<Stop>) {
        let in_headers = parts
            .headers
            .get_all(header::HOST)
            .iter()
            .map(|it| Authority::try_from(it.as_bytes()).ok());
        let named = parts.uri.authority().cloned().map(Some).into_iter().chain(in_headers);
        let is_host =
            |host: &String| is_host_name(host) || host.parse::<std::net::Ipv4Addr>().is_ok();
        let hosts: Vec<_> = named.map(|it| Some(canonical(it?.host())).filter(is_host)).collect();
        let server_name = self.tls.clone().flatten();
        let host = hosts.first().cloned().flatten().or(server_name.clone());
        let host = host.unwrap_or_else(|| self.route.asked.ip().to_string());
        let (scheme, usual_port) = if self.tls.is_some() { ("https", 443) } else { ("http", 80) };
        let port =
            Some(self.route.asked.port()).filter(|&it| it != usual_port).map(|it| format!(":{it}"));
        let path =
            parts.uri.path_and_query().map(|it| it.as_str()).filter(|it| it.starts_with('/'));
        let uri =
            format!("{scheme}://{host}{}{}", port.unwrap_or_default(), path.unwrap_or("/")).parse();
        let is_for_proxy = parts.version != Version::HTTP_2 && parts.uri.authority().is_some();
        let objection = if is_for_proxy || parts.method == Method::CONNECT {
            Some(Stop::refused(
                "it is meant for an HTTP proxy, and the gateway goes through none: unset http_proxy and https_proxy",
            ))
        } else if uri.is_err()
            || path.is_none()
            || hosts.iter().any(|it| it.as_ref() != Some(&host))
        {
            Some(Stop::refused("it does not name one host and a path"))
        } else {
            server_name.filter(|name| *name != host).map(|name| Stop {
                status: StatusCode::MISDIRECTED_REQUEST,
                reason: format!("its connection is to {name}, and its Host is {host}"),
            })
        };
        (uri.unwrap_or_default(), objection)
    }

    async fn answer(&self, head: Head, body: Body) -> Result<Response> {
        let (gateway, host, asked) = (&self.gateway, head.host(), self.route.asked);
        let (traffic, is_live) = (&gateway.client.traffic, gateway.is_live(host));
        gateway.check_rules(&head)?;
        let as_of = traffic.as_of.filter(|_| !is_live);
        let dated = as_of.map(|cutoff| Dated { gateway, upstream: &self.upstream, cutoff });
        let replay = traffic.replay.as_ref().filter(|_| !is_live);
        if replay.is_some() || dated.as_ref().is_some_and(|it| it.has_snapshot(&head)) {
            if !self.route.allows(host) {
                return Err(self.upstream.dialer.forbidden(host, asked.port()));
            }
        } else {
            // Without TLS, nothing would show that the guest's choice of an address is that host.
            let otherwise = (!gateway.is_strict() || head.is_https()).then_some(*asked.ip());
            self.upstream.dialer.locate(host, asked.port(), otherwise).await?;
        }
        let onwards = async |head, body| match &dated {
            Some(dated) => dated.answer(head, body).await,
            None => self.upstream.send(head, body).await,
        };
        match (replay, traffic.record.as_ref().filter(|_| !is_live)) {
            (Some(name), _) => recording::replay(gateway, name, head, body).await,
            (_, Some(name)) if !head.headers.contains_key(header::UPGRADE) => {
                let (recorder, head, body) = recording::Recorder::new(gateway, name, head, body);
                // A client goes on after the 404 of a date, and must do so in a replay too.
                let absent = |stop: Stop| {
                    if stop.status == StatusCode::NOT_FOUND {
                        Ok(stop.into_response())
                    } else {
                        Err(stop)
                    }
                };
                recorder.keep(onwards(head, body).await.or_else(absent)?).await
            }
            _ => onwards(head, body).await,
        }
    }
}

/// HTTP/2 may split them, and a server that speaks HTTP/1 expects one line.
fn join_cookies(head: &mut Head) {
    let cookies: Vec<_> =
        head.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if let (2.., Ok(joined)) = (cookies.len(), HeaderValue::from_bytes(&cookies.join(&b"; "[..]))) {
        head.headers.insert(header::COOKIE, joined);
    }
}
