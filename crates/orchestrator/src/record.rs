//! What the catalog keeps of a sandbox.

use std::time::Duration;

use coppice_protocol::api::StringMap;
use coppice_protocol::control::Init;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::manifest::{Manifest, Version};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub(crate) version: Version,
    pub id: String,
    pub owner: String,
    pub template_id: String,
    pub template_name: Option<String>,
    pub parent: Option<String>,
    pub access_token: String,
    pub metadata: StringMap,
    /// The variables given at create. They win over the manifest's.
    pub env: StringMap,
    pub policy: Policy,
    pub started_at: Timestamp,
    pub end_at: Timestamp,
    pub phase: Phase,
    /// Of a running sandbox: the layers that its next capture builds on. The block daemon may
    /// have sealed further disk layers.
    pub manifest: Manifest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// `vm` names the VMM, its disk and its memory view.
    Running {
        vm: String,
    },
    Paused {
        at: Timestamp,
    },
}

/// What happens to a sandbox when nobody asks.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    /// Pause at the end of its time instead of ending.
    pub auto_pause: bool,
    /// That pause keeps only the disk.
    pub auto_pause_disk_only: bool,
    /// Resume on a proxied request.
    pub auto_resume: bool,
    pub retention_seconds: Option<u64>,
}

impl Record {
    pub fn is_paused(&self) -> bool {
        matches!(self.phase, Phase::Paused { .. })
    }

    /// When a paused sandbox is deleted.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let Phase::Paused { at } = self.phase else { return None };
        at.checked_add(Duration::from_secs(self.policy.retention_seconds?)).ok()
    }

    /// What envd is told when this sandbox starts from `manifest`.
    pub(crate) fn identity(&self, manifest: &Manifest) -> Init {
        let mut init = crate::guest::identity(&self.id, &self.access_token, manifest);
        init.env.extend(self.env.clone());
        init.env.insert("E2B_SANDBOX".to_owned(), "true".to_owned());
        init.env.insert("E2B_SANDBOX_ID".to_owned(), self.id.clone());
        init.env.insert("E2B_TEMPLATE_ID".to_owned(), self.template_id.clone());
        init
    }
}

/// The time, in the microseconds that Python's clients can echo back.
pub(crate) fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now)
}

pub(crate) fn after(seconds: u32) -> Timestamp {
    now().checked_add(Duration::from_secs(seconds.into())).unwrap_or(Timestamp::MAX)
}
