//! A sandbox's main process: what envd is told of it, what envd reports, and envd's routes for it.
//!
//! The routes are on envd's public port, and need the sandbox's token. These types are also stored
//! in records, so a field may be added but not changed.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes, BytesMut};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// What the paths below start with.
///
/// | Route | Takes | Gives |
/// |---|---|---|
/// | `POST start`, `pause`, `unpause` | | a [`Status`], or 409 in the wrong state |
/// | `POST stop` | a [`Stop`] | a [`Status`], once the process has ended |
/// | `POST signal` | a signal's number | a [`Status`] |
/// | `GET logs` | a [`LogQuery`] | [`LogFrame`]s |
/// | `GET stats` | | [`Stats`] |
/// | `GET stat` | an [`ArchiveQuery`] | a [`PathStat`] |
/// | `GET archive`, `PUT archive` | an [`ArchiveQuery`], and for `PUT` a tar | a tar |
/// | `PUT binds/<index>` | a tar whose one top entry is [`BIND_SOURCE`] | |
pub const ROUTE: &str = "/container/";
/// The tag by which envd's process calls select the main process.
pub const MAIN_TAG: &str = "main";
pub const BIND_SOURCE: &str = "source";

/// The main process is PID 1 of a namespace that every command joins, and ends them when it ends.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct Main {
    /// A program and its arguments.
    pub command: Vec<String>,
    pub hostname: Option<String>,
    /// More lines for `/etc/hosts`: an address and a name.
    pub hosts: Vec<(String, String)>,
    /// Its rows and columns, if it has a terminal.
    pub terminal: Option<(u16, u16)>,
    pub stdin: bool,
    /// PID 1 is a small program that passes signals on to it, and reaps orphans.
    pub init: bool,
    pub restart: Restart,
    pub health: Option<HealthCheck>,
    /// A bit for each capability that no command has.
    pub dropped_capabilities: u64,
    pub no_new_privileges: bool,
    /// Linux's number for a resource, then the soft and the hard limit, which are -1 for none.
    pub ulimits: Vec<(u8, i64, i64)>,
    /// Further groups of every command, by name or number.
    pub groups: Vec<String>,
    pub sysctls: BTreeMap<String, String>,
    /// Mount options, by path.
    pub tmpfs: BTreeMap<String, String>,
    /// Where the uploaded binds are mounted, read-only.
    pub binds: Vec<String>,
    /// These are made if they are missing.
    pub folders: Vec<String>,
    /// Of all commands together, like the next.
    pub memory_bytes: Option<u64>,
    pub pids: Option<u64>,
    /// How much of its output is kept, at least.
    pub log_bytes: Option<u64>,
    /// Every other field. The node refuses a request that has any.
    #[serde(flatten)]
    pub other: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum Restart {
    #[default]
    Never,
    Always,
    /// At most so many times, or without end for 0.
    OnFailure(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
pub struct HealthCheck {
    pub command: Vec<String>,
    #[serde(default)]
    pub timing: HealthTiming,
}

/// Named as in an image's configuration. Times are in nanoseconds, and 0 stands for the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "PascalCase")]
pub struct HealthTiming {
    pub interval: u64,
    pub timeout: u64,
    pub start_period: u64,
    pub start_interval: u64,
    pub retries: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    #[default]
    Created,
    Running,
    /// Its processes are frozen.
    Paused,
    Restarting,
    Exited,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// It grows with each change.
    pub version: u64,
    pub phase: Phase,
    pub starts: u32,
    /// A start that failed counts too.
    pub exits: u32,
    /// By its restart policy, since it was last started by hand.
    pub restarts: u32,
    /// Of the last exit: 128 and the signal's number, if one ended it.
    pub exit_code: i32,
    /// Why the last start failed.
    pub error: String,
    pub oom_killed: bool,
    #[cfg_attr(feature = "api", schemars(with = "Option<String>"))]
    pub started_at: Option<Timestamp>,
    #[cfg_attr(feature = "api", schemars(with = "Option<String>"))]
    pub finished_at: Option<Timestamp>,
    /// When it will end, if it is only `sleep`. A hibernated sandbox is woken then.
    #[cfg_attr(feature = "api", schemars(with = "Option<String>"))]
    pub sleeps_until: Option<Timestamp>,
    pub health: Option<Health>,
}

impl Status {
    /// The exit code of a process that was ended with its VM.
    pub const KILLED: i32 = 137;

    pub fn is_alive(&self) -> bool {
        !matches!(self.phase, Phase::Created | Phase::Exited)
    }

    /// Notes that the process has gone with its VM's memory, if it was there.
    pub fn lose_process(&mut self, at: Timestamp) {
        if self.is_alive() {
            (self.version, self.exits) =
                (self.version.saturating_add(1), self.exits.saturating_add(1));
            (self.phase, self.exit_code, self.finished_at) =
                (Phase::Exited, Self::KILLED, Some(at));
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum HealthState {
    #[default]
    Starting,
    Healthy,
    Unhealthy,
}

/// The rest describes the check that last changed the state or the streak.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct Health {
    pub state: HealthState,
    pub failing_streak: u32,
    #[cfg_attr(feature = "api", schemars(with = "Option<String>"))]
    pub checked_at: Option<Timestamp>,
    pub exit_code: i32,
    pub output: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stop {
    pub signal: i32,
    /// How long it has until SIGKILL, if that is to come.
    pub seconds: Option<u32>,
    /// It starts again at once, and so is never stopped.
    pub restart: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Follow {
    No,
    IfRunning,
    /// It waits for a start if need be.
    UntilExit,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogQuery {
    /// Begin with all that is kept.
    pub history: bool,
    pub follow: Follow,
}

/// A piece of the main process's output, on the wire and on the guest's disk: the stream, the time
/// and the length, big-endian, and then the bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogFrame {
    /// 1 for standard output or the terminal, and 2 for standard error. An empty frame of stream 0
    /// stands between what was kept and what is new.
    pub stream: u8,
    /// Since the Unix epoch.
    pub nanos: u64,
    pub bytes: Bytes,
}

impl LogFrame {
    const HEADER: usize = 11;

    /// Bytes beyond 65,535 are left out.
    pub fn encode(&self) -> Bytes {
        let len = u16::try_from(self.bytes.len()).unwrap_or(u16::MAX);
        let bytes = &self.bytes[..len.into()];
        [&[self.stream][..], &self.nanos.to_be_bytes(), &len.to_be_bytes(), bytes].concat().into()
    }

    /// Takes the first frame out of `buffer`, if all of it is there.
    pub fn decode(buffer: &mut BytesMut) -> Option<Self> {
        let mut header = buffer.get(..Self::HEADER)?;
        let (stream, nanos) = (header.get_u8(), header.get_u64());
        let total = Self::HEADER + usize::from(header.get_u16());
        let frame = (buffer.len() >= total).then(|| buffer.split_to(total))?;
        Some(Self { stream, nanos, bytes: frame.freeze().slice(Self::HEADER..) })
    }
}

/// Of all commands together.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    pub cpus: u64,
    pub uptime_nanos: u64,
    pub cpu_nanos: u64,
    pub memory_bytes: u64,
    pub inactive_file_bytes: u64,
    pub memory_limit: u64,
    pub pids: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ArchiveQuery {
    /// From the root. With `/` or `/.` at its end a last link is followed, and with the latter a
    /// tar has the folder's content at its top.
    pub path: String,
    /// What is unpacked belongs to the default user, and not to the owners that the tar names.
    pub own: bool,
    /// A folder may not take the place of a file, nor a file that of a folder.
    pub keep_kinds: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PathStat {
    pub name: String,
    pub size: u64,
    /// With the bits for its type.
    pub mode: u32,
    pub modified: Timestamp,
    /// Where a link leads in the end.
    pub target: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_come_out_whole_however_they_were_cut() {
        let frame = |stream, text: &'static str| LogFrame { stream, nanos: 7, bytes: text.into() };
        let frames = [frame(1, "out"), frame(0, ""), frame(2, "error\n")];
        let (mut buffer, mut decoded) = (BytesMut::new(), Vec::new());
        for byte in frames.iter().flat_map(LogFrame::encode) {
            buffer.extend([byte]);
            decoded.extend(LogFrame::decode(&mut buffer));
        }
        assert_eq!(decoded, frames);
    }
}
