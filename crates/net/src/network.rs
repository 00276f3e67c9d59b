//! A node's network: it hands out namespaces that are linked to the host.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use coppice_protocol::error_chain;
use coppice_supervise::supervise;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::firewall::{self, LINK_PREFIX};
use crate::namespace::{HOST_MAC, Namespace, UPLINK, UPLINK_MAC};
use crate::netlink::Netlink;
use crate::policy::{Opening, Policy, Site};
use crate::{Attached, Error, Range, Step, Subnet};

const KEPT_READY: usize = 4;
/// Making a namespace mostly holds or waits for the kernel's rtnl lock, and one of its steps spins
/// on that lock. More makers would only take cores from guests.
const MADE_AT_ONCE: usize = 4;
pub const DEFAULT_CONNECTIONS: u32 = 4096;

#[derive(Clone, Debug)]
pub struct Config {
    pub subnet: Subnet,
    pub resolvers: Vec<SocketAddr>,
    /// Reachable if a sandbox's policy allows it.
    pub open: Vec<Opening>,
    /// Reachable under any policy.
    pub always_open: Vec<Opening>,
    /// Out of reach, as private ranges are.
    pub close: Vec<Range>,
    /// How many connections one sandbox may have open.
    pub connections: u32,
    /// The bytes a second that a sandbox's link to the host carries, each way.
    pub rate: Option<u64>,
}

pub struct Network {
    subnet: Subnet,
    rate: Option<u64>,
    site: Arc<Site>,
    /// Slots are taken in rotation, so that an address rests long after its sandbox has ended.
    next_slot: AtomicU32,
    ready: Mutex<Vec<Attached>>,
    making: Semaphore,
    /// The host's folder of them, if it has IPv6. Finding it takes longer with each namespace.
    ipv6_settings: Option<File>,
    /// Held while those are made. False once the network has stopped.
    open: tokio::sync::Mutex<bool>,
    guard: tokio::task::JoinHandle<()>,
}

impl Network {
    pub async fn start(config: Config) -> Result<Arc<Self>, Error> {
        let mut site = Site::new(config.resolvers, &config.close, config.connections);
        for (openings, always) in [(&config.always_open, true), (&config.open, false)] {
            for opening in openings {
                site.add(opening, always).await.step("open a host to guests")?;
            }
        }
        let site = Arc::new(site);
        firewall::install(&site).await?;
        let network = Arc::new(Self {
            subnet: config.subnet,
            rate: config.rate,
            site: site.clone(),
            next_slot: AtomicU32::new(0),
            ready: Mutex::default(),
            making: Semaphore::new(MADE_AT_ONCE),
            ipv6_settings: File::open("/proc/sys/net/ipv6/conf").ok(),
            open: true.into(),
            guard: tokio::spawn(supervise("firewall", move || {
                firewall::keep_installed(site.clone())
            })),
        });
        network.fill().await?;
        Ok(network)
    }

    /// A namespace that no sandbox has used.
    pub async fn take(self: &Arc<Self>) -> Result<Attached, Error> {
        let ready = self.ready.lock().pop();
        match ready {
            Some(ready) => Ok(ready),
            None => self.make().await,
        }
    }

    /// Replaces the namespaces that were taken. Callers choose a moment when no start is waiting.
    pub async fn replenish(self: &Arc<Self>) {
        if let Err(error) = self.fill().await {
            tracing::warn!(error = error_chain(&error), "cannot make a namespace ahead");
        }
    }

    /// Whether a sandbox with no policy could connect there.
    pub async fn can_reach(&self, host: &str, port: u16) -> bool {
        !self.site.find(host, port).await.is_empty()
    }

    /// What guests would be told of a name.
    pub async fn look_up(&self, name: &str) -> Vec<std::net::Ipv4Addr> {
        crate::dns::look_up(&self.site, name).await
    }

    /// Serves a namespace again, or for the first time. It blocks.
    pub fn attach(&self, namespace: Namespace, policy: Policy) -> Result<Attached, Error> {
        Attached::new(namespace, self.site.clone(), policy).step("serve a sandbox's namespace")
    }

    /// Drops those that are ready. With `idle`, also removes the firewall, unless sandboxes of
    /// another node on this host still need it.
    pub async fn stop(&self, idle: bool) -> Result<(), Error> {
        *self.open.lock().await = false;
        self.guard.abort();
        self.ready.lock().clear();
        // The kernel removes namespaces in the background, so wait a while for their links to go.
        for _ in 0..if idle { 60 } else { 0 } {
            let devices = std::fs::read_to_string("/proc/net/dev").step("list network devices")?;
            if !devices.lines().any(|line| line.trim_start().starts_with(LINK_PREFIX)) {
                return firewall::remove().await;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    async fn fill(self: &Arc<Self>) -> Result<(), Error> {
        let open = self.open.lock().await;
        while *open && self.ready.lock().len() < KEPT_READY {
            let made = self.make().await?;
            self.ready.lock().push(made);
        }
        Ok(())
    }

    /// Like [`Self::take`], but it leaves those that are ready.
    pub async fn make(self: &Arc<Self>) -> Result<Attached, Error> {
        let (network, _turn) = (self.clone(), self.making.acquire().await);
        let make = move || {
            let namespace = Namespace::isolated()?;
            network.link(&namespace).step("link a sandbox's namespace to the host")?;
            network.attach(namespace, Policy::default())
        };
        spawn_blocking(make).await.step("make a namespace")?
    }

    /// A slot is taken by making its device, so the kernel keeps nodes and restarts apart.
    fn link(&self, namespace: &Namespace) -> io::Result<()> {
        let netlink = Netlink::route()?;
        for _ in 0..self.subnet.slots() {
            let slot = self.next_slot.fetch_add(1, Ordering::Relaxed) % self.subnet.slots();
            let name = format!("{LINK_PREFIX}{slot}");
            match netlink.add_veth((&name, HOST_MAC), (UPLINK, UPLINK_MAC), namespace.as_fd()) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                result => result?,
            }
            if let Some(settings) = &self.ipv6_settings {
                let (path, flags) =
                    (format!("{name}/disable_ipv6"), OFlags::WRONLY | OFlags::CLOEXEC);
                rustix::io::write(rustix::fs::openat(settings, path, flags, Mode::empty())?, b"1")?;
            }
            let (host, own) = self.subnet.link(slot);
            let index = netlink.index_of(&name)?;
            netlink.add_address(index, host, 31)?;
            netlink.set_up(index, None)?;
            netlink.add_neighbour(index, own, UPLINK_MAC)?;
            if let Some(rate) = self.rate {
                netlink.shape(index, rate)?;
                let inside = namespace.enter(Netlink::route)?;
                inside.shape(inside.index_of(UPLINK)?, rate)?;
            }
            return namespace.route_out(own, host);
        }
        Err(io::Error::other(format!("every address of {} is in use", self.subnet)))
    }
}
