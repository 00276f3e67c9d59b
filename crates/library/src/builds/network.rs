//! What a build's VMs may reach, and through which gateway.

use std::sync::Arc;

use coppice_egress::Client;
use coppice_model::traffic::Traffic;
use coppice_model::{Egress, Result};
use coppice_net::Policy;
use coppice_protocol::control::Trust;
use coppice_protocol::records::Event;
use serde_json::{Value, json};

use super::Builds;
use super::job::Job;

#[derive(Clone, Default)]
pub(crate) struct Network {
    pub(crate) policy: Policy,
    /// It is in force only while a command runs, so that no layer has the gateway's CA.
    pub(crate) trust: Option<Trust>,
    /// What the result of a command depends on, beside the command.
    pub(super) key: Option<Value>,
}

impl Network {
    pub(super) async fn of(
        builds: &Builds,
        job: &Arc<Job>,
        traffic: &Arc<Traffic>,
    ) -> Result<Self> {
        let (gateways, egress, log) = (&builds.gateways, Egress::default(), job.clone());
        gateways.prepare(&job.owner, traffic).await?;
        let trust = gateways.trust(&egress, traffic).await?;
        let report = Box::new(move |event| {
            if let Event::Request(exchange) = event
                && exchange.reason.is_some()
            {
                log.output(format!("\n{exchange}\n").as_bytes());
            }
        });
        let (owner, id, tally) = (job.owner.clone(), job.id.clone(), Default::default());
        let mut policy = Policy::default();
        policy.gateway = gateways.gateway(Client {
            owner,
            id,
            egress,
            traffic: traffic.clone(),
            tally,
            report,
        })?;
        // A step from the cache would add nothing to a recording, unless it ran for this very one.
        let recording = match traffic.recording() {
            Some(name) => Some(gateways.recordings.info(&job.owner, name).await?.created_at),
            None => None,
        };
        Ok(Self { key: trust.is_some().then(|| json!([traffic, recording])), policy, trust })
    }
}
