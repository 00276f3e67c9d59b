//! envd's routes for a container's main process and its files.

use coppice_protocol::container::{ArchiveQuery, LogQuery, PathStat, ROUTE, Stats, Status, Stop};
use reqwest::{Body, Method, RequestBuilder};

use crate::{Download, Envd, Result};

impl Envd {
    pub async fn start_main(&self) -> Result<Status> {
        self.transport.call(self.route(Method::POST, &["start"])).await
    }

    pub async fn stop_main(&self, stop: Stop) -> Result<Status> {
        self.transport.call(self.route(Method::POST, &["stop"]).json(&stop)).await
    }

    pub async fn signal_main(&self, signal: i32) -> Result<Status> {
        self.transport.call(self.route(Method::POST, &["signal"]).json(&signal)).await
    }

    pub async fn set_frozen(&self, is_frozen: bool) -> Result<Status> {
        self.transport
            .call(self.route(Method::POST, &[if is_frozen { "pause" } else { "unpause" }]))
            .await
    }

    pub async fn logs(&self, query: LogQuery) -> Result<Download> {
        self.stream(self.route(Method::GET, &["logs"]).query(&query)).await
    }

    pub async fn stats(&self) -> Result<Stats> {
        self.transport.call(self.route(Method::GET, &["stats"])).await
    }

    pub async fn stat_path(&self, query: &ArchiveQuery) -> Result<PathStat> {
        self.transport.call(self.route(Method::GET, &["stat"]).query(query)).await
    }

    pub async fn get_archive(&self, query: &ArchiveQuery) -> Result<Download> {
        self.stream(self.route(Method::GET, &["archive"]).query(query)).await
    }

    pub async fn put_archive(&self, query: &ArchiveQuery, tar: Body) -> Result<()> {
        let request = self.route(Method::PUT, &["archive"]).query(query);
        self.transport.send_duplex(request.body(tar)).await.map(drop)
    }

    pub async fn put_bind(&self, index: usize, tar: Body) -> Result<()> {
        let request = self.route(Method::PUT, &["binds", &index.to_string()]);
        self.transport.send_duplex(request.body(tar)).await.map(drop)
    }

    fn route(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.transport.request(method, &[&[ROUTE.trim_matches('/')], path].concat())
    }
}
