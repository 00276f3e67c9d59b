//! What a node of a cluster does with a request, before and after it answers as any node would.

use std::io;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use coppice_cluster::{Errand, Front, Task, refer};
use coppice_orchestrator::{Elsewhere, Error};
use coppice_protocol::cluster::NODE_HEADER;

use super::routing::{own_path, pass_on, segments};
use crate::auth::Caller;
use crate::error::{ApiError, Result};
use crate::extract::Body;
use crate::server::{Local, Part, Secure};
use crate::target::{self, By};

/// A share of a fork has a record, and a device state.
const MAX_BROOD: usize = 16 << 20;

impl Local {
    pub(crate) async fn answer_as_member(&self, front: &Front, mut request: Request) -> Response {
        let (node, name) = (&self.api.node, self.name());
        let errand = match front.errand(request.headers_mut()) {
            Some(Some(errand)) => errand,
            Some(None) => {
                return ApiError::new(
                    StatusCode::UNAUTHORIZED,
                    "that is not this cluster's secret",
                )
                .into_response();
            }
            None if is_about_this_node(&request) => return self.dispatch(request).await,
            None => {
                let hint =
                    |id: &str| node.status(id).into_iter().for_each(|_| front.note(id, name));
                return pass_on(front, request, hint).await.into_response();
            }
        };
        // Whether its client used TLS is in a header.
        request.extensions_mut().remove::<Secure>();
        let mut response = self.run_errand(&errand, request).await.into_response();
        // What does not fit here is passed on only while there is hope of a node that it does.
        let is_misfit =
            matches!(response.status(), StatusCode::CONFLICT | StatusCode::INSUFFICIENT_STORAGE);
        let is_final = is_misfit && !(errand.origin.is_some() && errand.is_choosy);
        let elsewhere = response.extensions_mut().remove::<Elsewhere>().filter(|_| !is_final);
        errand
            .origin
            .filter(|_| response.status() == StatusCode::CREATED)
            .into_iter()
            .for_each(|it| node.warm(it));
        refer(response.headers_mut(), elsewhere.as_ref());
        if let Ok(name) = HeaderValue::from_str(name) {
            response.headers_mut().insert(NODE_HEADER, name);
        }
        response
    }

    pub(crate) fn part_as_member(request: &Request) -> Part {
        match Front::is_errand(request.headers()) {
            true => Part::Errand,
            false if is_about_this_node(request) => Part::Whole,
            false => Part::Passing,
        }
    }

    fn name(&self) -> &str {
        self.api.node.cluster().map_or("", |(name, _)| name)
    }

    async fn run_errand(&self, errand: &Errand, mut request: Request) -> Result<Response> {
        let (node, refusal) =
            (&self.api.node, || Err(Error::Elsewhere(Elsewhere::Any(None)).into()));
        let wish = request.headers_mut().remove(NODE_HEADER);
        let is_new = errand.origin.is_some() || matches!(errand.task, Some(Task::Foster));
        if errand.to != self.name()
            || is_new && (!node.takes_work() || errand.is_choosy && !node.has_room())
        {
            return refusal();
        }
        if let Some(id) = &errand.sandbox {
            let (is_kill, is_resume) = match (request.method(), &segments(&request)[..]) {
                (&Method::DELETE, ["sandboxes", _]) => (true, false),
                (&Method::POST, ["sandboxes", _, "connect" | "resume"]) => (false, true),
                _ => (false, false),
            };
            match node.hold(id, errand.is_choosy).await {
                // What a node that is away has can be killed, and has a record.
                Err(Error::Unavailable(_)) if is_kill || is_history(&request) => {}
                held => held?,
            }
            if is_resume {
                let is_unwanted = wish.is_some_and(|wish| wish != self.name());
                self.yield_if_better(id, request.headers(), is_unwanted, errand.is_choosy).await?;
            }
        } else if let Some((By::Signature, Err(_))) = target::of(node, &request)
            && target::file_query(&request).signature.is_some()
            && let signed = target::signed_by(&request)
            && let Some(id) = node.find_by_token(signed).await?
        {
            return Err(Error::Elsewhere(Elsewhere::Sandbox(id)).into());
        }
        match &errand.task {
            Some(task) => self.perform(task, errand, request).await,
            None => Ok(self.dispatch(request).await),
        }
    }

    /// Lets go of a paused sandbox that is to resume, if that is better done elsewhere.
    async fn yield_if_better(
        &self,
        id: &str,
        headers: &axum::http::HeaderMap,
        is_unwanted: bool,
        is_choosy: bool,
    ) -> Result<()> {
        let Caller { node, owner, .. } = Caller::of(headers, &self.api).await?;
        let record = node.info(&owner, id)?;
        let refusal = match node.check_welcome(&record, is_choosy) {
            _ if !record.is_paused() => return Ok(()),
            Err(refusal) => refusal,
            Ok(()) if is_unwanted => Error::Elsewhere(Elsewhere::Sandbox(id.to_owned())),
            Ok(()) => return Ok(()),
        };
        match node.let_go(&owner, id).await {
            Ok(()) => Err(refusal.into()),
            Err(error @ Error::Unavailable(_)) if is_unwanted => Err(error.into()),
            // It runs by now, or cannot leave.
            Err(_) => Ok(()),
        }
    }

    async fn perform(&self, task: &Task, errand: &Errand, request: Request) -> Result<Response> {
        let node = &self.api.node;
        Ok(match task {
            Task::Probe(Some(id)) if node.status(id).is_none() => {
                StatusCode::NOT_FOUND.into_response()
            }
            Task::Probe(Some(id)) => node.hold(id, true).await?.into_response(),
            Task::Probe(None) => ().into_response(),
            Task::Hold => {
                node.catch_up(errand.sandbox.as_deref().unwrap_or_default()).await?.into_response()
            }
            Task::Lend(layer, bytes) => match node.lend(*layer, bytes.clone()).await {
                Ok(data) => data.into_response(),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    StatusCode::NOT_FOUND.into_response()
                }
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
            },
            Task::Foster => {
                let Body(brood) = Body::<_, MAX_BROOD>::from_request(request, &()).await?;
                let children = node.foster(brood).await?;
                node.notices_saved().await;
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
    matches!(segments(request)[..], ["sandboxes", _, "record" | "logs"])
}
