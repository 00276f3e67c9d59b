//! The name server that a guest sees at its gateway.
//!
//! The host's own resolvers are usually on addresses that guests cannot reach, so the node relays
//! queries to them, unread.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use coppice_protocol::control::GATEWAY;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::namespace::{Namespace, tune};

const PORT: u16 = 53;
const MAX_DATAGRAM: usize = 4096;
/// A guest's queries beyond this many wait in the socket's buffer, or are lost.
const MAX_IN_FLIGHT: usize = 32;
const UDP_TIMEOUT: Duration = Duration::from_secs(2);
const TCP_TIMEOUT: Duration = Duration::from_secs(15);

/// Parses `IP` or `IP:PORT`.
pub fn parse_resolver(text: &str) -> Result<SocketAddr, String> {
    let bare = text.parse::<IpAddr>().map(|ip| (ip, PORT).into());
    bare.or_else(|_| text.parse()).map_err(|_| format!("`{text}` is not an IP address or IP:PORT"))
}

/// The resolvers in `/etc/resolv.conf`.
pub fn host_resolvers() -> Vec<SocketAddr> {
    let text = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let names = text.lines().filter_map(|line| line.strip_prefix("nameserver"));
    names.filter_map(|rest| parse_resolver(rest.split_whitespace().next()?).ok()).collect()
}

/// Bound sockets that are not served yet.
pub(crate) struct Sockets(std::net::UdpSocket, std::net::TcpListener);

impl Sockets {
    pub(crate) fn bind(namespace: &Namespace) -> io::Result<Self> {
        namespace.enter(|| {
            let udp = std::net::UdpSocket::bind((GATEWAY, PORT))?;
            let tcp = std::net::TcpListener::bind((GATEWAY, PORT))?;
            udp.set_nonblocking(true)?;
            tcp.set_nonblocking(true)?;
            Ok(Self(udp, tcp))
        })
    }

    /// Serves until the returned set is dropped.
    pub(crate) fn serve(self, resolvers: Arc<[SocketAddr]>) -> io::Result<JoinSet<()>> {
        let (udp, tcp) = (UdpSocket::from_std(self.0)?, TcpListener::from_std(self.1)?);
        let mut task = JoinSet::new();
        task.spawn(serve(Arc::new(udp), tcp, resolvers));
        Ok(task)
    }
}

async fn serve(udp: Arc<UdpSocket>, tcp: TcpListener, resolvers: Arc<[SocketAddr]>) {
    let mut relays = JoinSet::new();
    let mut buffer = vec![0; MAX_DATAGRAM];
    loop {
        let room = relays.len() < MAX_IN_FLIGHT;
        tokio::select! {
            received = udp.recv_from(&mut buffer), if room => if let Ok((len, guest)) = received {
                let query = buffer[..len].to_vec();
                relays.spawn(relay_datagram(query, udp.clone(), guest, resolvers.clone()));
            },
            accepted = tcp.accept(), if room => match accepted {
                Ok((guest, _)) => drop(relays.spawn(relay_stream(guest, resolvers.clone()))),
                // Out of descriptors, most likely: do not spin.
                Err(_) => tokio::time::sleep(UDP_TIMEOUT).await,
            },
            Some(_) = relays.join_next() => {}
        }
    }
}

async fn relay_datagram(
    mut query: Vec<u8>,
    socket: Arc<UdpSocket>,
    guest: SocketAddr,
    resolvers: Arc<[SocketAddr]>,
) -> io::Result<()> {
    for &resolver in resolvers.iter() {
        if let Ok(Ok(answer)) = timeout(UDP_TIMEOUT, ask(resolver, &query)).await {
            return socket.send_to(&answer, guest).await.map(drop);
        }
    }
    // Turn the query into a SERVFAIL answer, so that the guest need not wait for its time limit.
    if let [_, _, kind, code, ..] = query.as_mut_slice() {
        (*kind, *code) = (*kind | 0x80, 0x82);
        socket.send_to(&query, guest).await?;
    }
    Ok(())
}

async fn ask(resolver: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let any: IpAddr = if resolver.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(resolver).await?;
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn relay_stream(mut guest: TcpStream, resolvers: Arc<[SocketAddr]>) -> io::Result<()> {
    tune(&guest)?;
    let relay = async {
        let mut resolver = TcpStream::connect(&*resolvers).await?;
        tokio::io::copy_bidirectional(&mut guest, &mut resolver).await.map(drop)
    };
    timeout(TCP_TIMEOUT, relay).await?
}
