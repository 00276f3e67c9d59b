//! Ranges that are closed to guests beside the private ones.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use coppice_protocol::ranges::PRIVATE;
use ipnet::{IpNet, Ipv4Net};

/// Kubernetes' API server takes no wider range for Services.
const WIDEST_SERVICE_PREFIX: u8 = 12;

/// An IPv4 range, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range(pub(crate) Ipv4Net);

impl FromStr for Range {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match crate::policy::range(text.trim()) {
            Some(IpNet::V4(net)) => Ok(Self(net.trunc())),
            _ => Err(format!("`{text}` is not an IPv4 address or range")),
        }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The range to close for the Services of a Kubernetes cluster whose API is at `api`, unless that
/// address is closed already. A pod is not told the range, but the API's Service has the range's
/// second address, so this is the widest range that could start just before `api`.
pub fn kubernetes_services(api: Ipv4Addr, closed: &[Range]) -> Option<Range> {
    if PRIVATE.iter().chain(closed.iter().map(|range| &range.0)).any(|net| net.contains(&api)) {
        return None;
    }
    let around = (WIDEST_SERVICE_PREFIX..32).map(|len| Ipv4Net::new_assert(api, len).trunc());
    let mut fitting = around.filter(|net| api.to_bits() - net.network().to_bits() == 1);
    Some(Range(fitting.next().unwrap_or(api.into())))
}

/// What is left of an opened range once the narrower closed ranges inside it are taken out.
pub(crate) fn without(open: Ipv4Net, closed: &[Ipv4Net]) -> Vec<Ipv4Net> {
    if !closed.iter().any(|net| open.contains(net) && *net != open) {
        return vec![open];
    }
    let halves = open.subnets(open.prefix_len() + 1).into_iter().flatten();
    halves.filter(|half| !closed.contains(half)).flat_map(|half| without(half, closed)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_services_range_follows_from_the_address_of_the_api() {
        let services = |api: &str, closed: &[Range]| {
            kubernetes_services(api.parse().unwrap(), closed).map(|range| range.to_string())
        };
        assert_eq!(services("203.0.113.1", &[]).unwrap(), "203.0.113.0/24");
        assert_eq!(services("11.0.0.1", &[]).unwrap(), "11.0.0.0/12");
        assert_eq!(services("203.0.113.10", &[]).unwrap(), "203.0.113.10/32");
        assert_eq!(services("11.0.0.1", &["11.0.0.0/20".parse().unwrap()]), None);
        assert_eq!((services("10.96.0.1", &[]), services("34.118.224.1", &[])), (None, None));
    }

    #[test]
    fn the_narrower_of_an_opened_and_a_closed_range_wins() {
        let left = |open: &str, closed: &str| {
            format!("{:?}", without(open.parse().unwrap(), &[closed.parse().unwrap()]))
        };
        assert_eq!(left("10.0.0.0/8", "10.64.0.0/10"), "[10.0.0.0/10, 10.128.0.0/9]");
        assert_eq!(left("10.1.0.0/16", "10.0.0.0/8"), "[10.1.0.0/16]");
        assert_eq!(left("10.0.0.0/31", "10.0.0.1/32"), "[10.0.0.0/32]");
    }
}
