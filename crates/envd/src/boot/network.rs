//! The guest's network, and envd's own way to the node.
//!
//! ```text
//! node --- card [ envd's namespace: its two listeners ] veth --- eth0 [ everything else ]
//! ```
//!
//! The network card is in a namespace that no command is in, so the firewall, routes and devices
//! that the guest's root controls do not lie between the node and envd. Both namespaces have the
//! guest's address. What the node sends to envd's ports stays in envd's, and every other frame
//! passes through unchanged in both directions, so the node sees one machine.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;

use coppice_protocol::control::{self, GATEWAY};
use coppice_protocol::envd;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::netlink::{Key, Netlink};
use super::optional;
use crate::{Result, Step};

const DEVICE: &str = "eth0";

/// Brings the network up, and returns what `listen` made in envd's namespace.
///
/// A kernel of the user's own may lack what that takes. The card then stays with the commands,
/// and the result is `None`.
pub fn start<T>(listen: impl FnOnce() -> io::Result<T>) -> Result<Option<T>> {
    let netlink = Netlink::open().step("configure the network")?;
    let card = netlink.index_of(DEVICE).step("find the network device eth0")?;
    let listeners = isolate(&netlink, card, listen);
    let listeners = optional(listeners.step("give envd a network namespace of its own"));
    disable_ipv6(DEVICE);
    configure(&netlink).step("configure the network")?;
    Ok(listeners)
}

fn isolate<T>(
    shared: &Netlink,
    card: u32,
    listen: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    let home = File::open("proc/thread-self/ns/net")?;
    // SAFETY: only the network namespace is unshared, not the descriptor table.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
    disable_ipv6("default");
    // From here on only sockets hold the namespace, so it has no name by which to enter it.
    let made = (File::open("proc/thread-self/ns/net"), Netlink::open(), listen());
    move_into_link_name_space(home.as_fd(), Some(LinkNameSpaceType::Network))?;
    let (namespace, own, listeners) = (made.0?, made.1?, made.2?);

    shared.move_to(card, namespace.as_fd(), DEVICE)?;
    let card = own.index_of(DEVICE)?;
    let veth = pass_through(&own, card);
    own.move_to(*veth.as_ref().unwrap_or(&card), home.as_fd(), DEVICE)?;
    veth.map(|_| listeners)
}

/// Joins the card to a veth pair, and returns the end that is to be the guest's `eth0`.
fn pass_through(netlink: &Netlink, card: u32) -> io::Result<u32> {
    netlink.add_veth("outer", "inner")?;
    let outer = netlink.index_of("outer")?;
    let for_envd = [control::PORT, envd::PORT].map(|port| {
        let is_tcp = Key { offset: 8, mask: 0xff << 16, value: 6 << 16 };
        let is_from_node = Key { offset: 12, mask: u32::MAX, value: GATEWAY.to_bits() };
        // The node sends no IP options, so the TCP header is at a fixed place.
        [is_tcp, is_from_node, Key { offset: 20, mask: 0xffff, value: port.into() }]
    });
    netlink.redirect(card, outer, &for_envd)?;
    netlink.redirect(outer, card, &[])?;
    netlink.set_up(outer)?;
    configure(netlink)?;
    netlink.index_of("inner")
}

fn configure(netlink: &Netlink) -> io::Result<()> {
    let device = netlink.index_of(DEVICE)?;
    netlink.set_up(netlink.index_of("lo")?)?;
    netlink.set_up(device)?;
    netlink.add_address_and_route(device)
}

/// The guest's addresses in private networks, each with the length of its prefix.
#[derive(Default)]
pub struct Addresses(RefCell<Vec<(Ipv4Addr, u8)>>);

impl Addresses {
    pub fn set(&self, wanted: Vec<(Ipv4Addr, u8)>) -> io::Result<()> {
        let mut own = self.0.borrow_mut();
        if *own == wanted {
            return Ok(());
        }
        let netlink = Netlink::open()?;
        let device = netlink.index_of(DEVICE)?;
        for address in own.extract_if(.., |address| !wanted.contains(address)) {
            // The guest's root may have removed it.
            let _ = netlink.leave(device, address);
        }
        for address in wanted {
            if !own.contains(&address) {
                netlink.join(device, address)?;
                own.push(address);
            }
        }
        Ok(())
    }
}

/// Router solicitations would wake an idle guest. A kernel without IPv6 lacks the file.
fn disable_ipv6(device: &str) {
    let _ = fs::write(format!("proc/sys/net/ipv6/conf/{device}/disable_ipv6"), "1");
}
