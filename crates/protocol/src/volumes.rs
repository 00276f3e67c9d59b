//! The routes that make, list and remove volumes. envd answers those for their content.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::StringMap;

/// `POST /volumes`; 201 with a [`Volume`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVolume {
    pub name: String,
    /// Coppice's own: how much it can hold.
    #[serde(rename = "sizeMB")]
    pub size_mb: Option<u64>,
    /// Coppice's own.
    #[serde(default, skip_serializing_if = "StringMap::is_empty")]
    pub metadata: StringMap,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Volume {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub name: String,
    /// Left out of listings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(default, skip_serializing_if = "StringMap::is_empty")]
    pub metadata: StringMap,
}
