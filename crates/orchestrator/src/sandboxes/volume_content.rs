//! Takes a request for a volume's files to the volume's writer, or else to a helper VM.

use std::sync::Arc;

use coppice_library::{Volume, Volumes};
use coppice_machine::Body;
use coppice_model::{Context, Error, Result};
use coppice_protocol::control::VOLUME_ROUTE;
use hyper::{Method, Request, Response};

use super::Sandboxes;
use crate::request::Command;
use crate::services::Services;
use crate::table::Status;

impl Sandboxes {
    /// Answers one of E2B's content routes. `route` is `path`, `dir` or `file`, with its query.
    pub async fn volume_content(
        self: &Arc<Self>,
        volume: Volume,
        route: String,
        mut request: Request<Body>,
    ) -> Result<Response<Body>> {
        let (Services { table, .. }, volumes) = (&*self.services, &self.library.volumes);
        let writes = request.method() != Method::GET;
        let alone = match writes {
            true => Some(volumes.lock(&volume.id).await?),
            false => None,
        };
        let mut aim = |drive: usize| {
            let uri = format!("{VOLUME_ROUTE}/{drive}/{route}").parse();
            uri.map(|uri| *request.uri_mut() = uri).step("address the volume")
        };
        let runs = |status: &Status| status.link.is_some() || status.record.is_hibernated();
        let writer = match volumes.writer_of(&volume).await? {
            Some((id, true)) if table.get(&id).is_none() => return Err(Error::moved(&id)),
            writer => writer.map(|(id, _)| table.get(&id).filter(runs)),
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
                    let saved = self.run(&status.record, Command::SaveVolumes).await;
                    saved.map_err(|error| match error {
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
                let tasks = self.services.tasks.clone();
                let serve = |volumes: Arc<Volumes>| async move {
                    tasks.until_closing(volumes.serve(&volume, request, alone)).await
                };
                self.services.tasks.detached(volumes, serve).await
            }
        }
    }
}
