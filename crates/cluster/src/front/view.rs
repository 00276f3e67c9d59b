//! The nodes, as the catalog last had them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use coppice_catalog::NodeRow;
use coppice_protocol::cluster::{Member, NodeState};

use super::link::Link;
use super::{Front, Result, RoutingError};
use crate::report::Report;

/// How long a request waits for the catalog to say where something is.
const LOOK_UP_LIMIT: Duration = Duration::from_secs(3);

pub(crate) struct Peer {
    pub(crate) id: String,
    pub(crate) state: NodeState,
    pub(crate) report: Report,
    pub(crate) link: Arc<Link>,
    /// By this front, since the report was read.
    pub(crate) placed: AtomicU32,
}

pub(crate) type PeerMap = BTreeMap<String, Arc<Peer>>;

pub(crate) async fn promptly<T>(
    read: impl Future<Output = coppice_catalog::Result<T>>,
) -> Result<T> {
    let late = || coppice_catalog::Error::Away("it does not answer".into());
    Ok(tokio::time::timeout(LOOK_UP_LIMIT, read).await.unwrap_or_else(|_| Err(late()))?)
}

fn state<R>(row: &NodeRow<R>) -> NodeState {
    match (row.lapsed, row.is_open) {
        (Some(_), _) => NodeState::Away,
        (None, true) => NodeState::Ready,
        (None, false) => NodeState::Draining,
    }
}

impl Front {
    pub(crate) fn peers(&self) -> Arc<PeerMap> {
        self.peers.read().clone()
    }

    /// The catalog did not answer the last time.
    pub(crate) fn is_stale(&self) -> bool {
        self.is_stale.load(Relaxed)
    }

    /// Reads one node, or all.
    pub async fn refresh(&self, id: Option<&str>) -> Result<()> {
        let rows = promptly(self.catalog.nodes::<Report>(id)).await;
        self.is_stale.store(rows.is_err(), Relaxed);
        let (rows, mut known) = (rows?, self.peers.write());
        let mut peers = if id.is_some() { PeerMap::clone(&known) } else { PeerMap::new() };
        peers.extend(rows.into_iter().filter_map(|row| {
            let (state, report) = (state(&row), row.report?);
            // Connections to a node that has been away may lead nowhere.
            let is_same = |old: &&Arc<Peer>| {
                (&old.report.url, &old.report.certificate) == (&report.url, &report.certificate)
                    && (old.state == NodeState::Away) == (state == NodeState::Away)
            };
            let link = known.get(&row.id).filter(is_same).map(|old| old.link.clone());
            let link = link.or_else(|| Link::to(&report).map(Arc::new))?;
            Some((
                row.id.clone(),
                Arc::new(Peer { id: row.id, state, report, link, placed: 0.into() }),
            ))
        }));
        *known = Arc::new(peers);
        Ok(())
    }

    pub(crate) async fn peer(&self, id: &str) -> Result<Arc<Peer>> {
        if !self.peers().contains_key(id) {
            self.refresh(Some(id)).await?;
        }
        self.peers().get(id).cloned().ok_or_else(|| RoutingError::NoSuchNode(id.to_owned()))
    }

    /// One node or all, as the catalog has them now.
    pub async fn members(&self, id: Option<&str>) -> Result<Vec<Member>> {
        let member = |row: NodeRow<Option<Report>>| {
            let state = state(&row);
            Some(row.report?.into_member(row.id, state))
        };
        Ok(self.catalog.nodes(id).await?.into_iter().filter_map(member).collect())
    }
}
