//! The range that the links between the host and the namespaces are numbered from.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    base: Ipv4Addr,
    prefix_len: u8,
}

impl Subnet {
    pub const DEFAULT: Self = Self { base: Ipv4Addr::new(10, 213, 0, 0), prefix_len: 16 };

    /// How many links fit: each takes a /31.
    pub(crate) fn slots(self) -> u32 {
        1 << (31 - self.prefix_len)
    }

    /// The host's address and the namespace's on a link.
    pub(crate) fn link(self, slot: u32) -> (Ipv4Addr, Ipv4Addr) {
        let host = self.base.to_bits() + slot * 2;
        (host.into(), (host + 1).into())
    }
}

impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.split_once('/').and_then(|(a, n)| a.parse().ok().zip(n.parse().ok()));
        match parsed {
            Some((base, prefix_len @ 12..=28))
                if Ipv4Addr::is_private(&base) && base.to_bits() << prefix_len == 0 =>
            {
                Ok(Self { base, prefix_len })
            }
            _ => Err(format!("`{text}` is not a private IPv4 network from /12 to /28")),
        }
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.base, self.prefix_len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_link_ends_the_range() {
        let subnet: Subnet = "192.168.8.0/24".parse().unwrap();
        assert_eq!(subnet.link(subnet.slots() - 1).1, Ipv4Addr::new(192, 168, 8, 255));
    }

    #[test]
    fn refuses_what_is_not_a_private_network() {
        for text in ["10.0.0.1/16", "203.0.113.0/24", "10.0.0.0/8", "10.0.0.0/40", "10.0.0.0"] {
            assert!(text.parse::<Subnet>().unwrap_err().contains(text));
        }
    }
}
