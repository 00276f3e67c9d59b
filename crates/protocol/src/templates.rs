//! The template routes of the control plane.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The template that `coppice setup` makes, and that a create gets if it names none.
pub const BASE: &str = "base";

/// This machine's architecture, as OCI names it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// Each entry of `GET /v2/templates`, and the answer to `GET /v2/templates/{idOrName}`.
/// `DELETE /templates/{idOrName}` removes one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    pub public: bool,
    pub is_default: bool,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
    #[schemars(with = "String")]
    pub updated_at: Timestamp,
    pub created_by: Option<serde_json::Value>,
    #[schemars(with = "Option<String>")]
    pub last_spawned_at: Option<Timestamp>,
    pub spawn_count: u64,
    pub build_count: u64,
    pub build_status: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    pub envd_version: String,
    /// Coppice's own: the image that it was made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Coppice's own: the `USER` of its image or build.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Coppice's own: the `WORKDIR`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Coppice's own: whether all of it is in the repository, and would outlive its node's disk.
    pub in_repository: bool,
}

/// Coppice's own way to make a template from an image, replacing any of the same name.
///
/// - `POST /templates/pull` takes this as its JSON body, and the node asks the registry.
/// - `POST /templates/import` takes it as its query, and the image as its body, in the form that
///   `coppice-image` exports. `image` is then only a label.
///
/// Both answer 200 with one [`PullEvent`] a line. The last is `done` or `error`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pull {
    pub image: String,
    /// `[a-z0-9_-]`, 1 to 128 of them.
    pub name: String,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// Free space, on top of what the image holds.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u64>,
    pub credentials: Option<Credentials>,
    /// Keep a template of this name if it has the image that a create would get. If it has
    /// another, the new template gets its size.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub if_changed: bool,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PullEvent {
    /// `done` of `total` bytes of `step`. A `total` of 0 means that it is not known.
    Progress {
        step: String,
        done: u64,
        total: u64,
    },
    Done(Box<Template>),
    /// In place of `done`, for `POST /images/pull`.
    Image(Box<crate::images::Image>),
    Error(crate::api::ErrorBody),
}
