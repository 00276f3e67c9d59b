//! What this process does for a container while that runs: it publishes the ports, keeps the binds
//! fresh, and reports the events.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::Engine;
use crate::binds::Copies;
use crate::container::{Container, Settings};
use crate::error::{Error, Result};
use crate::host_config::{Binding, HostConfig};
use crate::watch::Watch;

pub(crate) struct Live {
    /// As the node last described it.
    pub(crate) container: Mutex<Container>,
    /// Each of its ports that is published, and where.
    pub(crate) ports: Vec<(u16, SocketAddr)>,
    pub(crate) copies: Copies,
    forwards: Mutex<Vec<AbortOnDropHandle<()>>>,
}

/// A container's port, and the places of which it is to get the first that is free.
type Wish = (u16, Vec<SocketAddr>);

/// `80/tcp` or `80`.
fn tcp_port(text: &str) -> Option<u16> {
    text.strip_suffix("/tcp").unwrap_or(text).parse().ok()
}

fn places(Binding { host_ip, host_port }: &Binding) -> Result<Vec<SocketAddr>> {
    let address = match host_ip.trim_matches(['[', ']']) {
        "" | "0.0.0.0" | "::" => Some(Ipv4Addr::LOCALHOST.into()),
        other => other.parse().ok().filter(IpAddr::is_loopback),
    };
    let elsewhere = || {
        Error::refused(
            format_args!("publishing a port on {host_ip:.64}"),
            "ports go to the client's loopback",
        )
    };
    let (address, range) =
        (address.ok_or_else(elsewhere)?, if host_port.is_empty() { "0" } else { host_port });
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let range =
        first.parse::<u16>().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last);
    let (first, last) =
        range.ok_or_else(|| Error::invalid(format!("invalid host port: {host_port:.64}")))?;
    Ok((first..=last).map(|port| (address, port).into()).collect())
}

pub(crate) fn wishes(settings: &Settings) -> Result<Vec<Wish>> {
    let host: HostConfig = serde_json::from_value(settings.host_config.clone()).unwrap_or_default();
    let mut bindings = host.port_bindings;
    let exposed = settings.config.exposed_ports.keys().filter(|port| tcp_port(port).is_some());
    for port in exposed.filter(|_| host.publish_all_ports) {
        bindings.entry(port.clone()).or_insert_with(|| vec![Binding::default()]);
    }
    let mut wishes = Vec::new();
    for (name, binding) in
        bindings.iter().flat_map(|(name, all)| all.iter().map(move |it| (name, it)))
    {
        let other = || {
            Error::refused(format_args!("publishing the port {name:.64}"), "only TCP is carried")
        };
        wishes.push((tcp_port(name).ok_or_else(other)?, places(binding)?));
    }
    wishes.dedup();
    Ok(wishes)
}

/// A container's ports, taken before it starts.
pub(crate) struct Listeners(Vec<(u16, TcpListener)>);

impl Listeners {
    pub(crate) async fn bind(settings: &Settings) -> Result<Self> {
        let mut listeners = Vec::new();
        for (port, places) in wishes(settings)? {
            let taken = |error| {
                let place = places.first().map(ToString::to_string).unwrap_or_default();
                Error::new(
                    500,
                    format!(
                        "Bind for {place} failed: port is already allocated, or not allowed: {error}"
                    ),
                )
            };
            listeners.push((port, TcpListener::bind(&places[..]).await.map_err(taken)?));
        }
        Ok(Self(listeners))
    }
}

impl Engine {
    pub(crate) fn live(&self, id: &str) -> Option<Arc<Live>> {
        self.live.lock().get(id).cloned()
    }

    pub(crate) async fn adopt(self: &Arc<Self>, container: &Container) -> Result<()> {
        let settings = container.settings();
        let listeners = Listeners::bind(&settings).await?;
        let copies = Copies::new(&settings);
        if !listeners.0.is_empty() || !copies.is_empty() {
            self.attend(Watch::open(&self.client, container.id()).await?, listeners, copies);
        }
        Ok(())
    }

    /// Looks after a container until it stops.
    pub(crate) fn attend(
        self: &Arc<Self>,
        mut watch: Watch,
        Listeners(listeners): Listeners,
        copies: Copies,
    ) {
        let id = watch.latest.id().to_owned();
        let ports = listeners
            .iter()
            .filter_map(|(port, it)| Some((*port, it.local_addr().ok()?)))
            .collect();
        let forward = |(port, listener)| {
            let (client, id) = (self.client.clone(), id.clone());
            // As with Docker's proxy, a connection that nothing takes is only closed.
            AbortOnDropHandle::new(tokio::spawn(async move {
                drop(client.forward(listener, (&id, port), drop).await)
            }))
        };
        let forwards = Mutex::new(listeners.into_iter().map(forward).collect());
        let live =
            Arc::new(Live { container: watch.latest.clone().into(), ports, copies, forwards });
        self.live.lock().insert(id.clone(), live.clone());
        let engine = self.clone();
        tokio::spawn(async move {
            loop {
                engine.events.observe(&watch.latest);
                live.container.lock().clone_from(&watch.latest);
                if !watch.latest.status.is_alive() || watch.next().await.is_err() {
                    break;
                }
            }
            // A later start may have taken its place.
            engine.live.lock().retain(|_, other| !Arc::ptr_eq(other, &live));
            live.forwards.lock().clear();
            while watch.latest.config.auto_remove && watch.next().await.unwrap_or(false) {}
            if watch.gone.is_some() {
                engine.events.note_gone(&id);
            }
        });
    }

    /// Returns when the ports of a container that has stopped are free.
    pub(crate) async fn release(&self, id: &str) {
        let forwards =
            self.live.lock().remove(id).map(|live| std::mem::take(&mut *live.forwards.lock()));
        for forward in forwards.into_iter().flatten() {
            forward.abort();
            let _ = forward.await;
        }
    }
}
