//! The images that a key keeps under names, as a Docker daemon does. All of this is Coppice's own.

use std::collections::BTreeSet;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::StringMap;
use crate::container::HealthTiming;
use crate::templates::Credentials;

/// How an image asks for its programs to be run. It is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    pub env: StringMap,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// What runs a Dockerfile's `RUN`, if the image names its own.
    pub shell: Vec<String>,
    /// Its `ONBUILD` instructions.
    pub on_build: Vec<String>,
    /// Its `HEALTHCHECK`, as Docker stores it: `CMD`, `CMD-SHELL` or `NONE`, then the command.
    pub healthcheck: Vec<String>,
    pub details: Details,
    /// The digest of the document that this was read from, and the date in that. The first release
    /// stored neither, and no `details`.
    pub id: Option<String>,
    pub created: Option<String>,
}

/// The part of an image's configuration that only containers use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Details {
    pub labels: StringMap,
    /// Such as `80/tcp`.
    pub ports: BTreeSet<String>,
    pub volumes: BTreeSet<String>,
    pub stop_signal: Option<String>,
    pub health: HealthTiming,
}

/// The program and arguments that a health check's `Test` stands for, if it has a command.
pub fn health_command(test: &[String], shell: &[String]) -> Option<Vec<String>> {
    let usual = ["/bin/sh".into(), "-c".into()];
    match test.split_first()? {
        (kind, argv @ [_, ..]) if kind == "CMD" => Some(argv.to_vec()),
        (kind, text) if kind == "CMD-SHELL" => {
            Some([if shell.is_empty() { &usual } else { shell }, text].concat())
        }
        _ => None,
    }
}

/// Each entry of `GET /images`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    /// `sha256:` and 64 digits.
    #[serde(rename = "imageID")]
    pub image_id: String,
    /// In full, as in `docker.io/library/python:3.12`. It may have none.
    pub names: Vec<String>,
    /// `REPOSITORY@DIGEST`, for each registry that it was pulled from.
    pub digests: BTreeSet<String>,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
    /// What its disk takes beyond the free space that it began with.
    pub bytes: u64,
    pub config: Config,
}

/// The `templateID` of an image's containers.
pub fn template_id(image_id: &str) -> String {
    format!("image{:.16}", image_id.trim_start_matches("sha256:"))
}

/// The query of `GET /images`, and of `DELETE /images`, which needs the name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageQuery {
    /// A name, an ID or the start of one. Removing an ID removes all its names.
    pub name: Option<String>,
}

/// `POST /images/pull`, which answers as [`crate::templates::Pull`] does.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PullImage {
    pub image: String,
    pub credentials: Option<Credentials>,
}

/// `POST /images/tag`; 200 with the [`Image`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TagImage {
    pub image: String,
    pub name: String,
}

/// `POST /sandboxes/{id}/commit`, which makes an image of a container's disk; 201 with the [`Image`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Commit {
    pub name: Option<String>,
    pub config: Config,
}
