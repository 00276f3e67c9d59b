//! Private networks between the sandboxes of one key. All of this is Coppice's own.

use std::net::Ipv4Addr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::StringMap;

/// `POST /networks`; 201 with a [`PrivateNetwork`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewNetwork {
    pub name: String,
    /// Such as `10.5.0.0/24`. The node chooses one if this is absent.
    pub subnet: Option<String>,
    /// In a cluster, the networks of one group are on one node, so a sandbox can join several.
    pub group: Option<String>,
    pub metadata: Option<StringMap>,
}

/// Also each entry of `GET /networks`. It is stored.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PrivateNetwork {
    #[serde(rename = "networkID")]
    pub network_id: String,
    pub name: String,
    #[schemars(with = "String")]
    pub subnet: ipnet::Ipv4Net,
    pub group: String,
    pub metadata: StringMap,
    #[schemars(with = "String")]
    pub created_at: Timestamp,
}

/// An entry of a create's `networks`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Join {
    /// The network's name or ID.
    pub name: String,
    /// Names by which the other members find the sandbox, besides its ID.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The node chooses one if this is absent.
    pub address: Option<Ipv4Addr>,
}

/// `PUT /sandboxes/{id}/networks`, which replaces those that it has joined; 204.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetNetworks {
    pub networks: Vec<Join>,
}

/// A sandbox's place in a network. It is stored.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    #[serde(rename = "networkID")]
    pub network_id: String,
    pub name: String,
    pub group: String,
    /// With the length of the subnet's prefix.
    #[schemars(with = "String")]
    pub address: ipnet::Ipv4Net,
    pub aliases: Vec<String>,
}

impl Endpoint {
    /// What asks for this very place.
    pub fn to_join(&self) -> Join {
        let (name, aliases) = (self.network_id.clone(), self.aliases.clone());
        Join { name, aliases, address: Some(self.address.addr()) }
    }
}

/// The address of a subnet that no member gets: the first.
pub fn router(subnet: ipnet::Ipv4Net) -> Ipv4Addr {
    Ipv4Addr::from_bits(subnet.network().to_bits().saturating_add(1))
}
