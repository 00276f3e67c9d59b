//! The sandbox routes of the control plane. They are E2B's unless a comment says otherwise.
//!
//! Requests refuse unknown fields, so that nothing a client asks for is silently ignored.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::container::{Main, Status};
use crate::networks::{Endpoint, Join};
use crate::templates::Credentials;

pub const API_KEY_HEADER: &str = "x-api-key";
pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";
pub const NEXT_TOKEN_HEADER: &str = "x-next-token";
pub const SANDBOX_ID_HEADER: &str = "e2b-sandbox-id";
pub const SANDBOX_PORT_HEADER: &str = "e2b-sandbox-port";
/// AgentENV's names for those two. The answer to a create has the first.
pub const AGENTENV_ID_HEADER: &str = "x-agentenv-sandbox-id";
pub const AGENTENV_PORT_HEADER: &str = "x-agentenv-target-port";
pub const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";

pub type StringMap = BTreeMap<String, String>;
pub type JsonMap = serde_json::Map<String, serde_json::Value>;

/// The body of every error.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    pub code: u16,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<String>,
}

/// `POST /v2/sandboxes`, `/sandboxes` and `/sandboxes-cold`; 201 with a [`Sandbox`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID", default)]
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
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    pub network: Option<Network>,
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// Not E2B's, like the next three: an image to start in place of a template.
    pub image: Option<String>,
    pub credentials: Option<Credentials>,
    /// Free space, on top of what the image holds.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u64>,
    pub attached_drives: Option<Vec<AttachedDrive>>,
    /// Not E2B's, for a cluster: how often to take a checkpoint that it can come back from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint_seconds: Option<u32>,
    /// Not E2B's, like the rest: the private networks to join.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub networks: Option<Vec<Join>>,
    /// It is made stopped, from one of the key's images, and has no time limit unless it names one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<NewContainer>,
    /// The path of the image's own init, such as `/sbin/init`, to run as PID 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init: Option<String>,
    /// More words for the kernel's command line. The image is then booted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_boot_args: Option<String>,
    /// For the operator's hooks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom_extension_params: Option<JsonMap>,
    /// Every other field. The node refuses each that asks for something it does not do.
    #[serde(flatten)]
    pub other: BTreeMap<String, serde_json::Value>,
}

/// What a container has beyond a sandbox, and keeps for life. It is stored.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewContainer {
    /// No other container of the key may have it.
    pub name: Option<String>,
    /// Of one of the key's [images](crate::images). `image` is then only a label.
    #[serde(rename = "imageID")]
    pub image_id: String,
    /// Root and `/` if absent. Like `envVars`, they take the place of the image's.
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// The sandbox ends when the main process does.
    pub auto_remove: bool,
    /// Whatever its client wants to read back.
    pub annotation: String,
    #[serde(flatten)]
    pub main: Main,
}

/// A sandbox with a main process. Stopped, it is paused with only its disk. It is stored.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Container {
    pub config: std::sync::Arc<NewContainer>,
    /// They are mounted only while it is not stopped.
    pub volumes: Vec<VolumeMount>,
    pub status: Status,
}

/// Coppice's own `POST /sandboxes/{id}/rename`, for a container; 204.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rename {
    pub name: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AutoResume {
    pub enabled: bool,
}

/// Also the body of `PUT /sandboxes/{id}/network`, which replaces what may go out; 204.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    /// Addresses, ranges, domains and `*.domain`. They win over `denyOut`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<crate::egress::Rules>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<crate::egress::EgressProxy>,
    /// From here on, only at create.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VolumeMount {
    pub name: String,
    /// It may end in `:ro`, for clients that cannot send `readOnly`.
    pub path: String,
    /// Coppice's own.
    #[serde(default)]
    pub read_only: bool,
}

/// An image's files, mounted in a sandbox. What is written there is the sandbox's own.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AttachedDrive {
    #[serde(rename = "driveID")]
    pub drive_id: Option<String>,
    /// The image is named here or in `source`.
    pub image: Option<String>,
    pub source: Option<DriveSource>,
    /// Coppice's own, in place of an image: the root disk of a snapshot, a template or a turn.
    #[serde(rename = "snapshotID", skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    /// `/mnt/<driveID>` if absent.
    pub mount_path: Option<String>,
    /// True if absent.
    pub read_only: Option<bool>,
    /// Free space, on top of what the image holds.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u64>,
    pub credentials: Option<Credentials>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DriveSource {
    pub image: String,
}

/// What a client needs to talk to a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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
    pub traffic_access_token: Option<String>,
    pub domain: Option<String>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// Coppice's own, in a cluster: the node that holds it.
    #[serde(rename = "nodeID", skip_serializing_if = "Option::is_none")]
    pub node_id: Option<String>,
    /// Coppice's own: the digest of its image's manifest, if that came from a registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_digest: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Paused,
}

/// `GET /sandboxes/{id}`, and each entry of `GET /v2/sandboxes`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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
    #[schemars(with = "String")]
    pub started_at: Timestamp,
    #[schemars(with = "String")]
    pub end_at: Timestamp,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    pub metadata: StringMap,
    pub lifecycle: Lifecycle,
    pub domain: Option<String>,
    pub allow_internet_access: Option<bool>,
    pub network: Network,
    pub volume_mounts: Vec<VolumeMount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    pub paused_retention_seconds: Option<u64>,
    /// When a paused sandbox will be deleted.
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<Timestamp>,
    /// Coppice's own: the sandbox that this one was forked from.
    #[serde(rename = "parentSandboxID", skip_serializing_if = "Option::is_none")]
    pub parent_sandbox_id: Option<String>,
    /// Coppice's own, while it is paused: whether it would outlive its node's disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_repository: Option<bool>,
    /// Coppice's own, in a cluster: the node that holds it.
    #[serde(rename = "nodeID", skip_serializing_if = "Option::is_none")]
    pub node_id: Option<String>,
    /// Coppice's own: when its latest checkpoint was taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub checkpoint_at: Option<Timestamp>,
    /// Coppice's own: the time of the checkpoint that it last came back from. What it had done
    /// since then was undone.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub recovered_from: Option<Timestamp>,
    /// Coppice's own: the digest of its image's manifest, if that came from a registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_digest: Option<String>,
    /// Coppice's own, while it runs and its envd does not answer: when that was found.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub unresponsive_since: Option<Timestamp>,
    /// Who caused that, or `machine` if its storage has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<crate::records::Fault>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault_evidence: Option<String>,
    /// The turn that it went on from, when its node last failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovered_turn: Option<u32>,
    /// Coppice's own, like the next.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub networks: Vec<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<Container>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub on_timeout: OnTimeout,
    pub auto_resume: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    Kill,
    Pause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    Full,
    Filesystem,
}

/// `POST /v2/sandboxes/{id}/connect`; 200 with a [`Sandbox`], or 201 if it had to be resumed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    pub timeout: Option<u32>,
    /// False boots a paused sandbox from its disk.
    pub memory: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub auto_pause: Option<bool>,
    /// Coppice's own: a paused sandbox gets the time that it had left, if that is more than `timeout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_timeout: Option<bool>,
}

/// `POST /sandboxes/{id}/timeout`; 204.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetTimeout {
    pub timeout: u32,
}

/// `POST /sandboxes/{id}/refreshes`, which only lengthens a life; 204.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    pub duration: Option<u32>,
}

/// The answer to Coppice's own `DELETE /sandboxes?metadata=`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Killed {
    pub killed: Vec<String>,
    /// Why each of the others is still there.
    pub failed: StringMap,
}

/// The answer to `POST /sandboxes/pause?metadata=`, and to `POST /sandboxes/resume?metadata=`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Outcomes {
    pub done: Vec<String>,
    /// Why each of the others is as it was.
    pub failed: StringMap,
}

/// `POST /sandboxes/{id}/pause`; 204, or 409 if it was paused already.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pause {
    /// False keeps only the disk.
    pub memory: Option<bool>,
    pub require_healthy_guest: Option<bool>,
}

/// `PUT /sandboxes/{id}/paused-retention`; 204.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetRetention {
    #[serde(deserialize_with = "Option::deserialize")]
    pub paused_retention_seconds: Option<u64>,
}

/// `POST /sandboxes/{id}/fork`; 201 with one [`Forked`] for each child.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    pub count: Option<u32>,
    pub timeout: Option<u32>,
    /// Coppice's own, like the next: the children start from this turn. The sandbox may have ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<u32>,
    /// Labels of their own, on top of their parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<StringMap>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Forked {
    Sandbox(Sandbox),
    Error(ErrorBody),
}

/// `POST /sandboxes/{id}/snapshots`; 201 with a [`SnapshotInfo`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    pub name: Option<String>,
    pub memory: Option<bool>,
}

/// Also each entry of `GET /snapshots?sandboxID=&name=`. `DELETE /templates/{snapshotID}`
/// removes one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotInfo {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
    /// Coppice's own: whether all of it is in the repository, and would outlive its node's disk.
    #[serde(rename = "inRepository")]
    pub in_repository: bool,
}

/// Coppice's own `POST /sandboxes/{id}/rollback`; 200 with a [`Sandbox`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    #[serde(rename = "snapshotID", skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    /// One of its own turns, in place of a snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<u32>,
    /// False boots from the snapshot's disk.
    pub memory: Option<bool>,
}

/// The answer to Coppice's own `POST /node/drain`, which pauses every sandbox and stops the node.
/// If any fails to pause, the node stays up.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Drained {
    pub paused: Vec<String>,
    /// In a cluster, those that run on elsewhere.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moved: Vec<String>,
    /// Why each of the others could not be paused, or moved.
    pub failed: StringMap,
}

/// Coppice's own `GET /node`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeInfo {
    pub version: String,
    /// `firecracker` or `qemu`.
    pub engine: String,
    /// `ublk` or `fuse`.
    pub block: String,
    /// What sandboxes' host names end in, if the operator has set it.
    pub domain: Option<String>,
    /// As OCI names it.
    #[serde(default)]
    pub architecture: String,
    /// Of the host, like the next.
    #[serde(default, rename = "cpuCount")]
    pub cpu_count: usize,
    #[serde(default, rename = "memoryMB")]
    pub memory_mb: u64,
}
