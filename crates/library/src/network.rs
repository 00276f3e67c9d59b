//! What the VMs of a build or a template's boot may reach, and through which gateway.

use std::sync::Arc;

use coppice_egress::{Client, Gateways};
use coppice_model::traffic::Traffic;
use coppice_model::{Egress, Result, ids};
use coppice_net::Policy;
use coppice_protocol::control::Trust;
use coppice_protocol::records::Event;
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub(crate) struct Network {
    pub(crate) policy: Policy,
    /// It is in force only while a command runs, so that no layer has the gateway's CA.
    pub(crate) trust: Option<Trust>,
    /// What the result of a command depends on, beside the command.
    pub(crate) key: Option<Value>,
}

impl Network {
    /// `log` is told of each request that is refused or fails.
    pub(crate) async fn of(
        gateways: &Arc<Gateways>,
        owner: &str,
        traffic: &Arc<Traffic>,
        log: impl Fn(&[u8]) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (egress, id, tally) = (Egress::default(), ids::id(), Default::default());
        gateways.prepare(owner, traffic).await?;
        let trust = gateways.trust(&egress, traffic).await?;
        let report = Box::new(move |event| {
            if let Event::Request(exchange) = event
                && exchange.reason.is_some()
            {
                log(format!("\n{exchange}\n").as_bytes());
            }
        });
        let mut policy = Policy::default();
        policy.gateway = gateways.gateway(Client {
            owner: owner.into(),
            id,
            egress,
            traffic: traffic.clone(),
            tally,
            report,
        })?;
        // A step from the cache would add nothing to a recording, unless it ran for this very one.
        let recording = match traffic.recording() {
            Some(name) => Some(gateways.recordings.info(owner, name).await?.created_at),
            None => None,
        };
        Ok(Self { key: trust.is_some().then(|| json!([traffic, recording])), policy, trust })
    }
}
