//! The files of a volume that has no writer. The host never reads its file system, so the content
//! routes go to a VM that lives for one request.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Body, Flush, guest};
use coppice_model::{Context, Result};
use coppice_store::Exclusive;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::{Method, Request, Response};

use super::{Volume, Volumes};

/// How long a client may leave an upload waiting, since it holds a VM and the volume's lock.
const STALL_LIMIT: Duration = Duration::from_secs(120);

fn until_stalled(body: Body) -> Body {
    let frames = stream::unfold(body, async |mut body| {
        let frame = tokio::time::timeout(STALL_LIMIT, body.frame()).await;
        Some((frame.unwrap_or_else(|late| Some(Err(late.into())))?, body))
    });
    StreamBody::new(frames).boxed_unsync()
}

impl Volumes {
    /// A request that writes needs the volume's lock.
    pub async fn serve(
        self: &Arc<Self>,
        volume: &Volume,
        request: Request<Body>,
        alone: Option<Exclusive>,
    ) -> Result<Response<Body>> {
        let line = format!("helpers of {}", volume.owner);
        let turn = self.tasks.locks.turn(line, self.tasks.cores * 4).await;
        let request =
            if request.method() == Method::PUT { request.map(until_stalled) } else { request };
        let disk = self.volume_disk(&volume.id).await?;
        let drives = vec![disk.manifest.as_drive("/mnt".into(), alone.is_none())];
        let (mut helper, _) = self.booter.start_helper("volume", drives).await?;
        let response = tokio::select! {
            response = helper.link().control(request) => response.step("reach the volume")?,
            reason = helper.lost() => return Err(reason).step("reach the volume"),
        };
        // A write that failed half way is dropped with the VM.
        if let Some(alone) = &alone
            && response.status().is_success()
        {
            guest::flush(helper.link(), Flush::Must).await?;
            helper.seal().await?;
            let mut manifest = helper.manifest().clone();
            let merged = match self.store.merge(&manifest, false) {
                Some(merge) => Some(merge.await?),
                None => None,
            };
            merged.iter().for_each(|merged| merged.apply(&mut manifest));
            self.replace_disk(&volume.id, &manifest.drives[0], alone).await?;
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
