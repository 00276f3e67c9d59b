//! Coppice's own routes for API keys. Only the node's own key may use them.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `POST /keys`; 201 with a [`Key`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewKey {
    pub name: String,
    /// How many of its sandboxes may run at once.
    pub max_sandboxes: Option<u32>,
}

/// Also each entry of `GET /keys`. `DELETE /keys/{name}` revokes one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub name: String,
    pub max_sandboxes: Option<u32>,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
    /// The secret, given only once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

/// `GET /node/metrics-key`: the key that can read `/metrics`, and nothing else.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MetricsKey {
    pub key: String,
}
