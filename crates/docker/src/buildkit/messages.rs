//! The few of BuildKit's messages and fields that are read or written, with their numbers there.

use std::collections::BTreeMap;

use prost::Message;

/// Of `moby.buildkit.v1.Control`, like all up to [`Platform`].
#[derive(Clone, Message)]
pub struct SolveRequest {
    #[prost(string, tag = "1")]
    pub reference: String,
    /// From before there could be several, like the next.
    #[prost(string, tag = "3")]
    pub exporter: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub exporter_attributes: BTreeMap<String, String>,
    #[prost(string, tag = "5")]
    pub session: String,
    #[prost(string, tag = "6")]
    pub frontend: String,
    #[prost(btree_map = "string, string", tag = "7")]
    pub options: BTreeMap<String, String>,
    #[prost(message, optional, tag = "8")]
    pub cache: Option<Cache>,
    #[prost(message, repeated, tag = "13")]
    pub exporters: Vec<Exporter>,
}

#[derive(Clone, Message)]
pub struct Cache {
    #[prost(message, repeated, tag = "4")]
    pub exports: Vec<Exporter>,
}

#[derive(Clone, Message)]
pub struct Exporter {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub attributes: BTreeMap<String, String>,
}

#[derive(Clone, Message)]
pub struct SolveResponse {
    #[prost(btree_map = "string, string", tag = "1")]
    pub exported: BTreeMap<String, String>,
}

/// Any whose only field of interest is a string and comes first.
#[derive(Clone, Message)]
pub struct Text {
    #[prost(string, tag = "1")]
    pub text: String,
}

#[derive(Clone, Message)]
pub struct StatusResponse {
    #[prost(message, repeated, tag = "1")]
    pub steps: Vec<Vertex>,
    #[prost(message, repeated, tag = "3")]
    pub logs: Vec<VertexLog>,
}

#[derive(Clone, Message)]
pub struct Vertex {
    #[prost(string, tag = "1")]
    pub digest: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(bool, tag = "4")]
    pub is_cached: bool,
    #[prost(message, optional, tag = "5")]
    pub started: Option<Time>,
    #[prost(message, optional, tag = "6")]
    pub completed: Option<Time>,
    #[prost(string, tag = "7")]
    pub error: String,
}

#[derive(Clone, Message)]
pub struct VertexLog {
    #[prost(string, tag = "1")]
    pub vertex: String,
    #[prost(message, optional, tag = "2")]
    pub at: Option<Time>,
    #[prost(int64, tag = "3")]
    pub stream: i64,
    #[prost(string, tag = "4")]
    pub text: String,
}

#[derive(Clone, Copy, Message)]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    #[prost(int32, tag = "2")]
    pub nanos: i32,
}

impl Time {
    pub fn now() -> Option<Self> {
        let now = jiff::Timestamp::now();
        Some(Self { seconds: now.as_second(), nanos: now.subsec_nanosecond() })
    }
}

#[derive(Clone, Message)]
pub struct Workers {
    #[prost(message, repeated, tag = "1")]
    pub workers: Vec<Worker>,
}

#[derive(Clone, Message)]
pub struct Worker {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, repeated, tag = "3")]
    pub platforms: Vec<Platform>,
}

#[derive(Clone, Message)]
pub struct Platform {
    #[prost(string, tag = "1")]
    pub architecture: String,
    #[prost(string, tag = "2")]
    pub os: String,
}

/// Of `moby.buildkit.v1.frontend.LLBBridge`, like the next three.
#[derive(Clone, Message)]
pub struct Pong {
    #[prost(message, repeated, tag = "1")]
    pub capabilities: Vec<Capability>,
}

#[derive(Clone, Message)]
pub struct Capability {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "2")]
    pub is_enabled: bool,
}

#[derive(Clone, Message)]
pub struct FrontendRequest {
    #[prost(string, tag = "2")]
    pub frontend: String,
    #[prost(btree_map = "string, string", tag = "3")]
    pub options: BTreeMap<String, String>,
}

#[derive(Clone, Message)]
pub struct Return {
    #[prost(message, optional, tag = "2")]
    pub error: Option<Failure>,
}

#[derive(Clone, Message)]
pub struct Failure {
    #[prost(string, tag = "2")]
    pub message: String,
}

/// Of `moby.filesync.v1.FileSync`, like the next.
#[derive(Clone, Message)]
pub struct Packet {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(message, optional, tag = "2")]
    pub stat: Option<Stat>,
    /// The place of a file's [`Stat`] among all, from 0.
    #[prost(uint32, tag = "3")]
    pub id: u32,
    #[prost(bytes = "vec", tag = "4")]
    pub data: Vec<u8>,
}

impl Packet {
    pub const REQUEST: i32 = 1;
    pub const END: i32 = 3;
    pub const ERROR: i32 = 4;
}

#[derive(Clone, Message)]
pub struct Stat {
    #[prost(string, tag = "1")]
    pub path: String,
    /// Go's `FileMode`.
    #[prost(uint32, tag = "2")]
    pub mode: u32,
    #[prost(int64, tag = "5")]
    pub size: i64,
    /// In nanoseconds.
    #[prost(int64, tag = "6")]
    pub modified: i64,
    /// Of a symbolic link, or the earlier name of a file that has several.
    #[prost(string, tag = "7")]
    pub target: String,
}

#[derive(Clone, Message)]
pub struct Data {
    #[prost(bytes = "vec", tag = "1")]
    pub data: Vec<u8>,
}
