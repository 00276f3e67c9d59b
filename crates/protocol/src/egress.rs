//! The egress gateway. Secrets, headers and the proxy are E2B's, and the rest is Coppice's own.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::StringMap;

/// By a host, a `*.domain` or a range of addresses. These are stored.
pub type Rules = BTreeMap<String, Vec<Rule>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    /// Coppice's own, like `paths` and `action`. Any, if it is left out.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "some")]
    pub methods: Vec<String>,
    /// In which `*` stands for any text. Any, if it is left out.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "some")]
    pub paths: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<Action>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transform: Option<Transform>,
}

/// An empty list could mean none or any.
fn some<'de, D: serde::Deserializer<'de>>(list: D) -> Result<Vec<String>, D::Error> {
    let empty = || serde::de::Error::custom("a rule has an empty list: leave it out to mean any");
    Some(Vec::deserialize(list)?).filter(|it| !it.is_empty()).ok_or_else(empty)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Allow,
    Deny,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Transform {
    /// Set on HTTPS requests. A value may hold the placeholders of secrets.
    pub headers: StringMap,
}

/// A SOCKS5 proxy. It is stored, with its password encrypted.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EgressProxy {
    pub address: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// It is in no answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<ProxyTls>,
}

impl fmt::Debug for EgressProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EgressProxy").field("address", &self.address).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ProxyTls {
    pub enabled: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
    /// In PEM. They take the place of the node's CAs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_cert: Option<String>,
}

/// `POST /secrets`; 201.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSecret {
    pub name: String,
    pub value: String,
    pub metadata: Option<StringMap>,
    pub randomized_placeholder: Option<bool>,
}

/// `POST /secrets/{id}`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretUpdate {
    pub value: String,
    pub metadata: Option<StringMap>,
}

/// All of a secret but its value. It is stored.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Secret {
    #[serde(rename = "secretID")]
    pub secret_id: String,
    pub name: String,
    pub current_version: u32,
    pub metadata: StringMap,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
    #[schemars(with = "String")]
    pub updated_at: Timestamp,
    pub randomized_placeholder: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
}

/// Each entry of `GET /recordings`. It is stored.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Recording {
    pub name: String,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
    /// The date whose packages it has, if it was made with one.
    #[schemars(with = "Option<String>")]
    pub as_of: Option<Timestamp>,
    /// How many different requests it has.
    #[serde(default)]
    pub requests: u64,
    /// False while it is imported, and after an import that was cut short.
    pub complete: bool,
}

/// Each entry of `GET /recordings/{name}/requests`: one answer to one request.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RecordedAnswer {
    pub method: String,
    pub url: String,
    pub status: u16,
    pub bytes: u64,
    /// Of its body.
    pub sha256: String,
}

/// A request that passed the gateway, or with the method `CONNECT` a connection that is not HTTP.
/// It is stored.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Exchange {
    pub method: String,
    /// Without credentials.
    pub url: String,
    /// Absent if the guest left before there was an answer, and for what is not HTTP.
    pub status: Option<u16>,
    /// Of the answer's body, as far as the guest took it.
    pub bytes: u64,
    pub outcome: Outcome,
    /// Why it was refused, or failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Live,
    /// A package file that was fetched for an earlier request.
    Cached,
    Replayed,
    Refused,
    /// The upstream server or the node could not give a whole answer.
    Failed,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.method, self.url, self.outcome)?;
        match (&self.reason, self.status) {
            (Some(reason), _) => write!(f, ": {reason}"),
            (None, Some(status)) => write!(f, ", {status}, {} bytes", self.bytes),
            (None, None) => Ok(()),
        }
    }
}
