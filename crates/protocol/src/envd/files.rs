//! The plain `/files` routes, and the signature that lets a URL stand in for the token.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// `GET` downloads and `POST` uploads.
pub const ROUTE: &str = "/files";
/// `POST` a [`Compose`]; the answer is one [`Written`].
pub const COMPOSE_ROUTE: &str = "/files/compose";

/// The query of [`ROUTE`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub path: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub username: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
    /// Unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature_expiration: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
}

impl Query {
    /// The signature that `token` gives this query. Compare it in constant time.
    pub fn sign(&self, operation: Operation, token: &str) -> String {
        let operation = match operation {
            Operation::Read => "read",
            Operation::Write => "write",
        };
        let mut text = format!("{}:{operation}:{}:{token}", self.path, self.username);
        if let Some(expiration) = self.signature_expiration {
            text += &format!(":{expiration}");
        }
        format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(text)))
    }
}

/// A file that an upload wrote. The answer is an array of these.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    pub name: String,
    pub path: String,
    /// Always `file`.
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

/// Joins files into one, and removes them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compose {
    pub source_paths: Vec<String>,
    pub destination: String,
    #[serde(default)]
    pub username: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_is_the_one_the_sdks_make() {
        let query = Query { path: "a".into(), ..Query::default() };
        let signature = query.sign(Operation::Read, "tok");
        assert_eq!(signature, "v1_54rCkEfEkZrpUtVWRlqL2nxBx/LpQ6ChNKYkiNC4s3g");
        let expiring = Query { signature_expiration: Some(1), ..query };
        assert_ne!(expiring.sign(Operation::Read, "tok"), signature);
    }
}
