//! One sandbox's gateway: it tells what a connection carries, and ends its TLS.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::time::Duration;

use coppice_net::{Bars, Greeting, Route, Serving, canonical, read_greeting};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use crate::connection::Connection;
use crate::dial::Dialer;
use crate::evidence::Evidence;
use crate::message::{self, Head, Io, Stop};
use crate::proxy::Proxy;
use crate::rules::{RuleSet, fit};
use crate::service::{Client, Gateways, inspects};
use crate::socket::Allowance;
use crate::tunnel::Tunnel;

/// After this a connection that has said too little counts as not HTTP.
const GREETING_LIMIT: Duration = Duration::from_secs(20);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(120);
const TLS_HANDSHAKE: u8 = 22;

pub(crate) struct Gateway {
    pub(crate) shared: Arc<Gateways>,
    pub(crate) client: Client,
    pub(crate) settings: String,
    pub(crate) rules: RuleSet,
    pub(crate) labelled_rules: RuleSet,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) sockets: Allowance,
    /// For the connections that may have many streams.
    pub(crate) wide: Semaphore,
}

impl coppice_net::Gateway for Gateway {
    fn serve(self: Arc<Self>, guest: TcpStream, route: Arc<Route>) -> Serving {
        Box::pin(self.accept(Box::new(guest), route))
    }

    fn stands_in_for(&self, name: &str) -> bool {
        let (traffic, snapshots) = (&self.client.traffic, &self.shared.config.apt_snapshots);
        let has_snapshot = traffic.as_of.is_some() && snapshots.iter().any(|it| it.host == name);
        (traffic.replay.is_some() || has_snapshot) && !self.is_live(name)
    }

    fn bars(&self) -> Bars {
        match (self.is_strict(), self.inspects()) {
            _ if self.client.traffic.replay.is_some() => Bars::All,
            (true, _) => Bars::AllButDns,
            (false, true) => Bars::Quic,
            (false, false) => Bars::Nothing,
        }
    }

    fn settings(&self) -> &str {
        &self.settings
    }
}

/// What a connection turned out to carry.
enum Carried {
    Http1,
    Http2,
    /// With its server name, if it has one.
    Tls(Option<String>),
    /// With the connection to its server, if one has been opened.
    Other(Option<Io>),
}

impl Gateway {
    fn inspects(&self) -> bool {
        inspects(&self.client.egress, &self.client.traffic)
    }

    /// Whether what it cannot read could undo what it is there for.
    pub(crate) fn is_strict(&self) -> bool {
        let traffic = &self.client.traffic;
        traffic.replay.is_some()
            || traffic.as_of.is_some()
            || self.rules.restricts()
            || self.labelled_rules.restricts()
    }

    pub(crate) fn is_live(&self, host: &str) -> bool {
        self.client.traffic.live.iter().any(|pattern| fit(pattern, host).is_some())
    }

    /// Whether connections to `host` may pass unread.
    pub(crate) fn leaves_alone(&self, host: &str) -> bool {
        let has_rules = !self.rules.of(host).is_empty() || !self.labelled_rules.of(host).is_empty();
        !self.inspects() || self.is_live(host) && !has_rules
    }

    pub(crate) fn check_rules(&self, head: &Head) -> message::Result<()> {
        self.labelled_rules.check(head).and(self.rules.check(head))
    }

    async fn accept(self: Arc<Self>, guest: Io, route: Arc<Route>) -> io::Result<()> {
        let (address, port) = (route.asked.ip().to_string(), route.asked.port());
        // On the web's ports many names share an address, so only the name that is sent counts.
        let looked_up =
            route.looked_up().filter(|_| !matches!(port, 80 | 443) && !self.is_live(&address));
        let dialer = Arc::new(Dialer::new(self.clone(), Some(route.clone())));
        let tunnel = |host: &str, has_tls| Tunnel {
            dialer: &dialer,
            route: &route,
            host: host.into(),
            has_tls,
        };
        if !self.inspects() && route.find(&address, port, None).await.is_ok() {
            return tunnel(&address, false).carry(guest, None).await;
        }
        let unnamed = tunnel(looked_up.as_ref().unwrap_or(&address), false);
        let (name, guest) = match classify(guest, &unnamed).await? {
            (Carried::Tls(name), guest) => (name, guest),
            (Carried::Other(server), guest) => return unnamed.carry(guest, server).await,
            (http, guest) => {
                return Connection::serve(&dialer, guest, None, matches!(http, Carried::Http2))
                    .await;
            }
        };
        let host = name.clone().or(looked_up.filter(|it| self.leaves_alone(it))).unwrap_or(address);
        if self.leaves_alone(&host) {
            return tunnel(&host, false).carry(guest, None).await;
        }
        let (agreed, guest) = match self.end_tls(guest, &host).await {
            Ok(ended) => ended,
            Err(error) => {
                let why = format!(
                    "the guest's TLS failed, as when a program does not trust the gateway's CA: {error}"
                );
                Evidence::tunnel(&self, &host, port).stop(&Stop::failed(why));
                return Err(error);
            }
        };
        let inner = tunnel(&host, true);
        let (carried, guest) = match agreed {
            Some(http) => (http, guest),
            None => classify(guest, &inner).await?,
        };
        match carried {
            Carried::Other(server) => inner.carry(guest, server).await,
            Carried::Tls(_) => inner.carry(guest, None).await,
            http => {
                Connection::serve(&dialer, guest, Some(name), matches!(http, Carried::Http2)).await
            }
        }
    }

    /// Also says which HTTP the guest has agreed on, if any.
    async fn end_tls(&self, guest: Io, host: &str) -> io::Result<(Option<Carried>, Io)> {
        let handshake = async {
            let begun = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), guest).await?;
            let offered = begun.client_hello().alpn();
            let offers_http =
                offered.is_some_and(|mut all| all.any(|it| it == b"h2" || it == b"http/1.1"));
            let config = self.shared.authority().await.and_then(|it| it.server(host, offers_http));
            let stream = begun.into_stream(config.map_err(io::Error::other)?).await?;
            let agreed = stream.get_ref().1.alpn_protocol();
            let agreed = agreed.map(|it| if it == b"h2" { Carried::Http2 } else { Carried::Http1 });
            Ok((agreed, Box::new(stream) as Io))
        };
        timeout(HANDSHAKE_LIMIT, handshake).await?
    }
}

/// Reads the start of a connection, and returns one that begins with that again.
async fn classify(mut guest: Io, tunnel: &Tunnel<'_>) -> io::Result<(Carried, Io)> {
    let (mut start, mut server) = (Vec::new(), None);
    let found = tokio::select! {
        read = timeout(GREETING_LIMIT, read_greeting(&mut guest, &mut start)) => read.unwrap_or(Greeting::Other),
        spoken = tunnel.server_speaks(&mut server) => spoken.map(|()| Greeting::Other)?,
    };
    let has_version = memchr::memmem::find(&start, b" HTTP/").is_some();
    let carried = match found {
        Greeting::Tls(name) => Carried::Tls(Some(canonical(&name))),
        // It has closed without a word, which is no attempt at another protocol.
        Greeting::Nameless if start.is_empty() && !tunnel.is_possible() => Carried::Http1,
        Greeting::Nameless if start.first() == Some(&TLS_HANDSHAKE) => Carried::Tls(None),
        Greeting::Nameless if start.starts_with(b"PRI * HTTP/2") => Carried::Http2,
        Greeting::Nameless | Greeting::Http(_) if has_version => Carried::Http1,
        _ => Carried::Other(server.map(|it| Box::new(it) as Io)),
    };
    let (reader, writer) = tokio::io::split(guest);
    Ok((carried, Box::new(tokio::io::join(Cursor::new(start).chain(reader), writer))))
}
