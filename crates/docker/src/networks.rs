//! Networks. Docker's own `bridge` and `none` are only a way out to the internet and the lack of one.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use coppice_protocol::api::{JsonMap, Network, StringMap};
use coppice_protocol::networks::{Endpoint, Join, NewNetwork, PrivateNetwork, SetNetworks, router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Engine;
use crate::container::Container;
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::wire::{Given, Params, Shared, refuse_rest};

const BRIDGE: &str = "bridge";
const NONE: &str = "none";
/// In a network's metadata: it gives its members no way out.
const INTERNAL_KEY: &str = "coppice.internal";
const PROJECT_KEY: &str = "com.docker.compose.project";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct EndpointConfig {
    aliases: Vec<String>,
    #[serde(rename = "IPAMConfig")]
    addresses: JsonMap,
    #[serde(flatten)]
    rest: JsonMap,
}

impl EndpointConfig {
    fn join(mut self, name: &str) -> Result<Join> {
        let asked = self.addresses.remove("IPv4Address").filter(|address| address != "");
        let bad = |_| Error::invalid(format!("invalid IPv4Address for the network {name}"));
        let address = asked.map(serde_json::from_value).transpose().map_err(bad)?;
        // Compose repeats the address here.
        self.rest.remove("IPAddress");
        refuse_rest("an endpoint's IPAMConfig.", &self.addresses)?;
        refuse_rest("an endpoint's ", &self.rest)?;
        Ok(Join { name: name.into(), aliases: self.aliases, address })
    }
}

/// For an inspect, by name.
pub(crate) fn endpoints(container: &Container) -> BTreeMap<String, Value> {
    let view = |it: &Endpoint| {
        let endpoint = json!({
            "NetworkID": it.network_id,
            "Aliases": it.aliases,
            "IPAddress": it.address.addr(),
            "IPPrefixLen": it.address.prefix_len(),
            "Gateway": router(it.address),
        });
        (it.name.clone(), endpoint)
    };
    let own = match container.info.allow_internet_access {
        Some(true) => Some(BRIDGE),
        _ => container.info.networks.is_empty().then_some(NONE),
    };
    let own = own.map(|name| (name.into(), json!({"NetworkID": name, "IPAddress": ""})));
    container.info.networks.iter().map(view).chain(own).collect()
}

impl Engine {
    /// The private networks of a new container, and its `allow_internet_access`.
    pub(crate) async fn networks_for(
        &self,
        mode: &str,
        mut endpoints: BTreeMap<String, EndpointConfig>,
    ) -> Result<(Vec<Join>, Option<bool>)> {
        let first = endpoints.remove(mode).unwrap_or_default();
        let (mut joins, mut is_on_bridge) = (Vec::new(), false);
        for (name, endpoint) in [(mode.to_owned(), first)].into_iter().chain(endpoints) {
            let join = endpoint.join(&name)?;
            match &*name {
                "host" => {
                    return Err(Error::refused(
                        "the host's network",
                        "each container is a microVM; publish its ports",
                    ));
                }
                _ if name.starts_with("container:") => {
                    return Err(Error::refused(
                        "sharing another container's network",
                        "join one network with both",
                    ));
                }
                "" | "default" | BRIDGE | NONE
                    if !join.aliases.is_empty() || join.address.is_some() =>
                {
                    return Err(Error::invalid(
                        "aliases and addresses are supported only in user-defined networks",
                    ));
                }
                "" | "default" | BRIDGE => is_on_bridge = mode != NONE,
                NONE => {}
                _ => joins.push(join),
            }
        }
        self.way_out(&joins, is_on_bridge).await.map(|internet| (joins, internet))
    }

    /// `allow_internet_access` is true on the bridge, and absent if only other networks give a way out.
    async fn way_out(&self, joins: &[Join], is_on_bridge: bool) -> Result<Option<bool>> {
        for join in joins.iter().filter(|_| !is_on_bridge) {
            if !self.client.network(&join.name).await?.metadata.contains_key(INTERNAL_KEY) {
                return Ok(None);
            }
        }
        Ok(Some(is_on_bridge))
    }

    /// Adds a container to a network, or with no endpoint takes it out.
    async fn rewire(
        &self,
        network: &str,
        container: &str,
        endpoint: Option<EndpointConfig>,
    ) -> Result<()> {
        let (container, is_joining) = (self.find(container).await?, endpoint.is_some());
        let mut is_on_bridge = container.info.allow_internet_access == Some(true);
        let mut joins: Vec<_> = container.info.networks.iter().map(Endpoint::to_join).collect();
        let was_in = if network == BRIDGE {
            std::mem::replace(&mut is_on_bridge, is_joining)
        } else {
            let id = self.client.network(network).await?.network_id;
            let was_in = joins.extract_if(.., |join| join.name == id).count() > 0;
            joins.extend(endpoint.map(|it| it.join(&id)).transpose()?);
            was_in
        };
        if was_in == is_joining {
            let state = if was_in { "already" } else { "not" };
            return Err(Error::new(
                403,
                format!("container {} is {state} connected to network {network}", container.name()),
            ));
        }
        let allow_internet_access = self.way_out(&joins, is_on_bridge).await?;
        self.client.set_networks(container.id(), &SetNetworks { networks: joins }).await?;
        if allow_internet_access != container.info.allow_internet_access {
            let Network { allow_out, deny_out, dns_servers, rules, egress_proxy, .. } =
                container.info.network.clone();
            if rules.is_some() || egress_proxy.is_some() {
                let why = "its network rules or its proxy would be lost";
                return Err(Error::refused("a change to this container's way out", why));
            }
            let policy = Network {
                allow_out,
                deny_out,
                dns_servers,
                allow_internet_access,
                ..Network::default()
            };
            self.client.set_egress(container.id(), &policy).await?;
        }
        self.events.emit_named(
            "network",
            if is_joining { "connect" } else { "disconnect" },
            network,
            network,
        );
        Ok(())
    }
}

fn view(network: &PrivateNetwork) -> Value {
    let mut labels = network.metadata.clone();
    json!({
        "Id": network.network_id,
        "Name": network.name,
        "Created": network.created_at,
        "Scope": "local",
        "Driver": BRIDGE,
        "EnableIPv6": false,
        "Internal": labels.remove(INTERNAL_KEY).is_some(),
        "Attachable": true,
        "IPAM": {"Driver": "default", "Config": [{"Subnet": network.subnet, "Gateway": router(network.subnet)}]},
        "Options": {},
        "Labels": labels,
        "Containers": {},
    })
}

fn built_in(name: &str) -> Value {
    let driver = if name == NONE { "null" } else { name };
    json!({"Id": name, "Name": name, "Scope": "local", "Driver": driver, "Labels": {}, "Options": {}, "Containers": {}, "IPAM": {"Config": []}})
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Create {
    name: String,
    internal: bool,
    labels: StringMap,
    #[serde(rename = "IPAM")]
    addresses: Addresses,
    #[serde(flatten)]
    rest: JsonMap,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Addresses {
    config: Vec<JsonMap>,
    #[serde(flatten)]
    rest: JsonMap,
}

pub(crate) async fn create(
    State(engine): Shared,
    Given(request): Given<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let Create { name, internal, mut labels, mut addresses, mut rest } = request;
    if [BRIDGE, NONE, "host", "default"].contains(&&*name) {
        return Err(Error::new(
            403,
            format!("{name} is a pre-defined network and cannot be created"),
        ));
    }
    // Every network is all of these.
    let usual = [
        ("Driver", json!(BRIDGE)),
        ("Scope", json!("local")),
        ("CheckDuplicate", json!(true)),
        ("Attachable", json!(true)),
        ("EnableIPv4", json!(true)),
    ];
    rest.retain(|field, value| !usual.iter().any(|(name, usual)| name == field && usual == value));
    refuse_rest("a network's ", &rest)?;
    addresses.rest.retain(|field, value| field != "Driver" || value != "default");
    refuse_rest("a network's IPAM.", &addresses.rest)?;
    let mut range = addresses.config.pop().unwrap_or_default();
    let subnet = range.remove("Subnet").and_then(|it| crate::config::given(it.as_str()?));
    let first = subnet.as_ref().and_then(|it| it.parse().ok()).map(router);
    range.retain(|field, value| field != "Gateway" || *value != json!(first));
    refuse_rest("a network's IPAM.Config.", &range)?;
    if !addresses.config.is_empty() {
        return Err(Error::refused("a network with several subnets", ""));
    }
    let group = Some(
        labels
            .get(PROJECT_KEY)
            .unwrap_or(&engine.options.group)
            .replace(|c: char| !c.is_ascii_alphanumeric(), "-"),
    );
    labels.extend(internal.then(|| (INTERNAL_KEY.into(), "true".into())));
    let made = engine
        .client
        .create_network(&NewNetwork { name, subnet, group, metadata: Some(labels) })
        .await?;
    engine.events.emit_named("network", "create", &made.network_id, &made.name);
    Ok((StatusCode::CREATED, Json(json!({"Id": made.network_id, "Warning": ""}))))
}

pub(crate) async fn list(State(engine): Shared, params: Params) -> Result<Json<Vec<Value>>> {
    let filters = Filters::parse(&params, &["name", "id", "driver", "type", "scope"])?;
    let (networks, none) = (engine.client.networks().await?, StringMap::new());
    let own = [BRIDGE, NONE].map(|name| (built_in(name), &none, "builtin"));
    let is_wanted = |(view, labels, kind): &(Value, &StringMap, &str)| {
        let text = |field: &str| view[field].as_str().unwrap_or_default();
        filters.allows_labels(labels)
            && filters.allows_name(text("Name"))
            && filters.any("id", |id| text("Id").starts_with(id))
            && filters.any("driver", |driver| text("Driver") == driver)
            && filters.any("scope", |scope| scope == "local")
            && filters.any("type", |wanted| wanted == *kind)
    };
    let all = own.into_iter().chain(networks.iter().map(|it| (view(it), &it.metadata, "custom")));
    Ok(Json(all.filter(is_wanted).map(|(view, ..)| view).collect()))
}

pub(crate) async fn inspect(
    State(engine): Shared,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    if [BRIDGE, NONE].contains(&&*name) {
        return Ok(Json(built_in(&name)));
    }
    let network = engine.client.network(&name).await?;
    let mut view = view(&network);
    for container in
        engine.containers(StringMap::new()).await?.iter().filter(|it| it.status.is_alive())
    {
        if let Some(endpoint) =
            container.info.networks.iter().find(|it| it.network_id == network.network_id)
        {
            view["Containers"][container.id()] =
                json!({"Name": container.name(), "IPv4Address": endpoint.address});
        }
    }
    Ok(Json(view))
}

pub(crate) async fn remove(State(engine): Shared, Path(name): Path<String>) -> Result<StatusCode> {
    engine.client.remove_network(&name).await?;
    engine.events.emit_named("network", "destroy", &name, &name);
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn prune(State(engine): Shared, params: Params) -> Result<Json<Value>> {
    let (filters, mut removed) = (Filters::parse(&params, &["until"])?, Vec::new());
    for network in engine
        .client
        .networks()
        .await?
        .into_iter()
        .filter(|it| filters.allows_pruning(&it.metadata, it.created_at))
    {
        match engine.client.remove_network(&network.network_id).await {
            Err(error) if error.status() == Some(409) => {}
            result => removed.push(result.map(|()| network.name)?),
        }
    }
    Ok(Json(json!({"NetworksDeleted": removed})))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Connect {
    container: String,
    endpoint_config: EndpointConfig,
}

pub(crate) async fn connect(
    State(engine): Shared,
    Path(name): Path<String>,
    Given(request): Given<Connect>,
) -> Result<()> {
    engine.rewire(&name, &request.container, Some(request.endpoint_config)).await
}

pub(crate) async fn disconnect(
    State(engine): Shared,
    Path(name): Path<String>,
    Given(request): Given<Connect>,
) -> Result<()> {
    engine.rewire(&name, &request.container, None).await
}
