//! The routes for images and for a node's storage. All of this is Coppice's own.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::templates::Credentials;

/// `POST /images/convert`. The answer is a [`Converted`], once the image is in the repository.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Convert {
    pub image: String,
    pub credentials: Option<Credentials>,
    /// Ask the registry even if the image is known, since its tag may have moved.
    #[serde(default)]
    pub refresh: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Converted {
    pub image: String,
    pub layers: usize,
    /// There was nothing to do.
    pub was_known: bool,
}

/// `POST /images/push`, with either `template` or `image`. The answer is a [`Pushed`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Push {
    /// A template or a snapshot.
    pub template: Option<String>,
    pub image: Option<String>,
    pub image_credentials: Option<Credentials>,
    pub target: String,
    pub credentials: Option<Credentials>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Pushed {
    /// By digest.
    pub image: String,
}

/// `POST /node/gc`. The answer is a [`Collected`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Collect {
    /// How long cached steps and images must have been unused, if not the node's cache time.
    pub unused_seconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Collected {
    /// Files on the node, and their space.
    pub layers: u64,
    pub bytes: u64,
    /// In the repository.
    pub objects: u64,
}

/// `GET /node/storage`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeStorage {
    pub local_bytes: Local,
    pub cache: Cache,
    /// Absent if the data folder is the repository.
    pub repository: Option<Repository>,
    pub registries: Registries,
}

/// The data folder. A shared layer counts once, under the first of these that uses it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Local {
    /// Snapshots too.
    pub templates: u64,
    /// Converted and booted images, and build steps.
    pub images: u64,
    pub volumes: u64,
    pub sandboxes: u64,
    /// Layers of work under way, and those about to be freed.
    pub unrecorded: u64,
    /// What running sandboxes have written since their last capture.
    pub writable: u64,
    pub uploads: u64,
    pub catalog: u64,
    pub assets: u64,
}

/// The part of the layers that can be evicted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cache {
    pub bytes: u64,
    pub limit_bytes: u64,
    /// Since the node started.
    pub fetched_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Repository {
    pub location: String,
    pub layers: u64,
    /// Before compression, and after.
    pub layer_bytes: u64,
    pub stored_bytes: u64,
    pub unsent_layers: u64,
    pub unsent_bytes: u64,
    /// Why uploads are failing, if they are.
    pub error: Option<String>,
}

/// The layers that are read from registries.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Registries {
    pub layers: u64,
    pub bytes: u64,
}
