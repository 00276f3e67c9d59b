//! The sandbox routes of the control plane. They are E2B's unless a comment says otherwise.
//!
//! Requests refuse unknown fields, so that nothing a client asks for is silently ignored.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub const API_KEY_HEADER: &str = "x-api-key";
pub const NEXT_TOKEN_HEADER: &str = "x-next-token";
pub const SANDBOX_ID_HEADER: &str = "e2b-sandbox-id";
pub const SANDBOX_PORT_HEADER: &str = "e2b-sandbox-port";

pub type StringMap = BTreeMap<String, String>;

/// The body of every error.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub code: u16,
    pub message: String,
}

/// `POST /v2/sandboxes` and `POST /sandboxes`; 201 with a [`Sandbox`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub timeout: Option<u32>,
    pub metadata: Option<StringMap>,
    pub env_vars: Option<StringMap>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub auto_pause: Option<bool>,
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    pub paused_retention_seconds: Option<u64>,
    /// Coppice's own: false boots from the template's disk instead of restoring its memory.
    pub memory: Option<bool>,
    /// Every other field. The node refuses each that asks for something it does not do.
    #[serde(flatten)]
    pub other: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AutoResume {
    pub enabled: bool,
}

/// What a client needs to talk to a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The template's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub envd_version: String,
    pub envd_access_token: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Paused,
}

/// `GET /sandboxes/{id}`, and each entry of `GET /v2/sandboxes`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxInfo {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub envd_version: String,
    /// Left out of listings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    pub state: State,
    pub started_at: Timestamp,
    pub end_at: Timestamp,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    pub metadata: StringMap,
    pub lifecycle: Lifecycle,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    pub paused_retention_seconds: Option<u64>,
    /// When a paused sandbox will be deleted.
    pub expires_at: Option<Timestamp>,
    /// Coppice's own: the sandbox that this one was forked from.
    #[serde(rename = "parentSandboxID", skip_serializing_if = "Option::is_none")]
    pub parent_sandbox_id: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub on_timeout: OnTimeout,
    pub auto_resume: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    Kill,
    Pause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    Full,
    Filesystem,
}

/// `POST /v2/sandboxes/{id}/connect`; 200 with a [`Sandbox`], or 201 if it had to be resumed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    pub timeout: Option<u32>,
    /// False boots a paused sandbox from its disk.
    pub memory: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub auto_pause: Option<bool>,
}

/// `POST /sandboxes/{id}/timeout`; 204.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetTimeout {
    pub timeout: u32,
}

/// `POST /sandboxes/{id}/pause`; 204, or 409 if it was paused already.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pause {
    /// False keeps only the disk.
    pub memory: Option<bool>,
    pub require_healthy_guest: Option<bool>,
}

/// `PUT /sandboxes/{id}/paused-retention`; 204.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetRetention {
    #[serde(deserialize_with = "Option::deserialize")]
    pub paused_retention_seconds: Option<u64>,
}

/// `POST /sandboxes/{id}/fork`; 201 with one [`Forked`] for each child.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    pub count: Option<u32>,
    pub timeout: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Forked {
    Sandbox(Sandbox),
    Error(ErrorBody),
}

/// `POST /sandboxes/{id}/snapshots`; 201 with a [`SnapshotInfo`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    pub name: Option<String>,
    pub memory: Option<bool>,
}

/// Also each entry of `GET /snapshots?sandboxID=&name=`. `DELETE /templates/{snapshotID}`
/// removes one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
}

/// Coppice's own `POST /sandboxes/{id}/rollback`; 200 with a [`Sandbox`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    /// False boots from the snapshot's disk.
    pub memory: Option<bool>,
}

/// The answer to Coppice's own `POST /node/drain`, which pauses every sandbox and stops the node.
/// If any fails to pause, the node stays up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Drained {
    pub paused: Vec<String>,
    /// Why each of the others could not be paused.
    pub failed: StringMap,
}

/// Coppice's own `GET /node`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    pub version: String,
    /// `firecracker` or `qemu`.
    pub engine: String,
    /// `ublk` or `fuse`.
    pub block: String,
}
