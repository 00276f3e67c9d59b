//! Opens connections to servers for a guest: where its policy allows, and within its limits.

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use coppice_net::{Destination, Route, Unreachable};
use coppice_protocol::error_chain;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::{CipherSuite, ClientConfig, RootCertStore};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::gateway::Gateway;
use crate::message::{Io, Result, Stop};
use crate::service::Gateways;
use crate::socket::Socket;

const OPEN_LIMIT: Duration = Duration::from_secs(60);
/// How many hosts one connection of a guest remembers the addresses of.
const PLACES_KEPT: usize = 64;
/// What a server may send unread on one HTTP/2 connection. That counts as a socket for each MiB.
pub(crate) const HTTP2_WINDOW: u32 = 8 << 20;

/// The gateway decrypts and encrypts every byte, so it prefers the fastest cipher, as browsers do.
pub(crate) fn tls_provider() -> Arc<CryptoProvider> {
    let mut provider = Arc::unwrap_or_clone(coppice_http::tls_provider());
    provider.cipher_suites.sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.into()
}

pub(crate) fn connector(roots: Arc<RootCertStore>, protocols: &[&str]) -> io::Result<TlsConnector> {
    let config = ClientConfig::builder_with_provider(tls_provider());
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

    async fn connect(&self, host: &str, port: u16, weight: u32) -> Result<Io> {
        let failed = |error: io::Error| {
            Stop::failed(format!("cannot connect to {host}:{port}: {}", error_chain(&error)))
        };
        let (Gateway { shared, client, proxy, sockets, .. }, mut last) =
            (&*self.gateway, io::ErrorKind::NotFound.into());
        let permit = sockets.take(weight).await?;
        let counted = |stream| Box::new(Socket { stream, _permit: permit.clone() }) as Io;
        let Some(route) = &self.route else {
            // The operator's --dns and --open hold for this name too.
            let known = match &shared.config.network {
                Some(network) => network.look_up(host).await,
                None => Vec::new(),
            };
            let known = known.into_iter().find(|it| *it != coppice_protocol::control::GATEWAY);
            let address = known.map_or_else(|| host.to_owned(), |it| it.to_string());
            return TcpStream::connect((address, port)).await.map(counted).map_err(failed);
        };
        for to in self.locate(host, port, None).await? {
            let opened = match proxy.as_ref().filter(|_| !to.is_local) {
                Some(proxy) => (proxy.connect((shared, &client.owner), route, &to, &counted).await)
                    .map_err(|error| {
                        io::Error::other(format!("its proxy failed: {}", error_chain(&error)))
                    }),
                None => route.connect(to.address).await.map(counted),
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
            let weight = if matches!(tls, Some(Protocol::Http2)) { HTTP2_WINDOW >> 20 } else { 1 };
            let stream = self.connect(host, port, weight).await?;
            let Some(protocol) = tls else { return Ok((stream, false)) };
            let Connectors { plain, http1, http2 } = Connectors::of(&self.gateway.shared).await?;
            let connector = match protocol {
                Protocol::Http1 => http1,
                Protocol::Http2 => http2,
                Protocol::Other => plain,
            };
            // rustls would read 4 KiB with each system call.
            let stream = BufReader::with_capacity(64 << 10, stream);
            let stream = connector.connect(ServerName::try_from(host.to_owned())?, stream).await;
            let stream = stream.map_err(|error| {
                let advice = match error.get_ref().and_then(|it| it.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(_)) => {
                        ". For a private CA, see coppice.live and the node's --egress-ca"
                    }
                    _ => "",
                };
                Stop::failed(format!("TLS with {host} failed: {error}{advice}"))
            })?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Ok((Box::new(stream) as Io, is_http2))
        };
        timeout(OPEN_LIMIT, open)
            .await
            .unwrap_or_else(|_| Err(Stop::failed(format!("{host}:{port} does not answer"))))
    }
}
