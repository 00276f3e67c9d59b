//! What a sandbox may reach: its own policy, within what the operator has opened.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::str::FromStr;
use std::sync::Arc;

use coppice_protocol::control::GATEWAY;
use coppice_protocol::ranges::PRIVATE;
use ipnet::{IpNet, Ipv4Net};

use crate::closed::{Range, without};
use crate::dns;
use crate::intercept::Gateway;
use crate::peers::{Hubs, Membership};

/// Of each list. Every packet passes one rule for each entry.
const MAX_ENTRIES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub(crate) allow: Vec<Ipv4Net>,
    pub(crate) deny: Vec<Ipv4Net>,
    /// In lower case. `.example.com` stands for `*.example.com`.
    pub(crate) domains: Vec<String>,
    /// Reachable on port 53 if there are domains.
    pub(crate) name_servers: Vec<Ipv4Addr>,
    /// Their members are reachable whatever the rest says.
    pub networks: Vec<Membership>,
    /// It gets every TCP connection that is not for one of those.
    pub gateway: Option<Arc<dyn Gateway>>,
}

pub(crate) fn range(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<std::net::IpAddr>().ok().map(IpNet::from))
}

pub fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // A last label of digits is a mistyped address.
    let is_number = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    name.len() < 254 && name.split('.').all(is_label) && !name.rsplit('.').take(1).all(is_number)
}

pub fn canonical(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

impl Policy {
    pub fn parse(allow: &[String], deny: &[String], servers: &[String]) -> Result<Self, String> {
        if [allow, deny, servers].iter().any(|list| list.len() > MAX_ENTRIES) {
            return Err(format!("allowOut, denyOut and dnsServers may have {MAX_ENTRIES} entries"));
        }
        let bad = |field, entry: &str, kinds| format!("{field} has `{entry:.100}`, not {kinds}");
        let mut policy = Self::default();
        for entry in allow {
            let name = canonical(entry);
            match (range(entry), name.strip_prefix("*.")) {
                (Some(IpNet::V4(net)), _) => policy.allow.push(net),
                (None, Some(parent)) if is_host_name(parent) => {
                    policy.domains.push(format!(".{parent}"));
                }
                (None, None) if is_host_name(&name) => policy.domains.push(name),
                _ => return Err(bad("allowOut", entry, "an IPv4 address or range, or a domain")),
            }
        }
        for entry in deny {
            match range(entry).ok_or_else(|| bad("denyOut", entry, "an address or a range"))? {
                IpNet::V4(net) => policy.deny.push(net),
                // Guests have no IPv6.
                IpNet::V6(_) => {}
            }
        }
        if !policy.domains.is_empty() && policy.deny.is_empty() {
            return Err("domains in allowOut restrict nothing unless denyOut has 0.0.0.0/0".into());
        }
        for entry in servers {
            let address = entry.parse().map_err(|_| bad("dnsServers", entry, "an IPv4 address"));
            policy.name_servers.push(address?);
        }
        (policy.allow, policy.deny) =
            (Ipv4Net::aggregate(&policy.allow), Ipv4Net::aggregate(&policy.deny));
        Ok(policy)
    }

    pub(crate) fn allows_address(&self, address: Ipv4Addr) -> bool {
        let holds = |list: &[Ipv4Net]| list.iter().any(|net| net.contains(&address));
        holds(&self.allow) || !holds(&self.deny)
    }

    /// `name` is canonical.
    pub(crate) fn allows_name(&self, name: &str) -> bool {
        let matches = |rule: &String| name == rule || rule.starts_with('.') && name.ends_with(rule);
        is_host_name(name) && self.domains.iter().any(matches)
    }

    /// Whether some of its connections go to the gate.
    pub(crate) fn needs_gate(&self) -> bool {
        !self.domains.is_empty() || self.gateway.is_some()
    }

    /// Whether only what is listed may be reached. Queries would otherwise carry data out.
    pub(crate) fn closes_dns(&self) -> bool {
        let everything = Ipv4Net::default();
        self.deny.contains(&everything) && !self.allow.contains(&everything)
    }
}

/// What an operator opens to guests: a range, or one `host:port`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Opening {
    Range(Ipv4Net),
    Port(String, u16),
}

impl FromStr for Opening {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = |(host, port): (&str, &str)| {
            let port = port.parse().ok().filter(|&port| port != 0)?;
            let is_host = host.parse::<Ipv4Addr>().is_ok() || is_host_name(host);
            is_host.then(|| Self::Port(canonical(host), port))
        };
        let opening = match range(text) {
            Some(IpNet::V4(net)) => Some(Self::Range(net.trunc())),
            _ => text.split_once(':').and_then(port),
        };
        opening.ok_or_else(|| format!("`{text}` is not an IPv4 range or HOST:PORT"))
    }
}

/// An opening as guests see it.
#[derive(Debug)]
pub(crate) struct Open {
    pub(crate) net: Ipv4Net,
    pub(crate) port: Option<u16>,
    pub(crate) name: Option<String>,
    /// Whatever a sandbox's policy says.
    pub(crate) always: bool,
    /// A service on the node's loopback, which guests find at their gateway.
    pub(crate) local: Option<SocketAddr>,
}

impl Open {
    pub(crate) fn covers(&self, to: SocketAddrV4) -> bool {
        self.net.contains(to.ip()) && self.port.is_none_or(|port| port == to.port())
    }
}

/// What holds for every sandbox of a node.
#[derive(Debug)]
pub(crate) struct Site {
    pub(crate) resolvers: Vec<SocketAddr>,
    pub(crate) open: Vec<Open>,
    /// The private ranges and those that the operator closed. They may overlap.
    pub(crate) closed: Vec<Ipv4Net>,
    /// How many connections one sandbox may have open, and may make in a burst.
    pub(crate) connections: u32,
    pub(crate) hubs: Hubs,
}

impl Site {
    pub(crate) fn new(resolvers: Vec<SocketAddr>, close: &[Range], connections: u32) -> Self {
        let closed = PRIVATE.into_iter().chain(close.iter().map(|range| range.0)).collect();
        Self { resolvers, open: Vec::new(), closed, connections, hubs: Hubs::default() }
    }

    /// How many connections one sandbox may make in a second after its burst. The kernel tracks a
    /// connection for two minutes after its end, so a limit on open ones alone would bound nothing.
    pub(crate) fn connection_rate(&self) -> u32 {
        self.connections.div_ceil(20)
    }

    /// Looks names up once. Guests are told the same addresses, so they match the firewall.
    pub(crate) async fn add(&mut self, opening: &Opening, always: bool) -> io::Result<()> {
        let (host, port) = match opening {
            &Opening::Range(net) => {
                let open = |net| Open { net, port: None, name: None, always, local: None };
                self.open.extend(without(net, &self.closed[PRIVATE.len()..]).into_iter().map(open));
                return Ok(());
            }
            Opening::Port(host, port) => (host, *port),
        };
        let found = tokio::net::lookup_host((host.as_str(), port)).await;
        let before = self.open.len();
        for address in found.into_iter().flatten() {
            let SocketAddr::V4(v4) = address else { continue };
            let local = v4.ip().is_loopback().then_some(address);
            let net = local.map_or(*v4.ip(), |_| GATEWAY).into();
            let name = is_host_name(host).then(|| host.clone());
            self.open.push(Open { net, port: Some(port), name, always, local });
        }
        let unknown = || io::Error::other(format!("`{host}` has no IPv4 address"));
        (self.open.len() > before).then_some(()).ok_or_else(unknown)
    }

    /// Whether a sandbox with no policy may connect there.
    pub(crate) fn is_reachable(&self, to: SocketAddrV4) -> bool {
        !self.closed.iter().any(|net| net.contains(to.ip()))
            || self.open.iter().any(|open| open.covers(to))
    }

    /// The places of a name or an address that such a sandbox may connect to.
    pub(crate) async fn find(&self, host: &str, port: u16) -> Vec<SocketAddrV4> {
        let found = match host.parse() {
            Ok(address) => vec![address],
            Err(_) => dns::look_up(self, host).await,
        };
        let places = found.into_iter().map(|address| SocketAddrV4::new(address, port));
        places.filter(|&to| self.is_reachable(to)).collect()
    }

    pub(crate) fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Open> {
        self.open.iter().filter(move |open| open.name.as_deref() == Some(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(allow: &[&str], deny: &[&str]) -> Result<Policy, String> {
        let owned = |list: &[&str]| list.iter().map(ToString::to_string).collect::<Vec<_>>();
        Policy::parse(&owned(allow), &owned(deny), &[])
    }

    #[test]
    fn a_wildcard_matches_what_is_below_and_nothing_beside() {
        let policy = policy(&["*.Example.test", "one.test."], &["0.0.0.0/0"]).unwrap();
        for name in ["a.example.test", "a.b.example.test", "one.test"] {
            assert!(policy.allows_name(name), "{name}");
        }
        for name in ["example.test", "badexample.test", "a.one.test", ".example.test"] {
            assert!(!policy.allows_name(name), "{name}");
        }
    }

    #[test]
    fn denying_everything_in_halves_closes_dns_too() {
        assert!(policy(&[], &["0.0.0.0/1", "128.0.0.0/1", "::/0"]).unwrap().closes_dns());
        assert!(!policy(&["0.0.0.0/0"], &["0.0.0.0/0"]).unwrap().closes_dns());
    }

    #[test]
    fn mistakes_are_named() {
        for entry in ["203.0.113.300", "http://a.test", "a.test:80", "*", "a.*.test", "::1", ""] {
            assert!(policy(&[entry], &[]).unwrap_err().contains("allowOut"), "{entry}");
        }
        assert!(policy(&[], &["a.test"]).unwrap_err().contains("denyOut"));
    }
}
