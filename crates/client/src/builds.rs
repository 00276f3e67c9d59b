//! The routes that build templates.

use std::time::Duration;

use coppice_protocol::builds::{
    BuildLog, BuildState, BuildStatus, NewBuild, Reserved, StartBuild, UploadLink,
};
use reqwest::{Body, Method, RequestBuilder};

use crate::{Client, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Client {
    pub async fn reserve_build(&self, new: &NewBuild) -> Result<Reserved> {
        self.node.call(self.post(&["v3", "templates"], new)).await
    }

    pub async fn upload_link(&self, build: &Reserved, hash: &str) -> Result<UploadLink> {
        self.node.call(self.get(&["templates", &build.template_id, "files", hash])).await
    }

    pub async fn upload(&self, link: &UploadLink, tar: Body) -> Result<()> {
        let last = link.url.rsplit('/').next().unwrap_or_default();
        // In a cluster, the link names the node that builds.
        let (ticket, node) = last.split_once("?node=").map_or((last, None), |(t, n)| (t, Some(n)));
        let request = self.node.request(Method::PUT, &["uploads", ticket]).query(&[("node", node)]);
        self.node.send_duplex(request.body(tar)).await.map(drop)
    }

    pub async fn start_build(&self, build: &Reserved, start: &StartBuild) -> Result<()> {
        self.send(self.on_build(Method::POST, build).json(start)).await
    }

    pub async fn cancel_build(&self, build: &Reserved) -> Result<()> {
        self.send(self.on_build(Method::DELETE, build)).await
    }

    /// With the log entries from `offset` on.
    async fn build_status(&self, build: &Reserved, offset: usize) -> Result<BuildStatus> {
        let path = ["templates", &build.template_id, "builds", &build.build_id, "status"];
        self.node.call(self.get(&path).query(&[("logsOffset", offset)])).await
    }

    /// Hands each line of a build's log to `show`, and returns how the build ended.
    pub async fn follow_build(
        &self,
        build: &Reserved,
        mut show: impl FnMut(&BuildLog),
    ) -> Result<BuildStatus> {
        let mut offset = 0;
        loop {
            let status = self.build_status(build, offset).await?;
            offset += status.log_entries.len();
            // That line is the start of the status's reason.
            status.log_entries.iter().filter(|entry| entry.level != "error").for_each(&mut show);
            match status.status {
                _ if !status.log_entries.is_empty() => {}
                BuildState::Ready | BuildState::Error => return Ok(status),
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }

    fn on_build(&self, method: Method, build: &Reserved) -> RequestBuilder {
        self.node
            .request(method, &["v2", "templates", &build.template_id, "builds", &build.build_id])
    }
}
