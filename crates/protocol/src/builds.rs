//! The routes that build templates and tag them. They are E2B's unless a comment says otherwise.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::StringMap;
use crate::templates::Credentials;

/// `POST /v3/templates`; 202 with a [`Reserved`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewBuild {
    /// `name` or `name:tag`.
    pub name: Option<String>,
    /// The older spelling of `name`.
    pub alias: Option<String>,
    pub tags: Option<Vec<String>>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// The most that a create may ask for.
    pub max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    pub max_memory_mb: Option<u32>,
    /// Free space, on top of what the image holds.
    pub min_free_disk_mb: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reserved {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub public: bool,
    pub names: Vec<String>,
    pub tags: Vec<String>,
    pub aliases: Vec<String>,
}

/// The answer to `GET /templates/{id}/files/{hash}`. A `PUT` of a tar to `url` needs no key.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct UploadLink {
    pub present: bool,
    pub url: String,
}

/// `POST /v2/templates/{id}/builds/{build}`; 202.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StartBuild {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    pub from_image_registry: Option<RegistryLogin>,
    pub steps: Option<Vec<BuildStep>>,
    /// Use no cached step.
    pub force: Option<bool>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    /// Coppice's own, in place of an image, a template and steps.
    pub dockerfile: Option<Dockerfile>,
    /// Coppice's own: `coppice.record` and the other settings of a sandbox's egress gateway.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<StringMap>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum RegistryLogin {
    Registry(Credentials),
    /// Refused.
    Aws {},
    Gcp {
        #[serde(rename = "serviceAccountJson")]
        service_account_json: String,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildStep {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    pub kind: String,
    pub args: Vec<String>,
    pub files_hash: Option<String>,
    pub force: Option<bool>,
    /// These three tell how the client made its upload.
    pub force_upload: Option<bool>,
    pub resolve_symlinks: Option<bool>,
    pub gzip: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Dockerfile {
    pub text: String,
    /// The hash that the build context was uploaded under.
    pub context: Option<String>,
    /// The stage to build, instead of the last.
    pub target: Option<String>,
    pub args: StringMap,
    /// Leave out `CMD`, `ENTRYPOINT` and `HEALTHCHECK`.
    pub no_start: bool,
    /// Leave out the account `user`, unless `USER` names it. Commands run as `USER`, or as root.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_user: bool,
    /// In base64, by ID.
    pub secrets: StringMap,
    /// By image, as the Dockerfile names it.
    pub logins: BTreeMap<String, Credentials>,
    /// Make one of the key's [images](crate::images), and no template. `FROM` then looks among
    /// those in place of templates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<AsImage>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AsImage {
    pub names: Vec<String>,
    pub labels: StringMap,
    /// Ask the registry again for a base image that was pulled.
    pub pull: bool,
}

impl std::fmt::Debug for Dockerfile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dockerfile").field("text", &self.text).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildState {
    Waiting,
    Building,
    Ready,
    Error,
}

/// `GET /templates/{id}/builds/{build}/status?logsOffset=N`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub status: BuildState,
    pub logs: Vec<String>,
    pub log_entries: Vec<BuildLog>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// Coppice's own, once the build is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<BuiltConfig>,
    /// Coppice's own, in place of that if the build has made an image.
    #[serde(rename = "imageID", skip_serializing_if = "Option::is_none")]
    pub image_id: Option<String>,
}

/// What a build's Dockerfile, or else its image, says about running it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuiltConfig {
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// A program and its arguments, or empty.
    pub entrypoint: Vec<String>,
    pub healthcheck: Vec<String>,
    /// A start command has run in the template.
    pub is_started: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BuildLog {
    #[schemars(with = "String")]
    pub timestamp: Timestamp,
    pub message: String,
    pub level: String,
    /// `base`, a step's number from 1, or `finalize`.
    pub step: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reason {
    pub message: String,
    pub step: String,
}

/// Each entry of `GET /templates/{id}/builds`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildInfo {
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub status: BuildState,
    pub tags: Vec<String>,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
    #[schemars(with = "String")]
    pub updated_at: Timestamp,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

/// `POST /templates/tags`; 201 with a [`Tagged`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AssignTags {
    pub target: String,
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Tagged {
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub tags: Vec<String>,
}

/// `DELETE /templates/tags`; 204.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveTags {
    pub name: String,
    pub tags: Vec<String>,
}

/// Each entry of `GET /templates/{id}/tags`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tag {
    pub tag: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
}
