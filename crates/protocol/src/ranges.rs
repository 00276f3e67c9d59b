//! The addresses that a client may not reach through a node, by a guest or by a pull.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;

const fn net(a: u8, b: u8, c: u8, d: u8, prefix_len: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix_len)
}

pub const PRIVATE: [Ipv4Net; 12] = [
    net(0, 0, 0, 0, 8),
    net(10, 0, 0, 0, 8),
    net(100, 64, 0, 0, 10),
    net(127, 0, 0, 0, 8),
    net(169, 254, 0, 0, 16),
    net(172, 16, 0, 0, 12),
    net(192, 0, 0, 0, 24),
    net(192, 168, 0, 0, 16),
    net(198, 18, 0, 0, 15),
    net(224, 0, 0, 0, 3),
    // Public, but where Azure's hosts answer their VMs.
    net(168, 63, 129, 16, 32),
    // Public, but Google keeps it for the Services inside GKE clusters.
    net(34, 118, 224, 0, 20),
];

pub fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => PRIVATE.iter().any(|net| net.contains(&address)),
        // Global unicast is 2000::/3.
        IpAddr::V6(address) => address.segments()[0] >> 13 != 1,
    }
}
