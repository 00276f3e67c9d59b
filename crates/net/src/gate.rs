//! Carries the TCP connections that the kernel cannot judge by their address.
//!
//! Many names share one address, so an allowed domain opens no address. The gate reads the name
//! from TLS or HTTP, and connects to where that name leads, whatever address the guest asked for.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use coppice_protocol::control::GATEWAY;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::guard::Guard;
use crate::policy::{Policy, canonical};
use crate::{dns, intercept};

pub(crate) const PORT: u16 = 984;
const MAX_GREETING: usize = 32 << 10;
const GREETING_LIMIT: Duration = Duration::from_secs(20);
pub(crate) const CONNECT_LIMIT: Duration = Duration::from_secs(15);

/// What the start of a connection says.
#[derive(Debug, PartialEq)]
pub enum Greeting {
    Tls(String),
    Http(String),
    /// TLS or HTTP that does not name one host.
    Nameless,
    Other,
}

pub(crate) async fn pass(guard: Arc<Guard>, mut guest: TcpStream) -> io::Result<()> {
    let gateway = guard.policy.borrow().gateway.clone();
    if let Some(gateway) = gateway {
        return intercept::pass(guard, gateway, guest).await;
    }
    let asked = sockopt::ip_original_dst(&guest)?;
    let resolved = guard.resolved.lock().get(asked.ip()).cloned();
    let is_allowed = |name: &str| guard.policy.borrow().allows_name(name);
    // Other protocols name no host, and may wait for the server to speak.
    let fallback =
        resolved.as_ref().filter(|name| is_allowed(name) && !matches!(asked.port(), 80 | 443));
    let mut server = match fallback {
        Some(_) => connect(&guard, asked).await,
        None => None,
    };
    let server_speaks = async {
        match &server {
            Some(server) => server.peek(&mut [0]).await,
            None => std::future::pending().await,
        }
    };
    let mut start = Vec::new();
    let greeting = tokio::select! {
        read = timeout(GREETING_LIMIT, read_greeting(&mut guest, &mut start)) => read?,
        spoken = server_speaks => spoken.map(|_| Greeting::Other)?,
    };
    let name = match &greeting {
        Greeting::Tls(name) | Greeting::Http(name) => Some(canonical(name)),
        Greeting::Other => fallback.cloned(),
        Greeting::Nameless => None,
    };
    if let Some(name) = name.as_ref().filter(|name| is_allowed(name)) {
        let is_known = resolved.as_ref() == Some(name);
        server = server.filter(|_| is_known);
        let addresses =
            if is_known { vec![*asked.ip()] } else { dns::look_up(&guard.site, name).await };
        for address in addresses {
            if server.is_none() {
                server = connect(&guard, SocketAddrV4::new(address, asked.port())).await;
            }
            let Some(mut server) = server.take() else { continue };
            // Only the first request's host was checked, so the server must accept no second one.
            if let (Greeting::Http(_), Some(end)) = (&greeting, headers_start(&start)) {
                start.splice(end..end, *b"Connection: close\r\n");
            }
            server.write_all(&start).await?;
            let allows =
                |policy: &Policy| policy.allows_name(name) || policy.allows_address(address);
            return relay(&guard, guest, server, allows).await;
        }
        return Ok(());
    }
    let host = name.unwrap_or_else(|| asked.ip().to_string());
    guard.refused(format!("tcp {host:.253}:{}", asked.port()));
    Ok(())
}

/// From inside the namespace, so that the host's firewall takes it for the guest's.
async fn connect(guard: &Guard, to: SocketAddrV4) -> Option<TcpStream> {
    if !guard.site.is_reachable(to) {
        guard.refused(format!("tcp {to}"));
        return None;
    }
    timeout(CONNECT_LIMIT, guard.namespace.dial(to)).await.ok()?.ok()
}

pub fn headers_start(request: &[u8]) -> Option<usize> {
    let first = request.iter().position(|byte| !byte.is_ascii_whitespace())?;
    request[first..].iter().position(|&byte| byte == b'\n').map(|end| first + end + 1)
}

/// Connects the guest to the service on the node's loopback that the site's opening `index` names.
pub(crate) async fn relay_to_node(
    guard: Arc<Guard>,
    guest: TcpStream,
    index: usize,
) -> io::Result<()> {
    let open = &guard.site.open[index];
    let allows = |policy: &Policy| {
        open.always
            || policy.allows_address(GATEWAY)
            || open.name.as_ref().is_some_and(|name| policy.allows_name(name))
    };
    let Some(local) = open.local.filter(|_| allows(&guard.policy.borrow())) else {
        guard.refused(format!("tcp {}", guest.local_addr()?));
        return Ok(());
    };
    relay(&guard, guest, intercept::connect_from_node(local).await?, allows).await
}

/// Copies both ways for as long as the policy allows it. Any end but a clean one is a reset.
async fn relay(
    guard: &Guard,
    mut guest: TcpStream,
    mut server: TcpStream,
    allows: impl Fn(&Policy) -> bool,
) -> io::Result<()> {
    let mut policy = guard.policy.subscribe();
    tokio::select! {
        copied = tokio::io::copy_bidirectional_with_sizes(&mut guest, &mut server, 32 << 10, 32 << 10) => copied?,
        _ = policy.wait_for(|policy| policy.gateway.is_some() || !allows(policy)) => return Ok(()),
    };
    // Both sides ended cleanly, so close without a reset, which would discard unsent data.
    Ok([guest, server].iter().try_for_each(|end| sockopt::set_socket_linger(end, None))?)
}

/// Adds what it reads to `start`. It loses nothing when it is cancelled.
pub async fn read_greeting(guest: &mut (impl AsyncRead + Unpin), start: &mut Vec<u8>) -> Greeting {
    loop {
        start.reserve(2048);
        if start.len() > MAX_GREETING || !guest.read_buf(start).await.is_ok_and(|count| count > 0) {
            return Greeting::Nameless;
        }
        if let Some(greeting) = parse_greeting(start) {
            return greeting;
        }
    }
}

/// `None` until enough has come.
pub fn parse_greeting(mut start: &[u8]) -> Option<Greeting> {
    const TLS_HANDSHAKE: [u8; 2] = [22, 3];
    if start.iter().zip(TLS_HANDSHAKE).all(|(&byte, expected)| byte == expected) {
        let mut acceptor = rustls::server::Acceptor::default();
        while acceptor.read_tls(&mut start).is_ok_and(|count| count > 0) {}
        let hello = acceptor.accept().transpose()?;
        let name = hello.ok().and_then(|hello| hello.client_hello().server_name().map(Into::into));
        return Some(name.map_or(Greeting::Nameless, Greeting::Tls));
    }
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(start) {
        Ok(httparse::Status::Partial) => return None,
        Ok(_) => {}
        Err(_) if start.windows(6).any(|word| word == b" HTTP/") => {
            return Some(Greeting::Nameless);
        }
        Err(_) => return Some(Greeting::Other),
    }
    // A server might go by a second header, or by a host in the request line.
    let hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    Some(match hosts.collect::<Vec<_>>()[..] {
        [host] if request.path.is_some_and(|path| path.starts_with('/')) => {
            Greeting::Http(String::from_utf8_lossy(host.value).split(':').take(1).collect())
        }
        _ => Greeting::Nameless,
    })
}

#[cfg(test)]
mod tests {
    use super::Greeting::{Http, Nameless, Other};
    use super::parse_greeting;

    #[test]
    fn http_must_name_one_host_in_one_place() {
        for (start, expected) in [
            ("GET / HTTP/1.1\r\nHost: a.test:81\r\n\r\n", Some(Http("a.test".into()))),
            ("GET / HTTP/1.1\r\nHost: a.test\r\n", None),
            ("GET / HTTP/1.1\r\nHost: a\r\nhost: b\r\n\r\n", Some(Nameless)),
            ("GET http://b/ HTTP/1.1\r\nHost: a\r\n\r\n", Some(Nameless)),
            ("PRI * HTTP/2.0\r\n\r\n", Some(Nameless)),
            ("SSH-2.0-x y\r\n", Some(Other)),
        ] {
            assert_eq!(parse_greeting(start.as_bytes()), expected, "{start}");
        }
    }
}
