//! The routes for what has happened in sandboxes.

use bytes::Bytes;
use coppice_protocol::records::{
    ChangedPath, ChangesQuery, Logs, RecordQuery, Report, SetReward, Summary, Turn,
};
use reqwest::{Method, RequestBuilder, Response};

use crate::transport::Transport;
use crate::{Client, Result};

/// An answer that may be too large to hold.
pub struct Chunks(Transport, Response);

impl Chunks {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.0.chunk(&mut self.1).await
    }
}

impl Client {
    /// Of sandboxes that live or have ended, newest first.
    pub async fn records(&self, query: &RecordQuery) -> Result<Vec<Summary>> {
        self.pages(|| self.get(&["records"]).query(query)).await
    }

    /// The same in full, as JSON Lines.
    pub async fn export(&self, query: &RecordQuery) -> Result<Chunks> {
        self.chunks(self.get(&["records", "export"]).query(query)).await
    }

    pub async fn report(&self, id: &str) -> Result<Report> {
        self.node.call(self.get(&["sandboxes", id, "record"])).await
    }

    pub async fn logs(&self, id: &str) -> Result<Logs> {
        self.node
            .call(self.get(&["v2", "sandboxes", id, "logs"]).query(&[("limit", u32::MAX)]))
            .await
    }

    pub async fn set_reward(&self, id: &str, reward: Option<f64>) -> Result<()> {
        let request = self.node.request(Method::PUT, &["sandboxes", id, "reward"]);
        self.send(request.json(&SetReward { reward })).await
    }

    pub async fn turns(&self, id: &str) -> Result<Vec<Turn>> {
        self.node.call(self.get(&["sandboxes", id, "turns"])).await
    }

    pub async fn remove_turns(&self, id: &str) -> Result<()> {
        self.send(self.node.request(Method::DELETE, &["sandboxes", id, "turns"])).await
    }

    /// `id` may be a snapshot's too.
    pub async fn changes(&self, id: &str, query: &ChangesQuery) -> Result<Vec<ChangedPath>> {
        self.node.call(self.get(&["sandboxes", id, "changes"]).query(query)).await
    }

    pub async fn changed_files(&self, id: &str, query: ChangesQuery) -> Result<Chunks> {
        let query = ChangesQuery { tar: true, ..query };
        self.chunks(self.get(&["sandboxes", id, "changes"]).query(&query)).await
    }

    pub(crate) async fn chunks(&self, request: RequestBuilder) -> Result<Chunks> {
        Ok(Chunks(self.node.clone(), self.node.send(request).await?))
    }
}
