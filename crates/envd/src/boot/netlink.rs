//! The few rtnetlink requests that set up the guest's network.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use coppice_protocol::control::{GATEWAY, GATEWAY_MAC, GUEST, GUEST_MAC, PREFIX_LEN};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const INET: u8 = 2;
/// `NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE`
const FLAGS: u16 = 0x405;
const HEADER_LEN: u16 = 16;
/// The handle of a device's ingress queue, and the parent under which that queue is made.
const INGRESS: [u32; 2] = [0xffff_0000, 0xffff_fff1];

/// One condition of a `u32` filter: the word at `offset` of the IP packet, masked, is `value`.
pub struct Key {
    pub offset: u32,
    pub mask: u32,
    pub value: u32,
}

/// It acts on the network namespace in which it was opened.
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?))
    }

    pub fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(net::netdevice::name_to_index(&self.0, name)?)
    }

    pub fn set_up(&self, device: u32) -> io::Result<()> {
        let up = libc::IFF_UP.cast_unsigned();
        self.request(libc::RTM_NEWLINK, &[words([0, device, up, up])])
    }

    /// Moves a device to another network namespace, and names it there.
    pub fn move_to(&self, device: u32, namespace: BorrowedFd<'_>, name: &str) -> io::Result<()> {
        let namespace = attribute(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes());
        let parts = [words([0, device, 0, 0]), namespace, text(libc::IFLA_IFNAME, name)];
        self.request(libc::RTM_NEWLINK, &parts)
    }

    /// Makes a veth pair. The end `inner` has the guest's hardware address.
    pub fn add_veth(&self, outer: &str, inner: &str) -> io::Result<()> {
        const VETH_INFO_PEER: u16 = 1;
        let address = attribute(libc::IFLA_ADDRESS, &GUEST_MAC);
        let peer = [words([0; 4]), text(libc::IFLA_IFNAME, inner), address].concat();
        let data = attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer));
        let kind = text(libc::IFLA_INFO_KIND, "veth");
        let info = attribute(libc::IFLA_LINKINFO, &[kind, data].concat());
        self.request(libc::RTM_NEWLINK, &[words([0; 4]), text(libc::IFLA_IFNAME, outer), info])
    }

    /// Gives a device the guest's address, and a default route through the gateway.
    pub fn add_address_and_route(&self, device: u32) -> io::Result<()> {
        self.request(libc::RTM_NEWADDR, &[address_of(device, GUEST, PREFIX_LEN)])?;
        let state = libc::NUD_PERMANENT.to_ne_bytes();
        let ndmsg = [&[INET, 0, 0, 0][..], &device.to_ne_bytes(), &state, &[0, 0]].concat();
        let gateway = attribute(libc::NDA_DST, &GATEWAY.octets());
        let hardware = attribute(libc::NDA_LLADDR, &GATEWAY_MAC);
        self.request(libc::RTM_NEWNEIGH, &[ndmsg, gateway, hardware])?;
        self.request(libc::RTM_NEWROUTE, &[route_via_gateway(device, 0)])
    }

    /// Gives a device one more address, from which its subnet is reached through the gateway.
    pub fn join(&self, device: u32, (address, prefix_len): (Ipv4Addr, u8)) -> io::Result<()> {
        let no_route = attribute(libc::IFA_FLAGS, &libc::IFA_F_NOPREFIXROUTE.to_ne_bytes());
        self.request(libc::RTM_NEWADDR, &[address_of(device, address, prefix_len), no_route])?;
        let mask = u32::MAX.checked_shl(32 - u32::from(prefix_len.min(32))).unwrap_or(0);
        let subnet = attribute(libc::RTA_DST, &(address.to_bits() & mask).to_be_bytes());
        let source = attribute(libc::RTA_PREFSRC, &address.octets());
        self.request(libc::RTM_NEWROUTE, &[route_via_gateway(device, prefix_len), subnet, source])
    }

    /// The route goes with the address.
    pub fn leave(&self, device: u32, (address, prefix_len): (Ipv4Addr, u8)) -> io::Result<()> {
        self.request(libc::RTM_DELADDR, &[address_of(device, address, prefix_len)])
    }

    /// Has every frame that arrives on `from` leave through `to`, except the IPv4 packets that
    /// meet all the keys of one entry of `kept`. In the words of `tc`, these are `u32` filters on
    /// the `ingress` queue, the last with the action `mirred egress redirect`.
    pub fn redirect(&self, from: u32, to: u32, kept: &[[Key; 3]]) -> io::Result<()> {
        const TCA_U32_SEL: u16 = 5;
        const TCA_U32_ACT: u16 = 7;
        const TCA_MIRRED_PARMS: u16 = 2;
        const TC_U32_TERMINAL: u8 = 1;
        const TC_ACT_STOLEN: u32 = 4;
        const TCA_EGRESS_REDIR: u32 = 1;
        const ETH_P_IP: u16 = 0x800;
        const ETH_P_ALL: u16 = 3;

        let [queue, parent] = INGRESS;
        let kind = text(libc::TCA_KIND, "ingress");
        self.request(libc::RTM_NEWQDISC, &[words([0, from, queue, parent, 0]), kind])?;

        let filter = |priority: u32, protocol: u16, keys: &[Key], action: &[u8]| {
            let count = u8::try_from(keys.len()).map_err(io::Error::other)?;
            let mut selector = [[TC_U32_TERMINAL, 0, count, 0], [0; 4], [0; 4], [0; 4]].concat();
            for key in keys {
                selector.extend(words([key.mask.to_be(), key.value.to_be(), key.offset, 0]));
            }
            let options = [&attribute(TCA_U32_SEL, &selector), action].concat();
            let tcmsg = words([0, from, 0, queue, priority << 16 | u32::from(protocol.to_be())]);
            let parts =
                [tcmsg, text(libc::TCA_KIND, "u32"), attribute(libc::TCA_OPTIONS, &options)];
            self.request(libc::RTM_NEWTFILTER, &parts)
        };
        kept.iter().try_for_each(|keys| filter(1, ETH_P_IP, keys, &[]))?;

        // An action has its kind and options under the same two numbers as a filter.
        let parameters = words([0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, to]);
        let options = attribute(libc::TCA_OPTIONS, &attribute(TCA_MIRRED_PARMS, &parameters));
        let first_action = attribute(1, &[text(libc::TCA_KIND, "mirred"), options].concat());
        let anything = Key { offset: 0, mask: 0, value: 0 };
        filter(2, ETH_P_ALL, &[anything], &attribute(TCA_U32_ACT, &first_action))
    }

    /// Sends one message and waits for the kernel's verdict.
    fn request(&self, kind: u16, parts: &[Vec<u8>]) -> io::Result<()> {
        let body = parts.concat();
        let total =
            u32::try_from(usize::from(HEADER_LEN) + body.len()).map_err(io::Error::other)?;
        let header = [&total.to_ne_bytes()[..], &kind.to_ne_bytes(), &FLAGS.to_ne_bytes(), &[0; 8]];
        net::send(&self.0, &[header.concat(), body].concat(), SendFlags::empty())?;

        let mut answer = [0; HEADER_LEN as usize + 4];
        net::recv(&self.0, &mut answer, RecvFlags::empty())?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }
}

fn address_of(device: u32, address: Ipv4Addr, prefix_len: u8) -> Vec<u8> {
    let ifaddrmsg = [[INET, prefix_len, 0, libc::RT_SCOPE_UNIVERSE], device.to_ne_bytes()].concat();
    let octets = address.octets();
    [ifaddrmsg, attribute(libc::IFA_LOCAL, &octets), attribute(libc::IFA_ADDRESS, &octets)].concat()
}

fn route_via_gateway(device: u32, prefix_len: u8) -> Vec<u8> {
    let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST];
    let rtmsg = [[INET, prefix_len, 0, 0], kind, [0; 4]].concat();
    let via = attribute(libc::RTA_GATEWAY, &GATEWAY.octets());
    [rtmsg, via, attribute(libc::RTA_OIF, &device.to_ne_bytes())].concat()
}

fn words<const N: usize>(words: [u32; N]) -> Vec<u8> {
    words.map(u32::to_ne_bytes).concat()
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    // The values here are all short, and the kernel would refuse a length of zero.
    let length = u16::try_from(value.len() + 4).unwrap_or_default();
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
