//! A refusal read from the kernel's packet log names the packet's destination and nothing else.

use std::net::{Ipv4Addr, SocketAddrV4};

use coppice_net::fuzzing::{destination, packet};

pub fn run(input: &[u8]) -> bool {
    let Some(packet) = packet(input) else { return false };
    let Some(target) = destination(packet) else { return false };
    let address: Ipv4Addr = match target.split_once(' ') {
        Some(("tcp" | "udp", to)) => *to.parse::<SocketAddrV4>().expect("address and port").ip(),
        Some(("ip", to)) => to.parse().expect("an address"),
        _ => panic!("{target:?} names no protocol"),
    };
    assert_eq!(address.octets(), packet[16..20]);
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let attribute = |kind: u16, body: &[u8]| {
        let len = u16::try_from(4 + body.len()).expect("a short attribute");
        let mut bytes = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), body].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    };
    let message = |protocol: u8| {
        let header = [0x45, 0, 0, 28, 0, 1, 0, 0, 64, protocol, 0, 0, 192, 0, 2, 1, 203, 0, 113, 9];
        let packet = [&header[..], &[0x80, 0, 1, 0xbb, 0, 8, 0, 0]].concat();
        [vec![0; 20], attribute(10, b"no\0"), attribute(9, &packet)].concat()
    };
    [1, 6, 17].map(message).into()
}
