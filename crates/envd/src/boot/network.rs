//! Brings up `lo` and `eth0`, over rtnetlink.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;

use coppice_protocol::control::{GATEWAY, GATEWAY_MAC, GUEST, PREFIX_LEN};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::{Result, Step};

const INET: u8 = 2;
const LOOPBACK: u32 = 1;
/// `NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE`
const FLAGS: u16 = 0x405;
const HEADER_LEN: u16 = 16;

pub fn start() -> Result<()> {
    let index = fs::read_to_string("/sys/class/net/eth0/ifindex")
        .and_then(|text| text.trim().parse().map_err(io::Error::other))
        .step("find the network device eth0")?;
    // Router solicitations would wake an idle guest. A kernel without IPv6 lacks the file.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    configure(index).step("configure the network")
}

fn configure(eth0: u32) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    for index in [LOOPBACK, eth0] {
        let ifinfomsg = [[0; 4], index.to_ne_bytes(), up, up];
        request(&socket, libc::RTM_NEWLINK, ifinfomsg.as_flattened(), &[])?;
    }
    let (eth0, guest, gateway) = (eth0.to_ne_bytes(), GUEST.octets(), GATEWAY.octets());

    let ifaddrmsg = [[INET, PREFIX_LEN, 0, libc::RT_SCOPE_UNIVERSE], eth0];
    request(&socket, libc::RTM_NEWADDR, ifaddrmsg.as_flattened(), &[(libc::IFA_LOCAL, &guest)])?;

    let ndmsg = [&[INET, 0, 0, 0][..], &eth0, &libc::NUD_PERMANENT.to_ne_bytes(), &[0, 0]].concat();
    let neighbour = [(libc::NDA_DST, &gateway[..]), (libc::NDA_LLADDR, &GATEWAY_MAC)];
    request(&socket, libc::RTM_NEWNEIGH, &ndmsg, &neighbour)?;

    let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST];
    let rtmsg = [[INET, 0, 0, 0], kind, [0; 4]];
    let route = [(libc::RTA_GATEWAY, &gateway[..]), (libc::RTA_OIF, &eth0)];
    request(&socket, libc::RTM_NEWROUTE, rtmsg.as_flattened(), &route)
}

/// Sends one message and waits for the kernel's verdict.
fn request(
    socket: &OwnedFd,
    kind: u16,
    fixed: &[u8],
    attributes: &[(u16, &[u8])],
) -> io::Result<()> {
    let length = |bytes: &[u8]| u16::try_from(bytes.len()).map_err(io::Error::other);
    let mut body = fixed.to_vec();
    for (kind, value) in attributes {
        body.extend([&(length(value)? + 4).to_ne_bytes(), &kind.to_ne_bytes(), *value].concat());
        body.resize(body.len().next_multiple_of(4), 0);
    }
    let total = u32::from(HEADER_LEN + length(&body)?).to_ne_bytes();
    let message = [&total[..], &kind.to_ne_bytes(), &FLAGS.to_ne_bytes(), &[0; 8], &body].concat();
    net::send(socket, &message, SendFlags::empty())?;

    let mut answer = [0; HEADER_LEN as usize + 4];
    net::recv(socket, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
