//! The few netlink requests that set up a namespace.
//!
//! They are blocking, because they run on a thread that has entered the namespace, and they avoid
//! starting `ip` and `nft` for every sandbox. Numbers that `libc` lacks are named in comments.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use ipnet::Ipv4Net;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

pub(crate) const REQUEST: u16 = 0x1;
pub(crate) const ACKED: u16 = REQUEST | 0x4;
/// Also `NLM_F_EXCL | NLM_F_CREATE`.
const CREATE: u16 = ACKED | 0x600;
const NESTED: u16 = 0x8000;
pub(crate) const INET: u8 = 2;

pub(crate) fn attr(kind: u16, payload: &[u8]) -> Vec<u8> {
    let len = u16::try_from(4 + payload.len()).expect("attributes here are a few bytes long");
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub(crate) fn text(kind: u16, text: &str) -> Vec<u8> {
    attr(kind, &[text.as_bytes(), &[0]].concat())
}

pub(crate) fn nest(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attr(kind | NESTED, &parts.concat())
}

pub(crate) fn message(kind: u16, flags: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    let body = parts.concat();
    let len = u32::try_from(16 + body.len()).expect("messages here are a few bytes long");
    [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

/// A `struct rtmsg`, and its attributes.
fn route(to: Ipv4Net, via: Ipv4Addr, index: u32) -> [Vec<u8>; 4] {
    let route = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST];
    [
        [[INET, to.prefix_len(), 0, 0], route, 4u32.to_ne_bytes() /* RTNH_F_ONLINK */].concat(),
        attr(libc::RTA_DST, &to.network().octets()),
        attr(libc::RTA_GATEWAY, &via.octets()),
        attr(libc::RTA_OIF, &index.to_ne_bytes()),
    ]
}

/// A `struct ifinfomsg`.
fn link_header(index: u32, up: bool) -> Vec<u8> {
    let flags = u32::from(up);
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// A socket in the namespace of the thread that opened it.
pub(crate) struct Netlink(pub(crate) OwnedFd);

impl Netlink {
    pub(crate) fn route() -> io::Result<Self> {
        Self::open(None)
    }

    pub(crate) fn filter() -> io::Result<Self> {
        Self::open(Some(rustix::net::netlink::NETFILTER))
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, protocol)?))
    }

    /// Sends messages and reads the first reply, which may be an error.
    pub(crate) fn send(&self, messages: &[u8]) -> io::Result<()> {
        self.ask(messages).map(drop)
    }

    /// Like [`Self::send`], and returns the four bytes that follow the reply's header.
    pub(crate) fn ask(&self, messages: &[u8]) -> io::Result<[u8; 4]> {
        if messages.len() > 64 << 10 {
            rustix::net::sockopt::set_socket_send_buffer_size_force(&self.0, messages.len() * 2)?;
        }
        rustix::net::send(&self.0, messages, SendFlags::empty())?;
        let mut reply = [0; 20];
        rustix::net::recv(&self.0, &mut reply, RecvFlags::empty())?;
        let [_, _, _, _, low, high, .., a, b, c, d] = reply;
        match (u16::from_ne_bytes([low, high]).into(), i32::from_ne_bytes([a, b, c, d])) {
            (libc::NLMSG_ERROR, error @ ..0) => Err(io::Error::from_raw_os_error(-error)),
            _ => Ok([a, b, c, d]),
        }
    }

    pub(crate) fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    pub(crate) fn set_up(&self, index: u32, mac: Option<[u8; 6]>) -> io::Result<()> {
        let mac = mac.map(|mac| attr(libc::IFLA_ADDRESS, &mac)).unwrap_or_default();
        self.send(&message(libc::RTM_NEWLINK, ACKED, &[link_header(index, true), mac]))
    }

    /// Sets some of a device's IPv4 settings, by their numbers in `linux/ip.h`.
    ///
    /// Their sysctls would do the same, but all namespaces' sysctls share a chain in the kernel's
    /// cache of names, so opening one takes longer with each sandbox.
    pub(crate) fn configure(&self, index: u32, settings: &[(u16, u32)]) -> io::Result<()> {
        let values: Vec<_> =
            settings.iter().map(|(kind, value)| attr(*kind, &value.to_ne_bytes())).collect();
        let inet = nest(INET.into(), &[nest(1 /* IFLA_INET_CONF */, &values)]);
        self.send(&message(
            libc::RTM_NEWLINK,
            ACKED,
            &[link_header(index, false), nest(libc::IFLA_AF_SPEC, &[inet])],
        ))
    }

    /// Makes a veth pair with `peer` in another namespace. Each end is a name and a MAC. udev
    /// replaces a MAC that the kernel chose, at some later time, and keeps one that is given here.
    pub(crate) fn add_veth(
        &self,
        own: (&str, [u8; 6]),
        peer: (&str, [u8; 6]),
        to: BorrowedFd<'_>,
    ) -> io::Result<()> {
        // One queue each way: the default is one for every CPU, in every sandbox.
        let end = |(name, mac): (&str, [u8; 6])| {
            let queues = [libc::IFLA_NUM_TX_QUEUES, libc::IFLA_NUM_RX_QUEUES];
            let queues = queues.map(|kind| attr(kind, &1u32.to_ne_bytes())).concat();
            let mac = attr(libc::IFLA_ADDRESS, &mac);
            [link_header(0, false), text(libc::IFLA_IFNAME, name), mac, queues].concat()
        };
        let peer = [end(peer), attr(libc::IFLA_NET_NS_FD, &to.as_raw_fd().to_ne_bytes())];
        let data = nest(libc::IFLA_INFO_DATA, &[nest(1 /* VETH_INFO_PEER */, &peer)]);
        let info = nest(libc::IFLA_LINKINFO, &[text(libc::IFLA_INFO_KIND, "veth"), data]);
        self.send(&message(libc::RTM_NEWLINK, CREATE, &[end(own), info]))
    }

    pub(crate) fn add_address(&self, index: u32, ip: Ipv4Addr, prefix_len: u8) -> io::Result<()> {
        let header = [[INET, prefix_len, 0, 0], index.to_ne_bytes()].concat();
        let parts = [header, attr(libc::IFA_LOCAL, &ip.octets())];
        self.send(&message(libc::RTM_NEWADDR, CREATE, &parts))
    }

    /// A permanent entry. Those do not count towards the limit of the ARP table, which all
    /// namespaces share and which is 1,024 entries by default.
    pub(crate) fn add_neighbour(&self, index: u32, ip: Ipv4Addr, mac: [u8; 6]) -> io::Result<()> {
        let [low, high] = libc::NUD_PERMANENT.to_ne_bytes();
        let header = [[INET, 0, 0, 0], index.to_ne_bytes(), [low, high, 0, 0]].concat();
        let parts = [header, attr(libc::NDA_DST, &ip.octets()), attr(libc::NDA_LLADDR, &mac)];
        self.send(&message(libc::RTM_NEWNEIGH, CREATE, &parts))
    }

    /// Queues what a device sends beyond `rate` bytes a second, for up to a tenth of a second.
    pub(crate) fn shape(&self, index: u32, rate: u64) -> io::Result<()> {
        let small = |number: u64| u32::try_from(number).unwrap_or(u32::MAX).to_ne_bytes();
        // The bucket and the queue must hold whole packets, and the largest are 64 KiB.
        let (burst, queue) = (small((rate / 50).max(128 << 10)), small((rate / 10).max(256 << 10)));
        // A `struct tc_tbf_qopt`: an Ethernet rate, no peak rate, and the queue's limit.
        let none = [0; 4];
        let settings = [[0, 1, 0, 0], none, small(rate), none, none, none, queue, none, none];
        let options = [
            attr(1 /* TCA_TBF_PARMS */, &settings.concat()),
            attr(4 /* TCA_TBF_RATE64 */, &rate.to_ne_bytes()),
            attr(6 /* TCA_TBF_BURST */, &burst),
        ];
        let header = [0, index, 0, u32::MAX /* TC_H_ROOT */, 0].map(u32::to_ne_bytes).concat();
        let parts = [header, text(libc::TCA_KIND, "tbf"), nest(libc::TCA_OPTIONS, &options)];
        self.send(&message(libc::RTM_NEWQDISC, CREATE, &parts))
    }

    pub(crate) fn remove_link(&self, index: u32) -> io::Result<()> {
        self.send(&message(libc::RTM_DELLINK, ACKED, &[link_header(index, false)]))
    }

    /// A route through a neighbour on that device. It goes ahead of any other to the same place, as
    /// when a new VM takes over the address of one that is yet to end.
    pub(crate) fn add_route(&self, to: Ipv4Net, via: Ipv4Addr, index: u32) -> io::Result<()> {
        let parts = route(to, via, index);
        match self.send(&message(libc::RTM_NEWROUTE, ACKED | 0x400 /* NLM_F_CREATE */, &parts)) {
            // The very same route.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            added => added,
        }
    }

    pub(crate) fn remove_route(&self, to: Ipv4Net, via: Ipv4Addr, index: u32) -> io::Result<()> {
        self.send(&message(libc::RTM_DELROUTE, ACKED, &route(to, via, index)))
    }

    pub(crate) fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let route = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST];
        let header = [[INET, 0, 0, 0], route, [0; 4]].concat();
        let parts = [header, attr(libc::RTA_GATEWAY, &gateway.octets())];
        self.send(&message(libc::RTM_NEWROUTE, CREATE, &parts))
    }
}
