//! Private networks between the sandboxes of one node.
//!
//! ```text
//! guest --- tap0 [ its namespace ] peer<N> --- [ the network's hub ] --- peer<M> [ ... ] --- guest
//! ```
//!
//! A hub is a namespace that has a route to each member's address and no other, so nothing that
//! enters it can go anywhere else. Each member's own namespace checks the source of what it sends.
//! Only the node holds a hub, so a restart of the node makes new ones.

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use coppice_protocol::control::GUEST;
use coppice_protocol::networks::router;
use ipnet::Ipv4Net;
use parking_lot::Mutex;

use crate::namespace::{FORWARD, HOST_MAC, Namespace, TAP, UPLINK_MAC};
use crate::netlink::Netlink;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    /// The network's ID.
    pub network: String,
    /// With the length of the subnet's prefix.
    pub address: Ipv4Net,
    /// What the other members can look it up by, in lower case.
    pub names: Vec<String>,
}

#[derive(Debug)]
struct Hub {
    namespace: Namespace,
    /// By the name of the link.
    members: Mutex<HashMap<String, Membership>>,
}

/// The hubs of the networks that have a member here.
#[derive(Debug, Default)]
pub(crate) struct Hubs {
    by_network: Mutex<HashMap<String, Weak<Hub>>>,
    links_made: AtomicU32,
}

/// A namespace's link to a hub. It goes with the namespace.
pub(crate) struct Joined {
    pub(crate) membership: Membership,
    hub: Arc<Hub>,
    link: String,
}

impl Hubs {
    fn get_or_make(&self, network: &str) -> io::Result<Arc<Hub>> {
        let mut hubs = self.by_network.lock();
        if let Some(hub) = hubs.get(network).and_then(Weak::upgrade) {
            return Ok(hub);
        }
        hubs.retain(|_, hub| hub.strong_count() > 0);
        let namespace = Namespace::with(|| Ok(())).map_err(io::Error::other)?;
        let hub = Arc::new(Hub { namespace, members: Mutex::default() });
        hubs.insert(network.into(), Arc::downgrade(&hub));
        Ok(hub)
    }

    /// It blocks.
    pub(crate) fn join(&self, namespace: &Namespace, membership: Membership) -> io::Result<Joined> {
        let hub = self.get_or_make(&membership.network)?;
        let (inside, at_hub) =
            (namespace.enter(Netlink::route)?, hub.namespace.enter(Netlink::route)?);
        let link = loop {
            let name = format!("peer{}", self.links_made.fetch_add(1, Ordering::Relaxed));
            // An adopted namespace may still have a link from before the restart.
            match at_hub.add_veth((&name, HOST_MAC), (&name, UPLINK_MAC), namespace.as_fd()) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => break made.map(|()| name)?,
            }
        };
        let (subnet, own) = (membership.address.trunc(), membership.address.addr());
        let (hubs_end, own_end) = (at_hub.index_of(&link)?, inside.index_of(&link)?);
        for (netlink, index) in [(&at_hub, hubs_end), (&inside, own_end)] {
            netlink.configure(index, &[FORWARD])?;
            netlink.set_up(index, None)?;
        }
        // With an address the hub can say that a member is not there.
        at_hub.add_address(hubs_end, router(subnet), 32)?;
        at_hub.add_neighbour(hubs_end, own, UPLINK_MAC)?;
        at_hub.add_route(own.into(), own, hubs_end)?;
        inside.add_neighbour(own_end, router(subnet), HOST_MAC)?;
        inside.add_route(subnet, router(subnet), own_end)?;
        inside.add_route(own.into(), GUEST, inside.index_of(TAP)?)?;
        hub.members.lock().insert(link.clone(), membership.clone());
        Ok(Joined { membership, hub, link })
    }
}

impl Joined {
    /// The addresses of the members that have this name.
    pub(crate) fn look_up(&self, name: &str) -> Vec<Ipv4Addr> {
        let members = self.hub.members.lock();
        let named = members.values().filter(|member| member.names.iter().any(|own| own == name));
        named.map(|member| member.address.addr()).collect()
    }

    pub(crate) fn rename(&mut self, names: &[String]) {
        self.membership.names = names.into();
        self.hub.members.lock().insert(self.link.clone(), self.membership.clone());
    }

    /// Cuts the link while its namespace lives on. It blocks.
    pub(crate) fn leave(self, namespace: &Namespace) -> io::Result<()> {
        let (inside, own) = (namespace.enter(Netlink::route)?, self.membership.address.addr());
        inside.remove_route(own.into(), GUEST, inside.index_of(TAP)?)?;
        let netlink = self.hub.namespace.enter(Netlink::route)?;
        netlink.remove_link(netlink.index_of(&self.link)?)
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        self.hub.members.lock().remove(&self.link);
    }
}
