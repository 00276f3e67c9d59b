//! The few netlink requests that set up a namespace.
//!
//! They are blocking, because they run on a thread that has entered the namespace, and they avoid
//! starting `ip` and `nft` for every sandbox. Numbers that `libc` lacks are named in comments.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const REQUEST: u16 = 0x1;
const ACKED: u16 = REQUEST | 0x4;
/// Also `NLM_F_EXCL | NLM_F_CREATE`.
const CREATE: u16 = ACKED | 0x600;
const NESTED: u16 = 0x8000;
const INET: u8 = 2;
const NFTABLES: u8 = 10;

fn attr(kind: u16, payload: &[u8]) -> Vec<u8> {
    let len = u16::try_from(4 + payload.len()).expect("attributes here are a few bytes long");
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn text(kind: u16, text: &str) -> Vec<u8> {
    attr(kind, &[text.as_bytes(), &[0]].concat())
}

fn nest(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attr(kind | NESTED, &parts.concat())
}

fn message(kind: u16, flags: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    let body = parts.concat();
    let len = u32::try_from(16 + body.len()).expect("messages here are a few bytes long");
    [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

/// A `struct ifinfomsg`.
fn link_header(index: u32, up: bool) -> Vec<u8> {
    let flags = u32::from(up);
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// A socket in the namespace of the thread that opened it.
pub(crate) struct Netlink(OwnedFd);

impl Netlink {
    pub(crate) fn route() -> io::Result<Self> {
        Self::open(None)
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, protocol)?))
    }

    /// Sends messages and reads the acknowledgements that they asked for.
    fn send(&self, messages: &[u8], acks: usize) -> io::Result<()> {
        rustix::net::send(&self.0, messages, SendFlags::empty())?;
        for _ in 0..acks {
            let mut reply = [0; 20];
            rustix::net::recv(&self.0, &mut reply, RecvFlags::empty())?;
            let [.., a, b, c, d] = reply;
            match i32::from_ne_bytes([a, b, c, d]) {
                0 => {}
                error => return Err(io::Error::from_raw_os_error(error.saturating_neg())),
            }
        }
        Ok(())
    }

    pub(crate) fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    pub(crate) fn set_up(&self, index: u32, mac: Option<[u8; 6]>) -> io::Result<()> {
        let mac = mac.map(|mac| attr(libc::IFLA_ADDRESS, &mac)).unwrap_or_default();
        self.send(&message(libc::RTM_NEWLINK, ACKED, &[link_header(index, true), mac]), 1)
    }

    /// Makes a veth pair with `peer` in another namespace.
    pub(crate) fn add_veth(&self, name: &str, peer: &str, to: BorrowedFd<'_>) -> io::Result<()> {
        // One queue each way: the default is one for every CPU, in every sandbox.
        let end = |name| {
            let queues = [libc::IFLA_NUM_TX_QUEUES, libc::IFLA_NUM_RX_QUEUES];
            let queues = queues.map(|kind| attr(kind, &1u32.to_ne_bytes())).concat();
            [link_header(0, false), text(libc::IFLA_IFNAME, name), queues].concat()
        };
        let peer = [end(peer), attr(libc::IFLA_NET_NS_FD, &to.as_raw_fd().to_ne_bytes())];
        let data = nest(libc::IFLA_INFO_DATA, &[nest(1 /* VETH_INFO_PEER */, &peer)]);
        let info = nest(libc::IFLA_LINKINFO, &[text(libc::IFLA_INFO_KIND, "veth"), data]);
        self.send(&message(libc::RTM_NEWLINK, CREATE, &[end(name), info]), 1)
    }

    pub(crate) fn add_address(&self, index: u32, ip: Ipv4Addr, prefix_len: u8) -> io::Result<()> {
        let header = [[INET, prefix_len, 0, 0], index.to_ne_bytes()].concat();
        let parts = [header, attr(libc::IFA_LOCAL, &ip.octets())];
        self.send(&message(libc::RTM_NEWADDR, CREATE, &parts), 1)
    }

    pub(crate) fn add_neighbour(&self, index: u32, ip: Ipv4Addr, mac: [u8; 6]) -> io::Result<()> {
        let [low, high] = libc::NUD_PERMANENT.to_ne_bytes();
        let header = [[INET, 0, 0, 0], index.to_ne_bytes(), [low, high, 0, 0]].concat();
        let parts = [header, attr(libc::NDA_DST, &ip.octets()), attr(libc::NDA_LLADDR, &mac)];
        self.send(&message(libc::RTM_NEWNEIGH, CREATE, &parts), 1)
    }

    pub(crate) fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let route = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST];
        let header = [[INET, 0, 0, 0], route, [0; 4]].concat();
        let parts = [header, attr(libc::RTA_GATEWAY, &gateway.octets())];
        self.send(&message(libc::RTM_NEWROUTE, CREATE, &parts), 1)
    }
}

/// Whether nftables has `table inet <name>` in the calling thread's namespace.
pub(crate) fn has_inet_table(name: &str) -> io::Result<bool> {
    let socket = Netlink::open(Some(rustix::net::netlink::NETFILTER))?.0;
    let request =
        message(u16::from_be_bytes([NFTABLES, 1]), REQUEST, &[vec![1, 0, 0, 0], text(1, name)]);
    rustix::net::send(&socket, &request, SendFlags::empty())?;
    let mut reply = [0; 16];
    rustix::net::recv(&socket, &mut reply, RecvFlags::empty())?;
    Ok(i32::from(u16::from_ne_bytes([reply[4], reply[5]])) != libc::NLMSG_ERROR)
}

/// Adds `table ip nat { chain out { type nat hook postrouting priority 100; masquerade } }` to
/// the calling thread's namespace.
pub(crate) fn masquerade() -> io::Result<()> {
    let batch = |kind| message(kind, REQUEST, &[vec![0, 0, 0, NFTABLES]]);
    let add = |kind: u8, parts: &[Vec<u8>]| {
        let parts = [vec![INET, 0, 0, 0], text(1 /* its table */, "nat"), parts.concat()];
        message(u16::from_be_bytes([NFTABLES, kind]), CREATE, &parts)
    };
    let hook = [attr(1, &4u32.to_be_bytes()), attr(2, &100u32.to_be_bytes())];
    let expressions = [nest(1, &[text(1, "masq")])];
    let messages = [
        batch(0x10),
        add(0 /* table */, &[]),
        add(3 /* chain */, &[text(3, "out"), nest(4, &hook), text(7, "nat")]),
        add(6 /* rule */, &[text(2, "out"), nest(4, &expressions)]),
        batch(0x11),
    ];
    Netlink::open(Some(rustix::net::netlink::NETFILTER))?.send(&messages.concat(), 3)
}
