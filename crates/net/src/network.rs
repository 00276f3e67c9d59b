//! A node's network: it hands out namespaces that are linked to the host.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use coppice_protocol::error_chain;
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};

use crate::firewall::{self, LINK_PREFIX};
use crate::namespace::{Namespace, UPLINK};
use crate::netlink::Netlink;
use crate::{Error, Step, Subnet, dns};

/// How many namespaces are kept ready.
const SPARES: usize = 4;

#[derive(Clone, Debug)]
pub struct Config {
    pub subnet: Subnet,
    pub resolvers: Vec<SocketAddr>,
}

pub struct Network {
    subnet: Subnet,
    resolvers: Arc<[SocketAddr]>,
    /// Slots are taken in rotation, so that an address rests long after its sandbox has ended.
    next_slot: AtomicU32,
    spares: Mutex<Vec<Attached>>,
    /// Held while spares are made. False once the network has stopped.
    open: tokio::sync::Mutex<bool>,
    guard: tokio::task::JoinHandle<()>,
}

/// A namespace in use, and its name server.
pub struct Attached {
    pub namespace: Arc<Namespace>,
    _dns: JoinSet<()>,
}

impl Attached {
    /// A namespace with no way out and no name server, for a VM that only has to boot.
    pub async fn isolated() -> Result<Self, Error> {
        let namespace = spawn_blocking(Namespace::isolated).await.step("make a namespace")??;
        Ok(Self { namespace: Arc::new(namespace), _dns: JoinSet::new() })
    }
}

impl Network {
    pub async fn start(config: Config) -> Result<Arc<Self>, Error> {
        firewall::install().await?;
        let network = Arc::new(Self {
            subnet: config.subnet,
            resolvers: config.resolvers.into(),
            next_slot: AtomicU32::new(0),
            spares: Mutex::default(),
            open: true.into(),
            guard: tokio::spawn(firewall::keep_installed()),
        });
        network.fill().await?;
        Ok(network)
    }

    /// A namespace that no sandbox has used.
    pub async fn take(self: &Arc<Self>) -> Result<Attached, Error> {
        let spare = self.spares.lock().pop();
        match spare {
            Some(spare) => Ok(spare),
            None => self.make().await,
        }
    }

    /// Replaces the spares. Callers choose a moment when no start is waiting.
    pub async fn replenish(self: &Arc<Self>) {
        if let Err(error) = self.fill().await {
            tracing::warn!(error = error_chain(&error), "cannot make a spare namespace");
        }
    }

    /// Serves a namespace again, or for the first time.
    pub fn attach(&self, namespace: Namespace) -> Result<Attached, Error> {
        let sockets = dns::Sockets::bind(&namespace).step("bind a sandbox's name server")?;
        let dns = sockets.serve(self.resolvers.clone()).step("start a sandbox's name server")?;
        Ok(Attached { namespace: Arc::new(namespace), _dns: dns })
    }

    /// Drops the spares. With `idle`, also removes the firewall, unless sandboxes of another node
    /// on this host still need it.
    pub async fn stop(&self, idle: bool) -> Result<(), Error> {
        *self.open.lock().await = false;
        self.guard.abort();
        self.spares.lock().clear();
        // The kernel takes namespaces down in the background.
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
        while *open && self.spares.lock().len() < SPARES {
            let spare = self.make().await?;
            self.spares.lock().push(spare);
        }
        Ok(())
    }

    async fn make(self: &Arc<Self>) -> Result<Attached, Error> {
        let network = self.clone();
        let make = move || {
            let namespace = Namespace::isolated()?;
            network.link(&namespace).step("link a sandbox's namespace to the host")?;
            network.attach(namespace)
        };
        spawn_blocking(make).await.step("make a namespace")?
    }

    /// A slot is taken by making its device, so the kernel keeps nodes and restarts apart.
    fn link(&self, namespace: &Namespace) -> io::Result<()> {
        let netlink = Netlink::route()?;
        for _ in 0..self.subnet.slots() {
            let slot = self.next_slot.fetch_add(1, Ordering::Relaxed) % self.subnet.slots();
            let name = format!("{LINK_PREFIX}{slot}");
            match netlink.add_veth(&name, UPLINK, namespace.as_fd()) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                result => result?,
            }
            let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");
            let (host, own) = self.subnet.link(slot);
            let index = netlink.index_of(&name)?;
            netlink.add_address(index, host, 31)?;
            netlink.set_up(index, None)?;
            return namespace.route_out(own, host);
        }
        Err(io::Error::other(format!("every address of {} is in use", self.subnet)))
    }
}
