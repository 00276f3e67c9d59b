//! What a node of a cluster does with a request, before and after it answers as any node would.

use std::io;
use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use coppice_cluster::{ClusterNode, Front, Routed, Task, refer};
use coppice_model::{Elsewhere, Error, Record};
use coppice_orchestrator::Command;
use coppice_protocol::cluster::NODE_HEADER;

use super::routing::{own_path, pass_on, segments};
use crate::auth::Caller;
use crate::error::{ApiError, Result};
use crate::extract::Body;
use crate::server::{Local, Part, Secure};
use crate::target::{self, By};
use crate::{Cluster, proxy};

/// A share of a fork has a record, and a device state.
const MAX_FORK_BATCH: usize = 16 << 20;

impl Local {
    pub(crate) async fn answer_as_member(
        &self,
        Cluster { front, node: cluster }: &Cluster,
        mut request: Request,
    ) -> Response {
        let (node, name) = (&self.api.node, cluster.member.name());
        let routed = match front.take_routed(request.headers_mut()) {
            Some(Some(routed)) => routed,
            Some(None) => {
                let refusal = "that is not this cluster's secret";
                return ApiError::new(StatusCode::UNAUTHORIZED, refusal).into_response();
            }
            None if is_about_this_node(&request) => return self.dispatch(request).await,
            None => {
                let hint = |id: &str| {
                    node.sandboxes.status(id).into_iter().for_each(|_| front.note(id, name))
                };
                return pass_on(front, request, hint).await.into_response();
            }
        };
        // Whether its client used TLS is in a header.
        request.extensions_mut().remove::<Secure>();
        let mut response = self.answer_routed(cluster, &routed, request).await.into_response();
        // What does not fit here is passed on only while there is hope of a node that it does.
        let is_misfit =
            matches!(response.status(), StatusCode::CONFLICT | StatusCode::INSUFFICIENT_STORAGE);
        let is_final = is_misfit && !(routed.origin.is_some() && routed.is_choosy);
        let elsewhere = response.extensions_mut().remove::<Elsewhere>().filter(|_| !is_final);
        if let (Some(origin), StatusCode::CREATED) = (routed.origin, response.status()) {
            cluster.note_start(origin);
        }
        refer(response.headers_mut(), elsewhere.as_ref());
        if let Ok(name) = HeaderValue::from_str(name) {
            response.headers_mut().insert(NODE_HEADER, name);
        }
        response
    }

    pub(crate) fn part_as_member(request: &Request) -> Part {
        match Front::is_routed(request.headers()) {
            true => Part::Routed,
            false if is_about_this_node(request) => Part::Whole,
            false => Part::Passing,
        }
    }

    async fn answer_routed(
        &self,
        cluster: &Arc<ClusterNode>,
        routed: &Routed,
        mut request: Request,
    ) -> Result<Response> {
        let (node, refusal) =
            (&self.api.node, || Err(Error::Elsewhere(Elsewhere::Any(None)).into()));
        let wish = request.headers_mut().remove(NODE_HEADER);
        let is_new = routed.origin.is_some() || matches!(routed.task, Some(Task::Fork));
        if routed.to != cluster.member.name()
            || is_new
                && (!node.store.ownership.takes_work()
                    || routed.is_choosy && !node.capacity.has_room())
        {
            return refusal();
        }
        if let Some(id) = &routed.sandbox {
            let (is_kill, is_resume) = match (request.method(), &segments(&request)[..]) {
                (&Method::DELETE, ["sandboxes", _]) => (true, false),
                (&Method::POST, ["sandboxes", _, "connect" | "resume"]) => (false, true),
                _ => (false, false),
            };
            match cluster.hold(id, routed.is_choosy).await {
                // What a node that is away has can be killed, and has a record.
                Err(Error::Unavailable(_)) if is_kill || is_history(&request) => {}
                held => held?,
            }
            if is_resume {
                let is_unwanted = wish.is_some_and(|wish| wish != cluster.member.name());
                self.yield_if_better(cluster, id, request.headers(), is_unwanted, routed.is_choosy)
                    .await?;
            } else if own_path(&request).is_none()
                && let Ok(status) = node.sandboxes.status(id)
                && status.record.is_paused()
                && status.record.resumes_by_itself()
            {
                self.yield_to_peers(&status.record).await?;
            }
        } else if let Some(target @ (By::Signature, _)) = target::of(node, &request).await {
            if target.1.is_err()
                && target::file_query(&request).signature.is_some()
                && let signed = target::signed_by(&request)
                && let Some(id) = cluster.find_signer(signed).await?
            {
                return Err(Error::Elsewhere(Elsewhere::Sandbox(id)).into());
            }
            return Ok(proxy::forward(node, target, request).await);
        }
        match &routed.task {
            Some(task) => self.perform(cluster, task, routed, request).await,
            None => Ok(self.dispatch(request).await),
        }
    }

    /// Lets go of a paused sandbox that is to resume, if that is better done elsewhere.
    async fn yield_if_better(
        &self,
        cluster: &ClusterNode,
        id: &str,
        headers: &axum::http::HeaderMap,
        is_unwanted: bool,
        is_choosy: bool,
    ) -> Result<()> {
        let Caller { node, owner, .. } = Caller::of(headers, &self.api).await?;
        let record = node.sandboxes.info(&owner, id)?;
        if !record.is_paused() {
            return Ok(());
        }
        if !record.networks.is_empty() {
            return self.yield_to_peers(&record).await;
        }
        let refusal = match cluster.check_placement(&record, is_choosy) {
            Err(refusal) => refusal,
            Ok(()) if is_unwanted => Error::Elsewhere(Elsewhere::Sandbox(id.to_owned())),
            Ok(()) => return Ok(()),
        };
        match node.sandboxes.hand_over(&record, true).await {
            Ok(_) => Err(refusal.into()),
            Err(error @ Error::Unavailable(_)) if is_unwanted => Err(error.into()),
            // It runs by now, or cannot leave.
            Err(_) => Ok(()),
        }
    }

    /// Lets go of a paused sandbox if the other members of its networks are on another node.
    async fn yield_to_peers(&self, record: &Arc<Record>) -> Result<()> {
        let networks = record.networks.iter().map(|it| (&it.network_id, &it.group)).collect();
        let sandboxes = &self.api.node.sandboxes;
        match sandboxes.check_home(&record.owner, networks).await {
            Err(refusal @ Error::Elsewhere(_)) => {
                Err(sandboxes.hand_over(record, true).await.err().unwrap_or(refusal).into())
            }
            checked => Ok(checked?),
        }
    }

    async fn perform(
        &self,
        cluster: &Arc<ClusterNode>,
        task: &Task,
        routed: &Routed,
        request: Request,
    ) -> Result<Response> {
        let node = &self.api.node;
        Ok(match task {
            Task::Probe(Some(id)) if node.sandboxes.status(id).is_err() => {
                StatusCode::NOT_FOUND.into_response()
            }
            Task::Probe(Some(id)) => cluster.hold(id, true).await?.into_response(),
            Task::Probe(None) => ().into_response(),
            Task::Hold => {
                let status =
                    node.sandboxes.status(routed.sandbox.as_deref().unwrap_or_default())?;
                node.sandboxes.run(&status.record, Command::Wait).await?.into_response()
            }
            Task::Lend(layer, bytes) => match node.store.cache.lend(*layer, bytes.clone()).await {
                Ok(data) => data.into_response(),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    StatusCode::NOT_FOUND.into_response()
                }
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
            },
            Task::Fork => {
                let Body(batch) = Body::<_, MAX_FORK_BATCH>::from_request(request, &()).await?;
                let children = node.sandboxes.start_batch(batch).await?;
                node.history.notices_saved().await;
                Json(children).into_response()
            }
        })
    }
}

fn is_about_this_node(request: &Request) -> bool {
    own_path(request).is_some_and(|path| {
        matches!(path, "/health" | "/ready" | "/metrics" | "/node") || path.starts_with("/node/")
    })
}

fn is_history(request: &Request) -> bool {
    matches!(segments(request)[..], ["sandboxes", _, "record" | "logs" | "reward" | "turns"])
}
