//! One namespace's policy, and the services that enforce it.

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use coppice_protocol::control::GATEWAY;
use coppice_supervise::{catch, supervise};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};

use crate::namespace::{Namespace, tune};
use crate::netlink::Netlink;
use crate::peers::{Joined, Membership};
use crate::policy::{Policy, Site};
use crate::{Error, Step, dns, gate, nftables, refusals};

/// A guest's connections to one service beyond this many wait to be accepted.
const MAX_CONNECTIONS: usize = 512;

pub(crate) struct Guard {
    pub(crate) namespace: Arc<Namespace>,
    pub(crate) site: Arc<Site>,
    pub(crate) policy: watch::Sender<Policy>,
    /// The addresses that the guest was given for allowed names, and with a gateway for any name.
    pub(crate) resolved: Mutex<HashMap<Ipv4Addr, String>>,
    pub(crate) joined: Mutex<Vec<Joined>>,
    reporter: OnceLock<Box<dyn Fn(String) + Send + Sync>>,
}

impl Guard {
    pub(crate) fn refused(&self, target: String) {
        if let Some(report) = self.reporter.get() {
            report(target);
        }
    }

    /// Replaces the rules, and the links to private networks. A link is there only while the rules
    /// for it are. It blocks.
    fn apply(&self, socket: &Netlink, policy: &Policy) -> io::Result<()> {
        let is_same =
            |a: &Membership, b: &Membership| (&a.network, a.address) == (&b.network, b.address);
        let is_left =
            |it: &mut Joined| !policy.networks.iter().any(|new| is_same(new, &it.membership));
        let left: Vec<_> = self.joined.lock().extract_if(.., is_left).collect();
        left.into_iter().try_for_each(|it| it.leave(&self.namespace))?;
        nftables::apply(socket, &self.site, policy)?;
        for wanted in &policy.networks {
            if let Some(kept) =
                self.joined.lock().iter_mut().find(|it| is_same(wanted, &it.membership))
            {
                kept.rename(&wanted.names);
                continue;
            }
            let joined = self.site.hubs.join(&self.namespace, wanted.clone())?;
            self.joined.lock().push(joined);
        }
        Ok(())
    }

    /// Serves TCP at the guest's gateway. Dropping the future ends every connection.
    pub(crate) fn listen<F, S>(
        self: &Arc<Self>,
        name: &'static str,
        port: u16,
        serve: S,
    ) -> io::Result<impl Future<Output = ()> + use<F, S>>
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
        S: Fn(Arc<Self>, TcpStream) -> F + Copy,
    {
        let listener = self.namespace.enter(|| std::net::TcpListener::bind((GATEWAY, port)))?;
        listener.set_nonblocking(true)?;
        let (listener, guard) = (Arc::new(TcpListener::from_std(listener)?), self.clone());
        Ok(supervise(name, move || guard.clone().accept(name, listener.clone(), serve)))
    }

    async fn accept<F: Future<Output = io::Result<()>> + Send + 'static>(
        self: Arc<Self>,
        name: &'static str,
        listener: Arc<TcpListener>,
        serve: impl Fn(Arc<Self>, TcpStream) -> F,
    ) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                    match accepted.and_then(|(guest, _)| tune(&guest).map(|()| guest)) {
                        Ok(guest) => drop(connections.spawn(catch(name, serve(self.clone(), guest)))),
                        // The process is most likely out of descriptors, so a retry would spin.
                        Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                    }
                }
                Some(_) = connections.join_next() => {}
            }
        }
    }
}

/// A namespace in use. Dropping it ends its services.
pub struct Attached {
    pub namespace: Arc<Namespace>,
    guard: Option<Arc<Guard>>,
    services: JoinSet<()>,
    has_gate: bool,
}

impl Attached {
    /// A namespace with no way out and no name server.
    pub async fn isolated() -> Result<Self, Error> {
        let namespace = spawn_blocking(Namespace::isolated).await.step("make a namespace")??;
        let (namespace, services) = (Arc::new(namespace), JoinSet::new());
        Ok(Self { namespace, guard: None, services, has_gate: false })
    }

    /// Serves a namespace under `policy`, in place of any rules that it had. It blocks.
    pub(crate) fn new(namespace: Namespace, site: Arc<Site>, policy: Policy) -> io::Result<Self> {
        let namespace = Arc::new(namespace);
        // Closing this socket would wait for an RCU grace period, so it goes on as the log's.
        let filter = namespace.enter(Netlink::filter)?;
        let (resolved, joined, reporter) = Default::default();
        let policy = watch::Sender::new(policy);
        let guard = Arc::new(Guard {
            namespace: namespace.clone(),
            site,
            policy,
            resolved,
            joined,
            reporter,
        });
        guard.apply(&filter, &guard.policy.borrow())?;
        let mut services = JoinSet::new();
        services.spawn(dns::serve(&guard)?);
        let (log, reporter) = (Arc::new(refusals::open(filter)?), guard.clone());
        let report = move || refusals::report(log.clone(), reporter.clone());
        services.spawn(supervise("the log of refused packets", report));
        let mut ports = Vec::new();
        for (index, open) in guard.site.open.iter().enumerate() {
            if let Some(local) = open.local.filter(|local| !ports.contains(&local.port())) {
                ports.push(local.port());
                let relay = move |guard, guest| gate::relay_to_node(guard, guest, index);
                services.spawn(guard.listen("the relay to the node", local.port(), relay)?);
            }
        }
        let needs_gate = guard.policy.borrow().needs_gate();
        let mut attached = Self { namespace, guard: Some(guard), services, has_gate: false };
        attached.open_gate_if(needs_gate).map(|()| attached)
    }

    /// Changes the policy, for open connections too.
    pub async fn enforce(&mut self, policy: Policy) -> Result<(), Error> {
        const STEP: &str = "apply the network policy";
        let Some(guard) = self.guard.clone().filter(|guard| *guard.policy.borrow() != policy)
        else {
            return Ok(());
        };
        self.open_gate_if(policy.needs_gate()).step(STEP)?;
        let rules = |it: &Policy| (it.impersonal(), it.networks.clone());
        if rules(&guard.policy.borrow()) == rules(&policy) {
            guard.policy.send_replace(policy);
            return Ok(());
        }
        let (done, applied) = tokio::sync::oneshot::channel();
        spawn_blocking(move || {
            let socket = guard.namespace.enter(Netlink::filter);
            let apply = |socket| guard.apply(socket, &policy);
            let result = socket.as_ref().map_err(|error| error.kind().into()).and_then(apply);
            // The socket closes afterwards, since that waits for the old rules to be freed.
            let _ = done.send(result.map(|()| drop(guard.policy.send_replace(policy))));
        });
        applied.await.map_err(io::Error::other).flatten().step(STEP)
    }

    /// `report` is told of each refusal, as `tcp ADDRESS:PORT`, `dns NAME` and the like.
    pub fn on_refusal(&self, report: impl Fn(String) + Send + Sync + 'static) {
        if let Some(guard) = &self.guard {
            guard.reporter.get_or_init(|| Box::new(report));
        }
    }

    fn open_gate_if(&mut self, needed: bool) -> io::Result<()> {
        if let Some(guard) = self.guard.as_ref().filter(|_| needed && !self.has_gate) {
            self.services.spawn(guard.listen("the gate", gate::PORT, gate::pass)?);
            self.has_gate = true;
        }
        Ok(())
    }
}
