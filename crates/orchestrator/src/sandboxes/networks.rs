//! Private networks: their records, their members' addresses, and which node has the members.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use coppice_catalog::Kind;
use coppice_model::{Elsewhere, Error, Page, Record, Result, Selection, clock, ids};
use coppice_protocol::networks::{Endpoint, Join, NewNetwork, PrivateNetwork, router};
use coppice_store::Exclusive;
use ipnet::Ipv4Net;

use super::Sandboxes;
use crate::request::{Command, Request};

/// Subnets come from the range for benchmarks, where no operator has a host that guests need.
const POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
const PREFIX_LEN: u8 = 24;
const MAX_JOINED: usize = 16;
const MAX_ALIASES: usize = 64;
/// For each key.
const MAX_NETWORKS: usize = 10_000;

/// A network that a sandbox is about to join, and how.
pub(super) type Wanted = (PrivateNetwork, Join);

fn check_name(what: &str, name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    let bad = || {
        Error::Invalid(format!(
            "{what} has up to 253 letters, digits, `_`, `.` and `-`, not `{name:.300}`"
        ))
    };
    ((1..=253).contains(&name.len()) && name.chars().all(is_allowed)).then_some(()).ok_or_else(bad)
}

fn parse_subnet(text: &str) -> Result<Ipv4Net> {
    let is_usable = |net: &Ipv4Net| {
        let is_private = net.network().is_private() && net.broadcast().is_private();
        (8..=29).contains(&net.prefix_len())
            && *net == net.trunc()
            && (is_private || POOL.contains(net))
    };
    text.parse().ok().filter(is_usable).ok_or_else(|| {
        Error::Invalid(format!(
            "the subnet `{text:.60}` is not a private IPv4 network from /8 to /29"
        ))
    })
}

impl Sandboxes {
    pub async fn networks(&self, owner: &str) -> Result<Vec<PrivateNetwork>> {
        Ok(self.services.store.catalog.resources((owner, Kind::Network), "").await?)
    }

    /// By its name, its ID or the start of that.
    pub async fn network(&self, owner: &str, reference: &str) -> Result<PrivateNetwork> {
        let (catalog, place) = (&self.services.store.catalog, (owner, Kind::Network));
        let mut found = catalog.resource(place, reference).await?;
        if found.is_none() && reference.len() >= 12 {
            found = catalog.resources(place, reference).await?.pop();
        }
        found.ok_or_else(|| Error::NotFound(format!("network {reference:.300} not found")))
    }

    pub async fn create_network(&self, owner: &str, new: NewNetwork) -> Result<PrivateNetwork> {
        let (NewNetwork { name, subnet, group, metadata }, store) = (new, &self.services.store);
        check_name("a network's name", &name)?;
        let subnet = subnet.as_deref().map(parse_subnet).transpose()?;
        let _alone = store.exclusive(format!("networks of {owner}")).await?;
        let mut others = self.networks(owner).await?;
        if others.iter().any(|other| other.name == name) {
            return Err(Error::Conflict(format!("network with name {name} already exists")));
        } else if others.len() >= MAX_NETWORKS {
            return Err(Error::Invalid(format!("a key may have {MAX_NETWORKS} networks")));
        }
        // Networks are apart, so a subnet must differ only from those that one sandbox also joins.
        // That is likeliest for the newest ones, so the subnet that was taken longest ago is reused.
        others.sort_by_key(|other| other.created_at);
        let last_use = |net: &Ipv4Net| others.iter().rposition(|other| other.subnet == *net);
        let free = || POOL.subnets(PREFIX_LEN).into_iter().flatten().min_by_key(last_use);
        let network = PrivateNetwork {
            network_id: ids::id(),
            subnet: subnet.or_else(free).unwrap_or(POOL),
            group: group.unwrap_or_else(|| name.clone()),
            name,
            metadata: metadata.unwrap_or_default(),
            created_at: clock::now(),
        };
        check_name("a network's group", &network.group)?;
        let names = [&*network.name, &network.network_id];
        store.catalog.put_resource((owner, Kind::Network), names, &[], &network).await?;
        Ok(store.catalog.sync().await.map(|()| network)?)
    }

    /// Stopped containers that have joined it keep their places among themselves.
    pub async fn remove_network(&self, owner: &str, reference: &str) -> Result<()> {
        let PrivateNetwork { network_id, name, .. } = self.network(owner, reference).await?;
        let _alone = self.lock_network(&network_id).await?;
        let is_active = |it: &&Arc<Record>| it.status().is_none_or(|status| status.is_alive());
        if let Some(member) = self.members(owner, &network_id, None).await?.iter().find(is_active) {
            return Err(Error::Conflict(format!(
                "network {name} has active endpoints, such as sandbox {}",
                member.id
            )));
        }
        let catalog = &self.services.store.catalog;
        catalog.remove_resource((owner, Kind::Network), &name).await?;
        Ok(catalog.sync().await?)
    }

    async fn lock_network(&self, id: &str) -> Result<Exclusive> {
        self.services.store.exclusive(format!("network {id}")).await
    }

    async fn members(
        &self,
        owner: &str,
        id: &str,
        is_paused: Option<bool>,
    ) -> Result<Vec<Arc<Record>>> {
        let wanted = Selection { network: Some(id.into()), is_paused, ..Selection::all_of(owner) };
        self.select(&wanted, Page::ALL).await
    }

    pub(super) async fn find_networks(&self, owner: &str, joins: Vec<Join>) -> Result<Vec<Wanted>> {
        if joins.len() > MAX_JOINED || joins.iter().any(|join| join.aliases.len() > MAX_ALIASES) {
            return Err(Error::Invalid(format!(
                "a sandbox may join {MAX_JOINED} networks, with {MAX_ALIASES} aliases in each"
            )));
        }
        let mut found = Vec::<Wanted>::new();
        for join in joins {
            join.aliases.iter().try_for_each(|alias| check_name("an alias", alias))?;
            let new = self.network(owner, &join.name).await?;
            for (other, _) in &found {
                let (a, b) = (&other.name, &new.name);
                if other.subnet.contains(&new.subnet) || new.subnet.contains(&other.subnet) {
                    return Err(Error::Conflict(format!(
                        "the subnets of the networks {a} and {b} overlap"
                    )));
                } else if other.group != new.group && self.services.ownership.is_shared() {
                    return Err(Error::Invalid(format!(
                        "the networks {a} and {b} are of different groups, so they may be on different nodes"
                    )));
                }
            }
            found.push((new, join));
        }
        Ok(found)
    }

    /// Gives a sandbox an address in each network. Hold the locks until its record has those.
    pub(super) async fn join(
        &self,
        sandbox: &Record,
        wanted: Vec<Wanted>,
    ) -> Result<(Vec<Endpoint>, Vec<Exclusive>)> {
        let (mut endpoints, mut locks) = (Vec::new(), Vec::new());
        // In one order, so that two sandboxes cannot wait for each other.
        let mut ids: Vec<_> =
            wanted.iter().map(|(network, _)| network.network_id.clone()).collect();
        ids.sort();
        for id in ids {
            locks.push(self.lock_network(&id).await?);
        }
        for (PrivateNetwork { network_id, name, subnet, group, .. }, join) in wanted {
            let members = self.members(&sandbox.owner, &network_id, None).await?;
            let others =
                members.iter().filter(|it| it.id != sandbox.id).flat_map(|it| &it.networks);
            let others = others.filter(|other| other.network_id == network_id);
            let taken: HashSet<_> =
                others.map(|it| it.address.addr()).chain([router(subnet)]).collect();
            let is_free =
                |it: &Ipv4Addr| !taken.contains(it) && join.address.is_none_or(|own| own == *it);
            let present = sandbox.networks.iter().filter(|it| it.network_id == network_id);
            let mut choices = present.map(|it| it.address.addr()).chain(subnet.hosts());
            let address = choices.find(is_free).ok_or_else(|| {
                Error::Conflict(match join.address {
                    Some(address) => {
                        format!("{address} is not a free address of the network {name}, {subnet}")
                    }
                    None => format!("the network {name} has no free address"),
                })
            })?;
            let address = Ipv4Net::new_assert(address, subnet.prefix_len());
            endpoints.push(Endpoint { network_id, name, group, address, aliases: join.aliases });
        }
        Ok((endpoints, locks))
    }

    /// Replaces the networks that a sandbox has joined.
    pub async fn set_networks(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        joins: Vec<Join>,
    ) -> Result<()> {
        let (record, wanted) = (self.info(owner, id)?, self.find_networks(owner, joins).await?);
        // A paused one moves to the others when it resumes.
        if !record.is_paused() {
            let networks = wanted.iter().map(|(it, _)| (&it.network_id, &it.group)).collect();
            self.check_home(owner, networks).await.map_err(|error| match error {
                Error::Elsewhere(_) => Error::Conflict(format!(
                    "sandbox {id} runs on another node than that network's members: join it at the \
                     create, or while the sandbox is paused or stopped"
                )),
                error => error,
            })?;
        }
        let set = |this: Arc<Self>| async move {
            let (endpoints, _locks) = this.join(&record, wanted).await?;
            this.run(&record, Command::SetNetworks(endpoints)).await?;
            this.wake_peers(&*this.info(&record.owner, &record.id)?).await;
            Ok(())
        };
        self.services.tasks.detached(self, set).await
    }

    /// Fails with the node that has the members of these networks, if that is another. Each is an
    /// ID and a group.
    pub async fn check_home(&self, owner: &str, networks: Vec<(&String, &String)>) -> Result<()> {
        let Some(own) = self.services.ownership.node_name() else { return Ok(()) };
        for (id, group) in networks {
            let running = self.members(owner, id, Some(false)).await?;
            match running.iter().find_map(|member| member.node.clone()) {
                Some(node) if node == own => {}
                Some(node) => return Err(Error::Elsewhere(Elsewhere::Node(node))),
                None => self.claim_home(owner, group).await?,
            }
        }
        Ok(())
    }

    /// Makes this the node of a group of networks, unless that is another which takes work.
    pub async fn claim_home(&self, owner: &str, group: &str) -> Result<()> {
        self.services.ownership.claim_home(&format!("networks {owner} {group}")).await
    }

    /// A packet from a new member would wake none that has hibernated.
    pub(super) async fn wake_peers(&self, member: &Record) {
        if member.is_paused() {
            return;
        }
        // One that counts as running may be about to hibernate.
        let peers = self.services.table.peers(member);
        let own = Some(member).filter(|it| it.is_hibernated() && !peers.is_empty());
        for each in peers.iter().map(|it| &**it).chain(own).collect::<Vec<_>>() {
            let _ = self.ask(each, Request::Visit).await;
        }
    }
}
