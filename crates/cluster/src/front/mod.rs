//! Takes a request to the node that can answer it, however many tries that needs.
//!
//! Every node and every gateway has a [`Front`]. All that it knows is a cache: a node that gets a
//! request which is not its to answer does nothing, and says who might. A node never passes on what
//! a front has sent it, so no request goes round in circles.

mod directory;
mod link;
mod peers;
mod placement;
mod replay;
mod view;

pub use placement::origin;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use coppice_catalog::Catalog;
use coppice_machine::Body;
use coppice_model::{Elsewhere, Runtime, ids};
use coppice_protocol::cluster::{NODE_HEADER, NodeState};
use coppice_protocol::error_chain;
use coppice_supervise::supervise;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::{HeaderMap, Method, Request, Response, StatusCode, Version};
use hyper_util::client::legacy;
use parking_lot::{Mutex, RwLock};
use subtle::ConstantTimeEq;

use self::directory::{Directory, Place};
use self::replay::Replay;
use self::view::{Peer, PeerMap};
use crate::hops::{splice, strip_hop_headers};
use crate::membership::KEY_SETTING;
use crate::routed::{self, ELSEWHERE, ROUTED, Routed, SECRET, Task};

/// How long a request waits for its sandbox to move, fail over or come back: less than the SDKs do.
const SANDBOX_PATIENCE: Duration = Duration::from_secs(45);
const PATIENCE: Duration = Duration::from_secs(8);
const BACKOFF: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// After this many refusals, work waits its turn on the best node.
const CHOOSY_TRIES: usize = 3;
const REFRESH: Duration = Duration::from_secs(1);
/// Nodes look less often in a large cluster, or the catalog's work would grow with its square.
const REFRESH_FOR_A_NODE: Duration = Duration::from_millis(30);

#[derive(Debug, thiserror::Error)]
pub enum RoutingError {
    #[error("there is no node `{0:.64}`")]
    NoSuchNode(String),
    /// The same request may succeed later.
    #[error("{0}")]
    Unavailable(String),
    /// The node got the request and gave no answer, so it may have carried it out.
    #[error("the node {node} broke off: {cause}")]
    BrokeOff { node: String, cause: String },
    #[error(transparent)]
    Catalog(#[from] coppice_catalog::Error),
}

type Result<T> = std::result::Result<T, RoutingError>;

#[derive(Clone, PartialEq)]
pub enum Route {
    Any,
    Node(String),
    Sandbox(String),
    /// New work, with its [`origin`].
    Place(u32),
}

pub struct Front {
    catalog: Arc<Catalog>,
    peers: RwLock<Arc<PeerMap>>,
    is_stale: AtomicBool,
    pub(crate) directory: Mutex<Directory>,
    /// The node that it is part of, unless it is a gateway.
    pub(crate) own: Option<String>,
    secret: HeaderValue,
    turn: AtomicU32,
}

/// What one request has met with.
#[derive(Default)]
struct Trip {
    /// The node that its client asked for.
    wish: Option<String>,
    has_client: bool,
    needs: Option<Arc<Runtime>>,
    refused: Vec<String>,
    /// Of no use in this round.
    out: Vec<String>,
    hops: usize,
    /// When the first round ended, and the pause after the last.
    waiting: Option<(Instant, Duration)>,
    why: Option<String>,
}

impl Front {
    pub async fn open(catalog: Arc<Catalog>, own: Option<String>) -> Result<Arc<Self>> {
        let secret = catalog.setting_or("cluster-secret", &ids::secret()).await?.try_into();
        let mut secret: HeaderValue = secret
            .map_err(|_| RoutingError::Unavailable("the cluster's secret is not ASCII".into()))?;
        secret.set_sensitive(true);
        let (peers, is_stale, directory, turn) = Default::default();
        let front = Arc::new(Self { catalog, peers, is_stale, directory, own, secret, turn });
        front.refresh(None).await?;
        let weak = Arc::downgrade(&front);
        tokio::spawn(supervise("the view of the nodes", move || Self::keep_fresh(weak.clone())));
        Ok(front)
    }

    async fn keep_fresh(weak: Weak<Self>) {
        while let Some(front) = weak.upgrade() {
            let others = front.own.as_ref().map_or(0, |_| front.peers().len());
            let pause = REFRESH.max(REFRESH_FOR_A_NODE * others.try_into().unwrap_or(0));
            tokio::time::sleep(pause).await;
            let was_stale = front.is_stale();
            if let (Err(error), false) = (front.refresh(None).await, was_stale) {
                tracing::warn!(error = error_chain(&error), "going on with the nodes as they were");
            }
        }
    }

    pub fn knows_a_ready_node(&self) -> bool {
        self.peers().values().any(|peer| peer.is_ready())
    }

    /// Absent until a node has joined.
    pub async fn operator_key(&self) -> Result<Option<String>> {
        Ok(self.catalog.setting(KEY_SETTING).await?)
    }

    /// Takes a front's headers out of a request. `Some(None)` if they are not genuine.
    pub fn take_routed(&self, headers: &mut HeaderMap) -> Option<Option<Routed>> {
        let (routed, secret) = (routed::take(headers, ROUTED), headers.remove(SECRET)?);
        Some(routed.filter(|_| secret.as_bytes().ct_eq(self.secret.as_bytes()).into()))
    }

    /// Passes a client's request on, and its answer back.
    pub async fn forward(
        &self,
        route: Route,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>> {
        let upgrade =
            strip_hop_headers(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));
        *request.version_mut() = Version::HTTP_11;
        let mut response = self.send(route, None, request).await?;
        strip_hop_headers(response.headers_mut());
        if let Some(client) =
            upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            tokio::spawn(splice(client, hyper::upgrade::on(&mut response)));
        }
        Ok(response)
    }

    /// Whether it claims to come from a member. [`Self::take_routed`] checks that.
    pub fn is_routed(headers: &HeaderMap) -> bool {
        headers.contains_key(SECRET)
    }

    pub(crate) async fn send(
        &self,
        mut route: Route,
        task: Option<Task>,
        request: Request<Body>,
    ) -> Result<Response<Incoming>> {
        let (head, body) = request.into_parts();
        let wish =
            head.headers.get(NODE_HEADER).map(|it| String::from_utf8_lossy(it.as_bytes()).into());
        let (body, mut trip) =
            (Replay::new(body), Trip { wish, has_client: task.is_none(), ..Trip::default() });
        loop {
            let Some((peer, mut routed, is_placed)) = self.choose(&route, &trip).await? else {
                self.next_round(&route, &mut trip).await?;
                continue;
            };
            let spent = || {
                RoutingError::Unavailable(
                    "its node changed during the upload; send it again".into(),
                )
            };
            let request = Request::from_parts(head.clone(), body.again().ok_or_else(spent)?);
            let _start =
                is_placed.then(|| (peer.placed.fetch_add(1, Relaxed), peer.link.starts.clone()));
            let (is_choosy, is_read) =
                (routed.is_choosy, route == Route::Any && head.method == Method::GET);
            routed.task.clone_from(&task);
            let sent = self.deliver(&peer, routed, request).await;
            if let (Route::Sandbox(id), Err(_)) = (&route, &sent) {
                self.forget(id);
            }
            let mut response = match sent {
                Ok(response) => response,
                // Nothing was done, or nothing that cannot be done twice.
                Err(error) if error.is_connect() || is_read => {
                    trip.why = Some(format!("the node {} cannot be reached", peer.id));
                    trip.out.push(peer.id.clone());
                    continue;
                }
                Err(error) => {
                    let (node, cause) = (peer.id.clone(), error_chain(&error));
                    return Err(RoutingError::BrokeOff { node, cause });
                }
            };
            let Some(elsewhere) = routed::take::<Elsewhere>(response.headers_mut(), ELSEWHERE)
            else {
                // It may be the only one that is cut off from the catalog.
                if is_read && response.status() == StatusCode::SERVICE_UNAVAILABLE {
                    trip.out.push(peer.id.clone());
                    let has_other = self.any(|other| !trip.out.contains(&other.id)).is_some();
                    if has_other && trip.wish.is_none() && trip.out.len() < CHOOSY_TRIES {
                        continue;
                    }
                }
                if let Route::Sandbox(id) = &route {
                    self.note(id, &peer.id);
                }
                return Ok(response);
            };
            trip.why = Some(elsewhere.to_string());
            if let Route::Sandbox(id) = &route {
                self.forget(id);
            }
            match elsewhere {
                Elsewhere::Any(needs) => {
                    trip.needs = needs.or(trip.needs.take());
                    if is_choosy { &mut trip.refused } else { &mut trip.out }.push(peer.id.clone());
                    continue;
                }
                Elsewhere::Sandbox(id) => route = Route::Sandbox(id),
                // That node is to take the sandbox, since it has the rest of its network.
                Elsewhere::Node(id) if matches!(route, Route::Sandbox(_)) => trip.wish = Some(id),
                Elsewhere::Node(id) => route = Route::Node(id),
            }
            trip.hops += 1;
            if trip.hops > 2 {
                self.next_round(&route, &mut trip).await?;
            }
        }
    }

    pub(crate) async fn deliver(
        &self,
        peer: &Peer,
        routed: Routed,
        mut request: Request<Body>,
    ) -> std::result::Result<Response<Incoming>, legacy::Error> {
        routed::write(request.headers_mut(), ROUTED, &Routed { to: peer.id.clone(), ..routed });
        request.headers_mut().insert(SECRET, self.secret.clone());
        peer.link.send(request).await
    }

    /// Pauses, and forgets who has refused. Fails once the request has waited for long enough.
    async fn next_round(&self, route: &Route, trip: &mut Trip) -> Result<()> {
        let (since, pause) = trip.waiting.get_or_insert_with(|| (Instant::now(), BACKOFF[0] / 2));
        let patience = if trip.has_client && matches!(route, Route::Sandbox(_)) {
            SANDBOX_PATIENCE
        } else {
            PATIENCE
        };
        if since.elapsed() > patience {
            return Err(RoutingError::Unavailable(
                trip.why.take().unwrap_or("no node is ready".into()),
            ));
        }
        *pause = (2 * *pause).min(BACKOFF[1]);
        tokio::time::sleep(*pause).await;
        trip.out.clear();
        trip.refused.clear();
        Ok(())
    }

    /// The next node to try, if there is one, and whether it was chosen for new work.
    async fn choose(
        &self,
        route: &Route,
        trip: &Trip,
    ) -> Result<Option<(Arc<Peer>, Routed, bool)>> {
        let is_in = |peer: &Arc<Peer>| !trip.out.contains(&peer.id);
        let (mut routed, peers) = (Routed::default(), self.peers());
        let origin = match (route, &trip.wish) {
            (Route::Node(id), _) | (Route::Any, Some(id)) => {
                return Ok(Some(self.peer(id).await?).filter(is_in).map(|it| (it, routed, false)));
            }
            (Route::Any, None) => return Ok(self.any(is_in).map(|it| (it, routed, false))),
            (Route::Place(origin), _) => *routed.origin.insert(*origin),
            (Route::Sandbox(id), _) => {
                routed.sandbox = Some(id.clone());
                match self.locate(id).await? {
                    Place::Unheld => placement::origin(id),
                    Place::At(peer) if is_in(&peer) => {
                        routed.is_choosy = trip.refused.is_empty();
                        return Ok(Some((peer, routed, false)));
                    }
                    // Any other can tell what has become of it.
                    _ => return Ok(self.any(is_in).map(|it| (it, routed, false))),
                }
            }
        };
        if let Some(id) = &trip.wish {
            return Ok(Some(self.peer(id).await?).filter(is_in).map(|it| (it, routed, true)));
        }
        let ready = || peers.values().filter(|peer| peer.is_ready() && is_in(peer));
        let fitting = || ready().filter(|peer| peer.fits(trip.needs.as_deref()));
        let untried = fitting()
            .filter(|it| trip.refused.len() < CHOOSY_TRIES && !trip.refused.contains(&it.id));
        let first = placement::best(untried, origin);
        routed.is_choosy = first.is_some();
        // One that does not fit can say why, or boot the disk.
        let peer = first.or_else(|| placement::best(fitting(), origin));
        Ok(peer.or_else(|| placement::best(ready(), origin)).map(|it| (it, routed, true)))
    }

    fn any(&self, is_in: impl Fn(&Arc<Peer>) -> bool) -> Option<Arc<Peer>> {
        let peers = self.peers();
        let start = self.turn.fetch_add(1, Relaxed) as usize % peers.len().max(1);
        let in_turn = peers.values().skip(start).chain(peers.values().take(start));
        let rank = |peer: &&Arc<Peer>| {
            let is_other = self.own.as_ref() != Some(&peer.id);
            (peer.link.has_just_failed(), !peer.is_ready(), is_other)
        };
        in_turn
            .filter(|peer| peer.state != NodeState::Away && is_in(peer))
            .min_by_key(rank)
            .cloned()
    }
}
