//! What a node remembers of a sandbox. Metrics and logs are E2B's, and the rest is Coppice's own.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::StringMap;
use crate::diff::Change;
use crate::egress::Exchange;

/// These are stored, so a variant or field may be added but not changed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Event {
    Created,
    Paused,
    Resumed,
    /// Its VM was ended while it was idle. It still counts as running.
    Hibernated,
    Woken,
    /// For a snapshot or a fork.
    Captured,
    RolledBack,
    /// Another node of its cluster holds it from here on.
    Moved {
        node: String,
    },
    /// Its node failed, and it went back to the checkpoint of that time.
    Recovered {
        #[schemars(with = "String")]
        checkpoint_at: Timestamp,
        /// The turn that the checkpoint is, if it is one.
        #[serde(default)]
        turn: Option<u32>,
    },
    Ended {
        reason: EndReason,
        detail: Option<String>,
    },
    CommandStarted {
        pid: u32,
        command: String,
        user: String,
    },
    CommandEnded {
        pid: u32,
        exit_code: i32,
        status: String,
        duration_ms: u64,
        timed_out: bool,
    },
    /// What the node saw of a command as it passed it on.
    Transcript {
        pid: u32,
        turn: Option<u32>,
        output: Option<Output>,
    },
    TurnSkipped {
        turn: u32,
        detail: String,
    },
    /// The host failed to read or write one of its disks.
    StorageFailed {
        detail: String,
    },
    OomKill {
        count: u32,
    },
    DiskFull,
    /// Its writes had to wait, because the host's disk was nearly full.
    HostDiskFull,
    Refused {
        target: String,
    },
    /// What the egress gateway did with a request.
    Request(Exchange),
    Stalled {
        ms: u64,
    },
    /// Its VM ended or did not start, and the sandbox outlived that.
    VmFailed {
        detail: String,
    },
    /// Its envd has stopped answering.
    Unresponsive,
    Responsive,
    /// The guest did not write out its files before a capture, so a boot of that may lack some.
    Unflushed {
        detail: String,
    },
    /// Later events of this kind were not kept.
    Truncated,
}

impl Event {
    /// Its line in the sandbox's log.
    pub fn describe(&self) -> (Level, String) {
        match self {
            Self::Created => (Level::Info, "created".into()),
            Self::Paused => (Level::Info, "paused".into()),
            Self::Resumed => (Level::Info, "resumed".into()),
            Self::Hibernated => (Level::Debug, "hibernated".into()),
            Self::Woken => (Level::Debug, "woken".into()),
            Self::Captured => (Level::Info, "captured, for a snapshot or a fork".into()),
            Self::RolledBack => (Level::Info, "rolled back".into()),
            Self::Moved { node } => (Level::Info, format!("moved to the node {node}")),
            Self::Recovered { turn: Some(turn), .. } => {
                (Level::Warn, format!("its node failed: back at its turn {turn}"))
            }
            Self::Recovered { checkpoint_at, .. } => {
                (Level::Warn, format!("its node failed: back at its checkpoint of {checkpoint_at}"))
            }
            Self::Ended { reason: EndReason::Killed, .. } => (Level::Info, "killed".into()),
            Self::Ended { reason: EndReason::Expired, .. } => (Level::Warn, "expired".into()),
            Self::Ended { detail, .. } => {
                (Level::Error, format!("lost: {}", detail.as_deref().unwrap_or_default()))
            }
            Self::CommandStarted { pid, command, user } => {
                (Level::Info, format!("[{pid}] {user}$ {command}"))
            }
            Self::CommandEnded { pid, status, duration_ms, timed_out, .. } => {
                let late = if *timed_out { ", at its time limit" } else { "" };
                (Level::Info, format!("[{pid}] {status} after {duration_ms} ms{late}"))
            }
            Self::Transcript { pid, turn: Some(turn), .. } => {
                (Level::Debug, format!("[{pid}] is turn {turn}"))
            }
            Self::Transcript { pid, .. } => (Level::Debug, format!("[{pid}] has its output kept")),
            Self::TurnSkipped { turn, detail } => {
                (Level::Warn, format!("turn {turn} was not captured: {detail}"))
            }
            Self::StorageFailed { detail } => {
                (Level::Error, format!("its storage failed: {detail}"))
            }
            Self::OomKill { count } => {
                (Level::Warn, format!("the guest ran out of memory; processes killed: {count}"))
            }
            Self::DiskFull => (Level::Warn, "the guest's disk is full".into()),
            Self::HostDiskFull => {
                (Level::Warn, "its writes wait, since the host's disk is nearly full".into())
            }
            Self::Refused { target } => (Level::Warn, format!("refused {target}")),
            Self::Request(exchange) => (
                if exchange.reason.is_some() { Level::Warn } else { Level::Debug },
                exchange.to_string(),
            ),
            Self::Stalled { ms } => (Level::Debug, format!("the host kept it waiting for {ms} ms")),
            Self::VmFailed { detail } => (Level::Error, format!("its VM failed: {detail}")),
            Self::Unresponsive => (Level::Error, "envd does not answer".into()),
            Self::Responsive => (Level::Info, "envd answers again".into()),
            Self::Unflushed { detail } => {
                (Level::Warn, format!("a boot of its saved disk may lack files: {detail}"))
            }
            Self::Truncated => {
                (Level::Warn, "there are too many commands, requests or refusals to keep".into())
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, PartialOrd)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Killed,
    Expired,
    /// It was a container that is removed when its main process ends.
    Exited,
    /// Its VM ended unasked. The summary's `fault` says who caused that.
    Lost,
}

/// Who caused a sandbox to end badly, or to stop answering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Fault {
    Guest,
    Machine,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Guest { "guest" } else { "machine" })
    }
}

/// A fault, and what the host saw of it. Nothing that a guest says goes into either.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub fault: Fault,
    pub evidence: String,
}

impl Verdict {
    pub fn guest(evidence: impl Into<String>) -> Self {
        Self { fault: Fault::Guest, evidence: evidence.into() }
    }

    pub fn machine(evidence: impl Into<String>) -> Self {
        Self { fault: Fault::Machine, evidence: evidence.into() }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fault: {} ({})", self.fault, self.evidence)
    }
}

/// Each entry of `GET /records`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub alias: Option<String>,
    #[serde(rename = "parentSandboxID")]
    pub parent_sandbox_id: Option<String>,
    /// The turn of its parent that it was forked from.
    #[serde(default)]
    pub parent_turn: Option<u32>,
    /// The sandboxes that it stems from by forks, from the first to its parent.
    #[serde(default)]
    pub ancestors: Vec<String>,
    /// Of the image's manifest, if it came from a registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_digest: Option<String>,
    pub metadata: StringMap,
    #[schemars(with = "String")]
    pub started_at: Timestamp,
    #[schemars(with = "Option<String>")]
    pub ended_at: Option<Timestamp>,
    pub end_reason: Option<EndReason>,
    pub end_detail: Option<String>,
    #[serde(default)]
    pub fault: Option<Fault>,
    /// What the host saw, that the fault rests on.
    #[serde(default)]
    pub fault_evidence: Option<String>,
    #[serde(default)]
    pub reward: Option<f64>,
}

impl Summary {
    pub fn verdict(&self) -> Option<Verdict> {
        Some(Verdict { fault: self.fault?, evidence: self.fault_evidence.clone()? })
    }
}

/// Which records `GET /records` and `GET /records/export` give.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RecordQuery {
    pub metadata: Option<String>,
    /// Those that started then or later.
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    /// Those that started before then.
    #[schemars(with = "Option<String>")]
    pub until: Option<Timestamp>,
    /// `guest`, `machine` or `none`, or several with commas between them.
    pub fault: Option<String>,
    /// Likewise: reasons, and `none` for those that have not ended.
    pub end_reason: Option<String>,
    /// A sandbox that is no fork, with all that stem from it.
    pub family: Option<String>,
    pub limit: Option<u16>,
    pub next_token: Option<String>,
}

/// `PUT /sandboxes/{id}/reward`; 204.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetReward {
    /// Null takes it away.
    #[serde(deserialize_with = "Option::deserialize")]
    pub reward: Option<f64>,
}

/// Each entry of `GET /runs`: the sandboxes that have one value of a label.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub value: String,
    pub sandboxes: u64,
    /// How many have each, with `none` for those that have not ended.
    pub end_reasons: BTreeMap<String, u64>,
    /// Likewise.
    pub faults: BTreeMap<String, u64>,
    /// How many have a reward and no fault of the machine. The mean is of those.
    pub rewarded: u64,
    pub mean_reward: Option<f64>,
    #[schemars(with = "String")]
    pub last_started_at: Timestamp,
}

/// Each entry of `GET /sandboxes/{id}/turns`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    pub turn: u32,
    #[schemars(with = "String")]
    pub captured_at: Timestamp,
    /// What it added to the turn before it.
    pub stored_bytes: u64,
    /// Absent while its sandbox lives.
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<Timestamp>,
}

/// `GET /sandboxes/{id}/changes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangesQuery {
    /// What to compare with, if not what it started from.
    pub from: Option<String>,
    /// As it was at this turn.
    pub turn: Option<u32>,
    /// Only these, written as in `coppice.carry`.
    pub paths: Option<String>,
    /// Gives the added and modified files as a tar, in place of the list.
    #[serde(default)]
    pub tar: bool,
}

/// Each entry of its answer.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ChangedPath {
    /// A byte that is not UTF-8 is written as `\xNN`.
    pub path: String,
    pub change: Change,
}

/// `GET /sandboxes/{id}/record`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    #[serde(flatten)]
    pub summary: Summary,
    pub commands: Vec<Command>,
    pub oom_kills: u64,
    pub disk_full: bool,
    /// Whether its writes had to wait, because the host's disk was nearly full.
    pub host_disk_full: bool,
    /// How often each target was refused.
    pub refused: BTreeMap<String, u64>,
    /// What passed its egress gateway, in the order in which the answers ended.
    #[serde(default)]
    pub requests: Vec<Requested>,
    /// How long it waited for the host's CPUs or disk, or stood still for a capture.
    pub stalled_ms: u64,
    /// Whether its envd had stopped answering, at the end or now.
    pub unresponsive: bool,
    /// Whether there were more commands, requests or refusals than are kept.
    pub truncated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Requested {
    /// When its answer ended.
    #[schemars(with = "String")]
    pub at: Timestamp,
    #[serde(flatten)]
    pub exchange: Exchange,
}

/// Its result is absent if it had not ended when the sandbox did.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Command {
    pub pid: u32,
    pub command: String,
    pub user: String,
    #[schemars(with = "String")]
    pub started_at: Timestamp,
    pub duration_ms: Option<u64>,
    /// -1 after a signal.
    pub exit_code: Option<i32>,
    pub status: Option<String>,
    pub timed_out: bool,
    /// The turn that has the state after it, if its sandbox keeps turns.
    pub turn: Option<u32>,
    /// Absent unless its sandbox keeps output.
    pub output: Option<Output>,
}

/// The beginning and the end of what a command printed. A terminal's output is in `stdout`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Output {
    pub stdout: String,
    pub stderr: String,
    /// How much was left out between the two.
    pub omitted_bytes: u64,
}

/// The body of a webhook.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Notice {
    /// The same in each attempt.
    pub id: String,
    #[schemars(with = "String")]
    pub timestamp: Timestamp,
    #[serde(flatten)]
    pub event: Event,
    pub owner: String,
    pub sandbox: Summary,
}

/// `GET /v2/sandboxes/{id}/logs`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Logs {
    pub logs: Vec<LogEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LogEntry {
    #[schemars(with = "String")]
    pub timestamp: Timestamp,
    pub message: String,
    pub level: String,
    pub fields: StringMap,
}

/// Each entry of `GET /sandboxes/{id}/metrics`. Sizes are in bytes.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    #[schemars(with = "String")]
    pub timestamp: Timestamp,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f64,
    pub mem_used: u64,
    pub mem_total: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}
