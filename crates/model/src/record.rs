//! What the catalog keeps of a sandbox.

use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::{Held, SandboxRow};
use coppice_layers::LayerId;
use coppice_net::{Membership, Policy};
use coppice_protocol::api::{Container, JsonMap, StringMap};
use coppice_protocol::container::{self, Status};
use coppice_protocol::control::{self, Init};
use coppice_protocol::egress::{EgressProxy, Rules};
use coppice_protocol::networks::Endpoint;
use coppice_protocol::records::{Summary, Verdict};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::ids;
use crate::manifest::{Manifest, Portable, Version};
use crate::state::Phase;
use crate::traffic::{Tally, Traffic};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: Version,
    pub id: String,
    pub owner: String,
    pub template_id: String,
    pub template_name: Option<String>,
    pub parent: Option<String>,
    /// The turn of its parent that it was forked from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent_turn: Option<u32>,
    /// From the first to its parent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<String>,
    pub access_token: String,
    pub metadata: StringMap,
    /// The variables given at create. They win over the manifest's.
    pub env: StringMap,
    pub policy: Lifecycle,
    pub egress: Egress,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Arc<Traffic>>,
    #[serde(default, skip_serializing_if = "Tally::is_empty")]
    pub tally: Tally,
    pub ingress: Ingress,
    pub volumes: Vec<Mounted>,
    pub idempotency: Option<Idempotency>,
    pub started_at: Timestamp,
    pub end_at: Timestamp,
    pub phase: Phase,
    /// Of a running sandbox: the layers that its next capture builds on. The block daemon may
    /// have sealed further disk layers.
    pub manifest: Manifest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Arc<Checkpoint>>,
    /// The time of the checkpoint that it last came back from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovered_from: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovered_turn: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<OpenTurn>,
    /// Why its guest does not answer, or why it was lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Box<Verdict>>,
    /// The host has failed a read or a write of its disks, so what it has done since is in doubt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage_error: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<Box<Container>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub networks: Vec<Endpoint>,
    /// For the operator's hooks, like the ID of its latest start, which it has only if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extension_params: Option<JsonMap>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// In a cluster, who holds it, and the number that the catalog takes that one's writes under.
    /// It is 0 before the first.
    #[serde(skip)]
    pub node: Option<String>,
    #[serde(skip)]
    pub tenure: i64,
}

/// The turn of a sandbox's latest command.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OpenTurn {
    pub number: u32,
    pub awaits_capture: bool,
}

/// A capture of a running sandbox that is wholly in the repository.
#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<u32>,
    #[serde(flatten)]
    pub saved: Portable,
}

/// What happens to a sandbox when nobody asks.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Lifecycle {
    /// Pause at the end of its time instead of ending.
    pub auto_pause: bool,
    /// That pause keeps only the disk.
    pub auto_pause_disk_only: bool,
    /// Resume on a proxied request.
    pub auto_resume: bool,
    pub retention_seconds: Option<u64>,
    /// How often it is captured, so that it can go on elsewhere if its node fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint_seconds: Option<u32>,
    /// It is captured after each command, and those turns outlive it by this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn_seconds: Option<u32>,
    /// Its turns are checkpoints too. That needs a cluster, and a sandbox that writes no volume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub checkpoints_turns: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_output: bool,
}

impl Lifecycle {
    pub fn has_checkpoints(&self) -> bool {
        self.checkpoint_seconds.is_some() || self.checkpoints_turns
    }
}

/// What a sandbox may reach, as it was asked for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Egress {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub dns_servers: Vec<String>,
    pub internet: Option<bool>,
    #[serde(default, skip_serializing_if = "Rules::is_empty")]
    pub rules: Rules,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Box<EgressProxy>>,
}

impl Egress {
    pub fn policy(&self) -> Result<Policy> {
        let mut deny = self.deny.clone();
        deny.extend((self.internet == Some(false)).then(|| "0.0.0.0/0".to_owned()));
        Policy::parse(&self.allow, &deny, &self.dns_servers).map_err(Error::Invalid)
    }
}

/// How the proxy treats ports other than envd's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ingress {
    /// Requests need it, if there is one.
    pub traffic_token: Option<String>,
    pub mask_host: Option<String>,
    pub hides_loopback: bool,
    pub https_ports: Vec<u16>,
}

impl Ingress {
    pub fn with_new_token(&self) -> Self {
        Self { traffic_token: self.traffic_token.as_ref().map(|_| ids::token()), ..self.clone() }
    }
}

/// The volume that one of the manifest's drives came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mounted {
    pub id: String,
    pub name: String,
    pub drive: usize,
    /// Changes go back to the volume.
    pub writes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Idempotency {
    pub key: String,
    /// A digest of the request.
    pub request: String,
}

/// One node's share of a fork. Nodes of different releases exchange it.
#[derive(Serialize, Deserialize)]
pub struct ForkBatch {
    pub parent: Arc<Record>,
    pub saved: Portable,
    pub count: u32,
    pub timeout: u32,
}

impl Record {
    /// From a cluster's row, with its device state.
    pub fn from_held(Held { record, state, node, tenure, .. }: Held<Self>) -> (Self, Vec<u8>) {
        (Self { node, tenure, ..record }, state)
    }

    pub fn written_volumes(&self) -> impl Iterator<Item = &Mounted> {
        self.volumes.iter().filter(|volume| volume.writes)
    }

    /// All that it keeps from being freed.
    pub fn layers(&self) -> Vec<LayerId> {
        let earlier = self.checkpoint.iter().flat_map(|it| it.saved.manifest.kept_layers());
        self.manifest.kept_layers().into_iter().chain(earlier).collect()
    }

    pub fn row<'a>(&'a self, layers: &'a [LayerId], state: &'a [u8]) -> SandboxRow<'a, Self> {
        let Self { id, owner, template_id, .. } = self;
        SandboxRow { id, owner, template_id, layers, record: self, state }
    }

    /// As it was at its checkpoint, if it has one, with the device state of then.
    pub fn at_checkpoint(&self) -> Result<Option<(Self, Vec<u8>)>> {
        let Some(checkpoint) = &self.checkpoint else { return Ok(None) };
        let record = Self {
            phase: Phase::Hibernated { working: true },
            manifest: checkpoint.saved.manifest.clone(),
            recovered_from: Some(checkpoint.at),
            recovered_turn: checkpoint.turn,
            turn: self.turn.map(|turn| OpenTurn { awaits_capture: false, ..turn }),
            failure: None,
            ..self.clone()
        };
        Ok(Some((record, checkpoint.saved.state()?)))
    }

    /// When it needs a node even though nobody asks for it, in Unix seconds.
    pub fn due(&self) -> Option<i64> {
        self.deadline().map(jiff::Timestamp::as_second)
    }

    /// The name of its VM, if it has one.
    pub fn vm(&self) -> Option<&str> {
        if let Phase::Running { vm, .. } = &self.phase { Some(vm) } else { None }
    }

    pub fn has_vm(&self) -> bool {
        self.vm().is_some()
    }

    /// Another node may take it over, once the lease of its own has ended.
    pub fn may_fail_over(&self) -> bool {
        !self.has_vm() || self.policy.has_checkpoints()
    }

    /// When something happens to it unasked.
    pub fn deadline(&self) -> Option<Timestamp> {
        match self.phase {
            Phase::Paused { .. } => self.expires_at(),
            Phase::Hibernated { working: true } => Some(Timestamp::MIN),
            Phase::Hibernated { .. } => {
                let status = self.status().filter(|it| it.phase == container::Phase::Running);
                Some(
                    status
                        .and_then(|it| it.sleeps_until)
                        .unwrap_or(Timestamp::MAX)
                        .min(self.end_at),
                )
            }
            Phase::Running { .. } => Some(self.end_at),
        }
    }

    /// Whether a proxied request resumes it from a pause.
    pub fn resumes_by_itself(&self) -> bool {
        self.policy.auto_resume && self.manifest.memory.is_some() || self.is_stopped()
    }

    /// Of its main process, if it is a container.
    pub fn status(&self) -> Option<&Status> {
        self.container.as_ref().map(|container| &container.status)
    }

    pub fn name(&self) -> Option<&str> {
        self.container.as_ref()?.config.name.as_deref()
    }

    /// Whether it is a container that has only its disk.
    pub fn is_stopped(&self) -> bool {
        self.container.is_some() && self.is_paused() && self.manifest.memory.is_none()
    }

    /// Whether it is a container that has at most copies of its volumes, and so must not start.
    pub fn lacks_volumes(&self) -> bool {
        self.container.as_ref().is_some_and(|it| it.volumes.len() > self.volumes.len())
    }

    /// What its guest may reach, and which of its key's sandboxes may reach it. It lacks the gateway.
    pub fn network_policy(&self) -> Result<Policy> {
        let hostname = self.container.as_ref().and_then(|it| it.config.main.hostname.as_deref());
        // Docker's clients cut IDs short.
        let own = [Some(&*self.id), self.id.get(..12), self.name(), hostname];
        let membership = |Endpoint { network_id, address, aliases, .. }: &Endpoint| {
            let names = own.into_iter().flatten().chain(aliases.iter().map(String::as_str));
            let names = names.map(str::to_ascii_lowercase).collect();
            Membership { network: network_id.clone(), address: *address, names }
        };
        let mut policy = self.egress.policy()?;
        policy.networks = self.networks.iter().map(membership).collect();
        Ok(policy)
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.phase, Phase::Paused { .. })
    }

    pub fn unresponsive_since(&self) -> Option<Timestamp> {
        let Phase::Running { unresponsive_since, .. } = self.phase else { return None };
        unresponsive_since
    }

    /// Whose fault it is, if anything has gone wrong. A guest that got I/O errors is not to blame.
    pub fn verdict(&self) -> Option<Verdict> {
        let storage = |error| Verdict::machine(format!("its storage failed: {error}"));
        self.storage_error.as_ref().map(storage).or_else(|| self.failure.as_deref().cloned())
    }

    pub fn is_hibernated(&self) -> bool {
        matches!(self.phase, Phase::Hibernated { .. })
    }

    /// It was moved to disk in the middle of its work, and has flushed nothing.
    pub fn is_spilled(&self) -> bool {
        self.phase == Phase::Hibernated { working: true }
    }

    /// When a paused sandbox is deleted.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let Phase::Paused { at } = self.phase else { return None };
        at.checked_add(Duration::from_secs(self.policy.retention_seconds?)).ok()
    }

    /// What envd is told when this sandbox starts from `manifest`.
    pub fn identity(&self, manifest: &Manifest) -> Init {
        let mut init = manifest.identity(&self.id, &self.access_token);
        if let Some(Container { config, status, .. }) = self.container.as_deref() {
            let (main, status) = (config.main.clone(), status.clone());
            return Init {
                env: self.env.clone(),
                user: config.user.clone().or(Some("root".into())),
                workdir: config.workdir.clone().or(Some("/".into())),
                adds_no_user: true,
                container: Some(control::Container {
                    main,
                    status,
                    lacks_volumes: self.lacks_volumes(),
                }),
                ..init
            };
        }
        init.env.extend(self.env.clone());
        init.env.insert("E2B_SANDBOX".to_owned(), "true".to_owned());
        init.env.insert("E2B_SANDBOX_ID".to_owned(), self.id.clone());
        init.env.insert("E2B_TEMPLATE_ID".to_owned(), self.template_id.clone());
        init
    }
}

impl From<&Record> for Summary {
    fn from(record: &Record) -> Self {
        let (fault, fault_evidence) = record.verdict().map(|it| (it.fault, it.evidence)).unzip();
        Self {
            sandbox_id: record.id.clone(),
            template_id: record.template_id.clone(),
            alias: record.template_name.clone(),
            parent_sandbox_id: record.parent.clone(),
            parent_turn: record.parent_turn,
            ancestors: record.ancestors.clone(),
            image_digest: record.manifest.image_digest.clone(),
            metadata: record.metadata.clone(),
            started_at: record.started_at,
            ended_at: None,
            end_reason: None,
            end_detail: None,
            fault,
            fault_evidence,
            reward: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = include_str!("../../../tests/formats/record-1.json");

    #[test]
    fn a_stored_record_with_memory_is_read() {
        let record: Record = serde_json::from_str(STORED).unwrap();
        assert_eq!((record.is_paused(), record.manifest.layers().len()), (true, 9));
        assert_eq!(record.egress.allow, ["a.test"]);
        let memory = record.manifest.memory.unwrap();
        assert_eq!((memory.mapped, &*memory.runtime.engine_version), (1, "7.2.22"));
    }

    #[test]
    fn a_later_format_is_refused() {
        let later = STORED.replace(r#""version": 1"#, r#""version": 2"#);
        assert!(
            serde_json::from_str::<Record>(&later).unwrap_err().to_string().contains("upgrade")
        );
    }
}
