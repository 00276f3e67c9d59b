//! Reads what a namespace's rules refused, from the kernel's packet log.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::guard::Guard;
use crate::netlink::{ACKED, Netlink, attr, message};
use crate::nftables::LOG_GROUP;

/// Bounds the work that a flood makes. The socket drops what does not fit meanwhile.
const PACE: Duration = Duration::from_millis(5);

/// Binds the log of the socket's namespace.
pub(crate) fn open(socket: Netlink) -> io::Result<AsyncFd<OwnedFd>> {
    let [high, low] = LOG_GROUP.to_be_bytes();
    let (bind, copy_packets) = (attr(1, &[1]), attr(2, &[0, 0, 0, 64, 2, 0]));
    socket.send(&message(0x401, ACKED, &[vec![0, 0, high, low], bind, copy_packets]))?;
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket.0, 32 << 10)?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(socket.0, Interest::READABLE) }?)
}

pub(crate) async fn report(log: Arc<AsyncFd<OwnedFd>>, guard: Arc<Guard>) {
    let mut buffer = [0; 512];
    loop {
        let receive = |fd: &_| Ok(rustix::net::recv(fd, &mut buffer, RecvFlags::DONTWAIT)?.0);
        if let Ok(len) = log.async_io(Interest::READABLE, receive).await
            && let Some(target) = packet(&buffer[..len]).and_then(destination)
        {
            guard.refused(target);
        }
        tokio::time::sleep(PACE).await;
    }
}

/// The attribute `NFULA_PAYLOAD` of a message.
pub fn packet(message: &[u8]) -> Option<&[u8]> {
    let mut rest = message.get(20..)?;
    loop {
        let &[a, b, c, d] = rest.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b])).max(4);
        if u16::from_ne_bytes([c, d]) == 9 {
            return rest.get(4..len);
        }
        rest = rest.get(len.next_multiple_of(4)..)?;
    }
}

pub fn destination(packet: &[u8]) -> Option<String> {
    let address = Ipv4Addr::from(*packet.get(16..)?.first_chunk::<4>()?);
    let transport = packet.get(usize::from(packet[0] & 0xf) * 4..)?;
    let port = u16::from_be_bytes(*transport.get(2..)?.first_chunk()?);
    Some(match packet[9] {
        6 => format!("tcp {address}:{port}"),
        17 => format!("udp {address}:{port}"),
        _ => format!("ip {address}"),
    })
}
