//! A volume's files. The host never reads its file system: the content routes go to the writer's
//! envd, or to a VM that lives for one request.

use std::sync::Arc;
use std::time::Duration;

use coppice_net::Attached;
use coppice_protocol::control::VOLUME_ROUTE;
use coppice_protocol::templates::BASE;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::{Method, Request, Response};

use super::Volume;
use crate::capture::Flush;
use crate::error::{Context, Error, Result};
use crate::instance::Instance;
use crate::keys::OPERATOR;
use crate::link::Body;
use crate::manifest::Manifest;
use crate::member::Exclusive;
use crate::merge::Merged;
use crate::node::Node;
use crate::parts::Mode;
use crate::table::Status;
use crate::{guest, ids};

/// How long a client may leave an upload waiting, since it holds a VM and the volume's lock.
const STALL_LIMIT: Duration = Duration::from_secs(120);

fn until_stalled(body: Body) -> Body {
    let frames = stream::unfold(body, async |mut body| {
        let frame = tokio::time::timeout(STALL_LIMIT, body.frame()).await;
        Some((frame.unwrap_or_else(|late| Some(Err(late.into())))?, body))
    });
    StreamBody::new(frames).boxed_unsync()
}

impl Node {
    /// Answers one of E2B's content routes. `route` is `path`, `dir` or `file`, with its query.
    pub async fn volume_content(
        self: &Arc<Self>,
        volume: Volume,
        route: String,
        mut request: Request<Body>,
    ) -> Result<Response<Body>> {
        let writes = request.method() != Method::GET;
        let alone = match writes {
            true => Some(self.lock_volume(&volume.id).await?),
            false => None,
        };
        let mut aim = |drive: usize| {
            let uri = format!("{VOLUME_ROUTE}/{drive}/{route}").parse();
            uri.map(|uri| *request.uri_mut() = uri).step("address the volume")
        };
        let runs = |status: &Status| status.link.is_some() || status.record.is_hibernated();
        let writer = match self.writer_of(&volume).await? {
            Some((id, true)) if self.table.get(&id).is_none() => return Err(Error::moved(&id)),
            writer => writer.map(|(id, _)| self.table.get(&id).filter(runs)),
        };
        match writer {
            Some(Some(status)) => {
                drop(alone);
                let mounted = status
                    .record
                    .volumes
                    .iter()
                    .find(|known| known.id == volume.id && known.writes);
                aim(mounted.map_or(0, |mounted| mounted.drive))?;
                let link = self
                    .reach(&status)
                    .await?
                    .ok_or("it is paused")
                    .step("reach the volume's writer")?;
                let response = link.control(request).await.step("reach the volume's writer")?;
                if writes {
                    status
                        .ask(self, |sandbox| Box::pin(sandbox.save_volumes(Flush::Must)))
                        .await
                        .map_err(|error| match error {
                        // The guest has done it, so it must not be sent on.
                        Error::Elsewhere(_) => {
                            Error::Unavailable("its writer moved meanwhile".into())
                        }
                        error => error,
                    })?;
                }
                Ok(response.map(|body| link.during(body)))
            }
            Some(None) if writes => Err(Error::Conflict(format!(
                "the sandbox that writes `{}` is not running: resume or kill it",
                volume.name
            ))),
            _ => {
                aim(0)?;
                let node = self.clone();
                let serve = async move {
                    node.until_closing(node.serve_by_helper(&volume, request, alone)).await
                };
                self.tasks.spawn(serve).await?
            }
        }
    }

    async fn serve_by_helper(
        self: &Arc<Self>,
        volume: &Volume,
        request: Request<Body>,
        alone: Option<Exclusive>,
    ) -> Result<Response<Body>> {
        let writes = alone.is_some();
        let turn = self.locks.turn(format!("helpers of {}", volume.owner), self.cores * 4).await;
        let request =
            if request.method() == Method::PUT { request.map(until_stalled) } else { request };
        // The SDKs would take a 404 to mean that the path is missing.
        let (_, base) = self.runnable(OPERATOR, BASE).await.map_err(|error| match error {
            Error::NotFound(_) => Error::Unavailable(
                "a volume's files are reached through the template base: run coppice setup".into(),
            ),
            error => error,
        })?;
        let disk = self.volume_disk(&volume.id).await?;
        let drives = vec![disk.manifest.as_drive("/mnt".into(), !writes)];
        let base =
            self.store.snapshot(Manifest { drives, ..base.manifest.clone() }, base.state.clone());
        let identity = guest::identity("volume", &ids::token(), &base.manifest);
        let network = async { Ok(Attached::isolated().await?) };
        let mut helper = Instance::start(self, &base, Mode::Shared, identity, network).await?;
        let response = tokio::select! {
            response = helper.link.control(request) => response.step("reach the volume")?,
            reason = helper.lost() => return Err(reason).step("reach the volume"),
        };
        // A write that failed half way is dropped with the VM.
        if writes && response.status().is_success() {
            helper.flush(Flush::Must).await?;
            helper.seal(self).await?;
            let mut manifest = helper.manifest.clone();
            let merged = match Merged::start(self, &manifest, false) {
                Some(merge) => Some(merge.await?),
                None => None,
            };
            merged.iter().for_each(|merged| merged.apply(&mut manifest));
            self.replace_disk(&volume.id, &manifest.drives[0], alone.as_ref()).await?;
        }
        // The VM lives until the answer has been read or dropped, however slow its reader is.
        let held = (helper, turn);
        let keep = move |error: hyper::Error| {
            let _held = &held;
            error.into()
        };
        Ok(response.map(|body| body.map_err(keep).boxed_unsync()))
    }
}
