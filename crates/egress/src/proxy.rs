//! Connections through a sandbox's SOCKS5 proxy.

use std::io;
use std::sync::Arc;

use coppice_model::{Error, Result};
use coppice_net::{Destination, Route, canonical, is_host_name};
use coppice_protocol::egress::{EgressProxy, ProxyTls};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

use crate::dial::{Connectors, connector};
use crate::message::Io;
use crate::service::Gateways;

const MAX_CERTIFICATES: usize = 8192;

pub(crate) struct Proxy {
    pub(crate) host: String,
    pub(crate) port: u16,
    username: Option<String>,
    sealed_password: Option<String>,
    /// With the CAs that take the place of the node's, if there are any.
    tls: Option<(ServerName<'static>, Option<Arc<RootCertStore>>)>,
}

fn invalid(why: &str) -> Error {
    Error::Invalid(format!("network.egressProxy: {why}"))
}

/// For a password that is not yet encrypted.
pub(crate) fn check_credentials(
    EgressProxy { username, password, .. }: &EgressProxy,
) -> Result<()> {
    match (username, password) {
        (None, None) => Ok(()),
        (Some(a), Some(b)) if [a, b].iter().all(|it| (1..=255).contains(&it.len())) => Ok(()),
        _ => {
            Err(invalid("give both a username and a password, of 1 to 255 bytes each, or neither"))
        }
    }
}

fn roots(pem: &String) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    match roots.is_empty() || pem.len() > MAX_CERTIFICATES {
        true => Err(invalid(&format!(
            "caCert has certificates in PEM, of up to {MAX_CERTIFICATES} bytes"
        ))),
        false => Ok(roots.into()),
    }
}

impl Proxy {
    pub(crate) fn new(
        EgressProxy { address, username, password, tls }: &EgressProxy,
    ) -> Result<Self> {
        let place = address.trim().rsplit_once(':').and_then(|(host, port)| {
            let is_host =
                is_host_name(&canonical(host)) || host.parse::<std::net::Ipv4Addr>().is_ok();
            Some((canonical(host), port.parse().ok().filter(|&port| is_host && port != 0)?))
        });
        let (host, port) = place
            .ok_or_else(|| invalid("its address is HOST:PORT, with a name or an IPv4 address"))?;
        let tls = match tls {
            None | Some(ProxyTls { enabled: false, server_name: None, ca_cert: None }) => None,
            Some(ProxyTls { enabled: false, .. }) => {
                return Err(invalid("serverName and caCert need TLS to be enabled"));
            }
            Some(ProxyTls { server_name, ca_cert, .. }) => {
                let name = ServerName::try_from(server_name.as_ref().unwrap_or(&host).clone());
                Some((
                    name.map_err(|_| invalid("its serverName is no name"))?,
                    ca_cert.as_ref().map(roots).transpose()?,
                ))
            }
        };
        Ok(Self { host, port, username: username.clone(), sealed_password: password.clone(), tls })
    }

    /// A destination that the policy lists by name is looked up by the proxy.
    pub(crate) async fn connect(
        &self,
        (shared, owner): (&Gateways, &str),
        route: &Route,
        to: &Destination,
        counted: &(dyn Fn(TcpStream) -> Io + Sync),
    ) -> io::Result<Io> {
        let mut stream = Err(io::Error::other("it is not known, or closed to sandboxes"));
        for address in route.find_proxy(&self.host, self.port).await {
            if stream.is_err() {
                stream = route.connect(address).await;
            }
        }
        let stream: Io = match (&self.tls, counted(stream?)) {
            (None, stream) => stream,
            (Some((name, own)), stream) => {
                let tls = match own {
                    Some(roots) => connector(roots.clone(), &[])?,
                    None => Connectors::of(shared).await?.plain.clone(),
                };
                Box::new(tls.connect(name.clone(), stream).await?)
            }
        };
        let target = match to.name.as_ref().filter(|_| to.is_listed) {
            Some(name) => TargetAddr::Domain(name.into(), to.address.port()),
            None => TargetAddr::Ip(to.address.into()),
        };
        let tunnel = match self.username.as_ref().zip(self.sealed_password.as_ref()) {
            Some((username, sealed)) => {
                let password =
                    shared.secrets.keyring.open(owner, sealed).await.map_err(io::Error::other)?;
                Socks5Stream::connect_with_password_and_socket(stream, target, username, &password)
                    .await
            }
            None => Socks5Stream::connect_with_socket(stream, target).await,
        };
        Ok(tunnel.map_err(io::Error::other)?.into_inner())
    }
}
