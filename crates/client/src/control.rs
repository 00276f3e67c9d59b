//! The routes of the control plane.

use coppice_protocol::api::{
    self, Connect, Drained, Fork, Forked, Killed, NewSandbox, NewSnapshot, NodeInfo, Outcomes,
    Pause, Rollback, Sandbox, SandboxInfo, SetTimeout, SnapshotInfo, State, StringMap,
};
use coppice_protocol::cluster::{Drain, Member};
use coppice_protocol::envd;
use coppice_protocol::keys::{Key, MetricsKey, NewKey};
use coppice_protocol::templates::Template;
use coppice_protocol::volumes::{NewVolume, Volume};
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::transport::Transport;
use crate::{Envd, Result};

/// Clones share their connections. Timeouts are in seconds.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) node: Transport,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct SandboxFilter {
    pub state: Option<State>,
    pub template: Option<String>,
    /// Every pair must match.
    #[serde(serialize_with = "encode_metadata", skip_serializing_if = "StringMap::is_empty")]
    pub metadata: StringMap,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub containers: bool,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct SnapshotFilter {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: Option<String>,
    pub name: Option<String>,
}

/// As the SDKs do it: each key and value is percent-encoded, then the pairs are encoded as a
/// form, and the query encodes that form once more.
pub fn metadata_query(pairs: &StringMap) -> String {
    let encode = |text: &str| {
        form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
    };
    let pairs = pairs.iter().map(|(key, value)| (encode(key), encode(value)));
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

fn encode_metadata<S: serde::Serializer>(pairs: &StringMap, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&metadata_query(pairs))
}

impl Client {
    pub fn new(url: &str, key: &str) -> Result<Self> {
        Ok(Self {
            node: Transport::new(url)?.with_headers(&[(api::API_KEY_HEADER, key, "API key")])?,
        })
    }

    pub fn url(&self) -> &str {
        self.node.url()
    }

    /// The envd of a sandbox, through the node's proxy. The API key is not sent there.
    pub fn envd(&self, id: &str, token: &str) -> Result<Envd> {
        let transport = self.node.with_headers(&[
            (api::SANDBOX_ID_HEADER, id, "sandbox ID"),
            (api::SANDBOX_PORT_HEADER, &envd::PORT.to_string(), "port"),
            (envd::TOKEN_HEADER, token, "access token"),
        ])?;
        Ok(Envd::over(transport))
    }

    pub async fn health(&self) -> Result<()> {
        self.send(self.get(&["health"])).await
    }

    pub async fn node_info(&self) -> Result<NodeInfo> {
        self.node.call(self.get(&["node"])).await
    }

    pub async fn drain(&self) -> Result<Drained> {
        self.node.call(self.node.request(Method::POST, &["node", "drain"])).await
    }

    pub async fn nodes(&self) -> Result<Vec<Member>> {
        self.node.call(self.get(&["nodes"])).await
    }

    /// Empties one node of a cluster, which then stops.
    pub async fn vacate(&self, node: &str, drain: &Drain) -> Result<Drained> {
        self.node.call(self.post(&["nodes", node, "drain"], drain)).await
    }

    pub async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.node.call(self.post(&["v2", "sandboxes"], new)).await
    }

    /// Resumes a paused sandbox, or extends the life of a running one.
    pub async fn connect(&self, id: &str, connect: &Connect) -> Result<Sandbox> {
        self.node.call(self.post(&["v2", "sandboxes", id, "connect"], connect)).await
    }

    pub async fn sandbox(&self, id: &str) -> Result<SandboxInfo> {
        self.node.call(self.get(&["sandboxes", id])).await
    }

    pub async fn sandboxes(&self, filter: &SandboxFilter) -> Result<Vec<SandboxInfo>> {
        self.pages(|| self.get(&["v2", "sandboxes"]).query(filter)).await
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        self.send(self.node.request(Method::DELETE, &["sandboxes", id])).await
    }

    pub async fn kill_matching(&self, metadata: StringMap) -> Result<Killed> {
        let filter = SandboxFilter { metadata, ..SandboxFilter::default() };
        self.node.call(self.node.request(Method::DELETE, &["sandboxes"]).query(&filter)).await
    }

    pub async fn pause_matching(&self, metadata: &StringMap, pause: &Pause) -> Result<Outcomes> {
        let query = [("metadata", metadata_query(metadata))];
        self.node.call(self.post(&["sandboxes", "pause"], pause).query(&query)).await
    }

    pub async fn resume_matching(
        &self,
        metadata: &StringMap,
        connect: &Connect,
    ) -> Result<Outcomes> {
        let query = [("metadata", metadata_query(metadata))];
        self.node.call(self.post(&["sandboxes", "resume"], connect).query(&query)).await
    }

    /// A byte stream to a port of a sandbox.
    pub async fn tunnel(&self, id: &str, port: u16) -> Result<reqwest::Upgraded> {
        let request = self.get(&["sandboxes", id, "tcp", &port.to_string()]);
        let request = request.header("connection", "upgrade").header("upgrade", "tcp");
        let mut response = request.send().await.map_err(|error| self.node.failed(error))?;
        if response.status() != reqwest::StatusCode::SWITCHING_PROTOCOLS {
            response = self.node.accept(response).await?;
        }
        response.upgrade().await.map_err(|error| self.node.failed(error))
    }

    pub async fn create_key(&self, new: &NewKey) -> Result<Key> {
        self.node.call(self.post(&["keys"], new)).await
    }

    pub async fn keys(&self) -> Result<Vec<Key>> {
        self.node.call(self.get(&["keys"])).await
    }

    pub async fn metrics_key(&self) -> Result<MetricsKey> {
        self.node.call(self.get(&["node", "metrics-key"])).await
    }

    pub async fn revoke_key(&self, name: &str) -> Result<()> {
        self.send(self.node.request(Method::DELETE, &["keys", name])).await
    }

    pub async fn create_volume(&self, new: &NewVolume) -> Result<Volume> {
        self.node.call(self.post(&["volumes"], new)).await
    }

    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        self.node.call(self.get(&["volumes"])).await
    }

    pub async fn remove_volume(&self, id: &str) -> Result<()> {
        self.send(self.node.request(Method::DELETE, &["volumes", id])).await
    }

    pub async fn set_timeout(&self, id: &str, timeout: u32) -> Result<()> {
        self.send(self.post(&["sandboxes", id, "timeout"], &SetTimeout { timeout })).await
    }

    pub async fn pause(&self, id: &str, pause: &Pause) -> Result<()> {
        self.send(self.post(&["sandboxes", id, "pause"], pause)).await
    }

    pub async fn fork(&self, id: &str, fork: &Fork) -> Result<Vec<Forked>> {
        self.node.call(self.post(&["sandboxes", id, "fork"], fork)).await
    }

    pub async fn snapshot(&self, id: &str, new: &NewSnapshot) -> Result<SnapshotInfo> {
        self.node.call(self.post(&["sandboxes", id, "snapshots"], new)).await
    }

    pub async fn snapshots(&self, filter: &SnapshotFilter) -> Result<Vec<SnapshotInfo>> {
        self.pages(|| self.get(&["snapshots"]).query(filter)).await
    }

    pub async fn rollback(&self, id: &str, rollback: &Rollback) -> Result<Sandbox> {
        self.node.call(self.post(&["sandboxes", id, "rollback"], rollback)).await
    }

    pub async fn template(&self, id_or_name: &str) -> Result<Template> {
        self.node.call(self.get(&["v2", "templates", id_or_name])).await
    }

    pub async fn templates(&self) -> Result<Vec<Template>> {
        self.pages(|| self.get(&["v2", "templates"])).await
    }

    /// Removes a template or a snapshot.
    pub async fn remove_template(&self, id_or_name: &str) -> Result<()> {
        self.send(self.node.request(Method::DELETE, &["templates", id_or_name])).await
    }

    pub(crate) fn get(&self, path: &[&str]) -> RequestBuilder {
        self.node.request(Method::GET, path)
    }

    pub(crate) fn post(&self, path: &[&str], body: &impl Serialize) -> RequestBuilder {
        self.node.request(Method::POST, path).json(body)
    }

    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<()> {
        self.node.send(request).await.map(drop)
    }

    pub(crate) async fn pages<T: DeserializeOwned>(
        &self,
        first: impl Fn() -> RequestBuilder,
    ) -> Result<Vec<T>> {
        let (mut all, mut request) = (Vec::new(), first());
        loop {
            let response = self.node.send(request).await?;
            let token = response.headers().get(api::NEXT_TOKEN_HEADER).cloned();
            all.extend(self.node.json::<Vec<T>>(response).await?);
            let Some(token) = token else { return Ok(all) };
            let token = token.to_str().map_err(|error| self.node.malformed(error))?;
            request = first().query(&[("nextToken", token)]);
        }
    }
}
