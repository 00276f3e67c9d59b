//! Hands all of a guest's TCP connections to a gateway, which decides by what they carry.
//!
//! The gateway reaches other hosts only through a [`Route`], which holds it to the sandbox's policy.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use coppice_protocol::control::GATEWAY;
use parking_lot::Mutex;
use rustix::net::{Shutdown, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::dns;
use crate::gate::CONNECT_LIMIT;
use crate::guard::Guard;
use crate::policy::Policy;

/// What a guest is told for a name that is not looked up. It is reserved for documentation.
pub(crate) const PLACEHOLDER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 80);
/// How long a guest has to close its end, once it has been sent everything.
const CLOSE_LIMIT: Duration = Duration::from_secs(10);

const PROBE_INTERVAL: Duration = Duration::from_secs(30);
const STALL_MILLISECONDS: u32 = 600_000;

pub type Serving = Pin<Box<dyn Future<Output = io::Result<()>> + Send>>;

pub trait Gateway: Send + Sync {
    /// After an error the guest's connection is reset.
    fn serve(self: Arc<Self>, guest: TcpStream, route: Arc<Route>) -> Serving;

    /// Whether it answers for this name by itself, so that no name server is to be asked.
    fn stands_in_for(&self, name: &str) -> bool;

    fn bars(&self) -> Bars;

    /// A gateway with other settings takes over none of this one's connections.
    fn settings(&self) -> &str;
}

/// What is refused because it would get around a gateway.
#[derive(Clone, Copy, PartialEq)]
pub enum Bars {
    Nothing,
    /// Clients fall back to TCP.
    Quic,
    /// All that is not TCP, but for the policy's own name servers.
    AllButDns,
    All,
}

impl fmt::Debug for dyn Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gateway")
    }
}

impl PartialEq for dyn Gateway {
    fn eq(&self, other: &Self) -> bool {
        self.settings() == other.settings()
    }
}

impl Eq for dyn Gateway {}

/// Has a firewall's rules made for a gateway that is yet to come, and serves nothing.
struct Absent(Bars);

impl Gateway for Absent {
    fn serve(self: Arc<Self>, _: TcpStream, _: Arc<Route>) -> Serving {
        Box::pin(async { Err(io::ErrorKind::ConnectionRefused.into()) })
    }

    fn stands_in_for(&self, _: &str) -> bool {
        true
    }

    fn bars(&self) -> Bars {
        self.0
    }

    fn settings(&self) -> &str {
        ["nothing", "quic", "all but dns", "all"][self.0 as usize]
    }
}

impl Policy {
    /// The same firewall rules, with nothing of one sandbox: not its gateway, nor its networks.
    pub fn impersonal(&self) -> Self {
        let gateway = self.gateway.as_ref().map(|it| Arc::new(Absent(it.bars())) as _);
        Self { gateway, networks: Vec::new(), ..self.clone() }
    }
}

/// A place that the policy allows.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub address: SocketAddrV4,
    /// The name that the node found the address under, if it was not the guest's choice.
    pub name: Option<String>,
    /// The policy lists that name.
    pub is_listed: bool,
    /// It is on the node, or the operator has opened it under every policy.
    pub is_local: bool,
}

/// The ways out for one connection of a guest.
pub struct Route {
    guard: Arc<Guard>,
    /// Where the guest connected to.
    pub asked: SocketAddrV4,
    /// What it has been allowed so far. It ends when a new policy forbids any of these.
    granted: Mutex<Vec<(Option<String>, SocketAddrV4)>>,
}

impl Route {
    /// The name under which the guest looked up the address that it asked for.
    pub fn looked_up(&self) -> Option<String> {
        self.guard.resolved.lock().get(self.asked.ip()).cloned()
    }

    fn is_always_open(&self, name: Option<&str>, to: SocketAddrV4) -> bool {
        let mut open = self.guard.site.open.iter().filter(|open| open.always);
        open.any(|open| {
            open.covers(to)
                || name.is_some() && open.name.as_deref() == name && open.port == Some(to.port())
        })
    }

    fn is_allowed(&self, policy: &Policy, name: Option<&str>, to: SocketAddrV4) -> bool {
        policy.allows_address(*to.ip())
            || name.is_some_and(|name| policy.allows_name(name))
            || self.is_always_open(name, to)
    }

    fn grant(&self, name: Option<&str>, to: SocketAddrV4) -> bool {
        let (is_allowed, entry) =
            (self.is_allowed(&self.guard.policy.borrow(), name, to), (name.map(Into::into), to));
        let mut granted = self.granted.lock();
        if is_allowed && !granted.contains(&entry) && granted.len() < 256 {
            granted.push(entry);
        }
        is_allowed
    }

    /// Whether the policy allows `host`, for an answer that needs no connection to it.
    pub fn allows(&self, host: &str) -> bool {
        self.grant(Some(host), self.asked)
    }

    /// Counts a refusal in the sandbox's record, as the firewall's are counted.
    pub fn note_refusal(&self, host: &str, port: u16) {
        self.guard.refused(format!("tcp {host:.253}:{port}"));
    }

    /// Where `host` is, as far as the policy allows it. `host` is an address or a canonical name,
    /// which leads where the node's name servers say. If it leads nowhere, as a name from the
    /// guest's `/etc/hosts` does, `otherwise` is tried. The error says why there is no such place.
    pub async fn find(
        &self,
        host: &str,
        port: u16,
        otherwise: Option<Ipv4Addr>,
    ) -> Result<Vec<Destination>, Unreachable> {
        let site = &self.guard.site;
        let (is_listed, may_ask) = {
            let policy = self.guard.policy.borrow();
            (policy.allows_name(host), !policy.closes_dns())
        };
        let may_ask = may_ask || is_listed || site.named(host).next().is_some();
        let literal = host.parse::<Ipv4Addr>().ok();
        let mut found = match literal {
            // The guest may need this one of several, and it is a name server's answer too.
            None if self.looked_up().as_deref() == Some(host) => vec![*self.asked.ip()],
            None if may_ask => dns::look_up(site, host).await,
            _ => Vec::new(),
        };
        let name = (!found.is_empty()).then_some(host);
        if found.is_empty() {
            found.extend(literal.or(otherwise.filter(|&it| it != PLACEHOLDER)));
        }
        let is_unknown = name.is_none() && literal.is_none() && may_ask;
        let places = found.iter().map(|&address| SocketAddrV4::new(address, port));
        let allowed = places.filter(|&to| site.is_reachable(to) && self.grant(name, to));
        let destination = |address: SocketAddrV4| Destination {
            address,
            name: name.map(Into::into),
            is_listed: is_listed && name.is_some(),
            is_local: *address.ip() == GATEWAY || self.is_always_open(name, address),
        };
        match allowed.map(destination).collect::<Vec<_>>() {
            none if none.is_empty() && is_unknown => Err(Unreachable::Unknown),
            none if none.is_empty() => Err(Unreachable::Forbidden),
            some => Ok(some),
        }
    }

    /// Where a proxy is. The sandbox's policy has no say in that, but the node's closed ranges do.
    pub async fn find_proxy(&self, host: &str, port: u16) -> Vec<SocketAddrV4> {
        self.guard.site.find(host, port).await
    }

    /// From inside the namespace, so that the host's firewall takes it for the guest's.
    pub async fn connect(&self, to: SocketAddrV4) -> io::Result<TcpStream> {
        let mut open = self.guard.site.open.iter().filter(|open| open.covers(to));
        let connect = async {
            match open.find_map(|open| open.local) {
                Some(local) => connect_from_node(local).await,
                None => self.guard.namespace.dial(to).await,
            }
        };
        let stream = timeout(CONNECT_LIMIT, connect).await??;
        // A server that has stopped reading would otherwise keep the namespace after its sandbox.
        sockopt::set_tcp_user_timeout(&stream, STALL_MILLISECONDS)?;
        keep_alive(&stream).map(|()| stream)
    }
}

/// Has the kernel find out when the other end is gone without a word.
fn keep_alive(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_keepidle(&socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&socket, PROBE_INTERVAL)?;
    Ok(sockopt::set_socket_keepalive(&socket, true)?)
}

pub(crate) async fn connect_from_node(to: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(to).await?;
    stream.set_nodelay(true).map(|()| stream)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unreachable {
    /// No name server knows it.
    Unknown,
    Forbidden,
}

pub(crate) async fn pass(
    guard: Arc<Guard>,
    gateway: Arc<dyn Gateway>,
    guest: TcpStream,
) -> io::Result<()> {
    let (asked, mut policy) = (sockopt::ip_original_dst(&guest)?, guard.policy.subscribe());
    let route = Arc::new(Route { guard, asked, granted: Mutex::default() });
    // The gateway drops its own handle when it is done, and that must not yet reset the connection.
    let socket = keep_alive(&guest).and_then(|()| guest.as_fd().try_clone_to_owned())?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::ERROR) }?;
    let is_outdated = |policy: &Policy| {
        let granted = route.granted.lock();
        policy.gateway.as_ref() != Some(&gateway)
            || !granted.iter().all(|(name, to)| route.is_allowed(policy, name.as_deref(), *to))
    };
    tokio::select! {
        served = gateway.clone().serve(guest, route.clone()) => served?,
        _ = policy.wait_for(is_outdated) => return Ok(()),
        // While it waits for a server, the gateway does not read, and so would miss a reset.
        _ = socket.ready(Interest::ERROR) => return Ok(()),
    }
    // A reset would discard what is still unsent, and so would a close with input that is unread.
    let _ = rustix::net::shutdown(&socket, Shutdown::Write);
    let mut guest = TcpStream::from_std(socket.into_inner().into())?;
    let _ = timeout(CLOSE_LIMIT, tokio::io::copy(&mut guest, &mut tokio::io::sink())).await;
    Ok(sockopt::set_socket_linger(&guest, None)?)
}
