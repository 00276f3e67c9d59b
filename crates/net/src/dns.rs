//! The name server that a guest sees at its gateway.
//!
//! The host's own resolvers are usually on addresses that guests cannot reach, so the node relays
//! queries to them. Under a policy that closes DNS it passes on nothing but an allowed name.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use coppice_protocol::control::GATEWAY;
use coppice_supervise::{catch, supervise};
use simple_dns::{RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::dns_message::{Query, addresses_in, new_query};
use crate::guard::Guard;
use crate::intercept::PLACEHOLDER;
use crate::policy::Site;

const NAME: &str = "the name server";
const PORT: u16 = 53;
const MAX_DATAGRAM: usize = 4096;
/// A guest's queries beyond this many wait in the socket's buffer, or are lost.
const MAX_IN_FLIGHT: usize = 32;
const MAX_RESOLVED: usize = 4096;
const RESOLVER_LIMIT: Duration = Duration::from_secs(2);
const TCP_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
enum Over {
    Udp,
    Tcp,
}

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

/// Binds the server's sockets, and returns its work.
pub(crate) fn serve(guard: &Arc<Guard>) -> io::Result<impl Future<Output = ()> + use<>> {
    let udp = guard.namespace.enter(|| std::net::UdpSocket::bind((GATEWAY, PORT)))?;
    udp.set_nonblocking(true)?;
    let (socket, owner) = (Arc::new(UdpSocket::from_std(udp)?), guard.clone());
    let udp = supervise(NAME, move || serve_datagrams(owner.clone(), socket.clone()));
    let tcp = guard.listen(NAME, PORT, async |guard: Arc<Guard>, mut guest| {
        let serve = async {
            loop {
                let query = read_message(&mut guest).await?;
                let answer = answer(&guard, &query, Over::Tcp).await;
                write_message(&mut guest, &answer.ok_or(io::ErrorKind::InvalidData)?).await?;
            }
        };
        timeout(TCP_LIMIT, serve).await?
    })?;
    Ok(async { tokio::join!(udp, tcp).0 })
}

async fn serve_datagrams(guard: Arc<Guard>, udp: Arc<UdpSocket>) {
    let mut relays = JoinSet::new();
    let mut buffer = vec![0; 1024];
    loop {
        tokio::select! {
            received = udp.recv_from(&mut buffer), if relays.len() < MAX_IN_FLIGHT => {
                let Ok((len, guest)) = received else { continue };
                let (query, guard, udp) = (buffer[..len].to_vec(), guard.clone(), udp.clone());
                relays.spawn(catch(NAME, async move {
                    udp.send_to(&answer(&guard, &query, Over::Udp).await?, guest).await.ok()
                }));
            }
            Some(_) = relays.join_next() => {}
        }
    }
}

/// `None` for what is not one question.
async fn answer(guard: &Guard, bytes: &[u8], over: Over) -> Option<Vec<u8>> {
    let query = Query::parse(bytes)?;
    let name = &query.name;
    // In the first network that has the name, as in Docker.
    let peers = guard.joined.lock().iter().map(|it| it.look_up(name)).find(|it| !it.is_empty());
    if let Some(addresses) = peers {
        return query.reply(RCODE::NoError, &addresses);
    }
    let (is_closed, is_listed, gateway) = {
        let policy = guard.policy.borrow();
        (policy.closes_dns(), policy.allows_name(name), policy.gateway.clone())
    };
    if is_closed && !is_listed && !guard.site.named(name).any(|open| open.always) {
        guard.refused(format!("dns {name}"));
        return query.reply(RCODE::NameError, &[]);
    }
    let answer = match opened(&guard.site, name)[..] {
        [] if gateway.as_ref().is_some_and(|gateway| gateway.stands_in_for(name)) => {
            return query.reply(RCODE::NoError, &[PLACEHOLDER]);
        }
        [] if is_closed => ask(&guard.site, &query.bare()?, over).await,
        [] => ask(&guard.site, bytes, over).await,
        ref addresses => query.reply(RCODE::NoError, addresses),
    };
    let Some(mut answer) = answer else { return query.reply(RCODE::ServerFailure, &[]) };
    if is_closed {
        query.restore_case(&mut answer);
    }
    if is_listed || gateway.is_some() {
        let mut resolved = guard.resolved.lock();
        if resolved.len() > MAX_RESOLVED {
            resolved.clear();
        }
        resolved.extend(addresses_in(&answer).into_iter().map(|address| (address, name.clone())));
    }
    Some(answer)
}

pub(crate) async fn look_up(site: &Site, name: &str) -> Vec<Ipv4Addr> {
    let known = opened(site, name);
    let Some(query) = new_query(0, name, TYPE::A.into()).filter(|_| known.is_empty()) else {
        return known;
    };
    // A datagram may be lost.
    let answer = match ask(site, &query, Over::Udp).await {
        None => ask(site, &query, Over::Udp).await,
        answer => answer,
    };
    addresses_in(&answer.unwrap_or_default())
}

fn opened(site: &Site, name: &str) -> Vec<Ipv4Addr> {
    site.named(name).map(|open| open.net.addr()).collect()
}

/// The answer of the first resolver that gives one.
async fn ask(site: &Site, query: &[u8], over: Over) -> Option<Vec<u8>> {
    for &resolver in &site.resolvers {
        let exchange = async {
            if let Over::Udp = over {
                return ask_by_udp(resolver, query).await;
            }
            let mut stream = TcpStream::connect(resolver).await?;
            write_message(&mut stream, query).await?;
            read_message(&mut stream).await
        };
        if let Ok(Ok(answer)) = timeout(RESOLVER_LIMIT, exchange).await {
            return Some(answer);
        }
    }
    None
}

async fn ask_by_udp(resolver: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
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

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let len = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&len.to_be_bytes(), message].concat()).await
}
