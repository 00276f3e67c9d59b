//! What the host sees of a VM from outside.

use std::fmt;
use std::time::Duration;

use coppice_protocol::records::Verdict;

/// Its times count from the start of its VMM.
#[derive(Clone, Debug, Default)]
pub struct Condition {
    pub cpu_used: Duration,
    /// For one of the host's CPUs.
    pub cpu_waited: Duration,
    /// For the host's disk, or the repository.
    pub disk_waited: Duration,
    /// The host has failed a read or a write of one of its disks.
    pub disk_error: Option<String>,
    /// The same for its memory, a moment ago. That may have been a read of another VM.
    pub memory_error: Option<String>,
    /// Whether a read or a write waits now, for a fetch or for space, and how many such waits have ended.
    pub is_blocked: bool,
    pub unblocked: u64,
    /// How else the host keeps it from running at this moment.
    pub hindrance: Option<&'static str>,
}

impl Condition {
    pub fn stalled(&self) -> Duration {
        self.cpu_waited + self.disk_waited
    }
}

/// Why a guest cannot go on.
#[derive(Debug, thiserror::Error)]
pub struct Loss {
    pub verdict: Verdict,
    /// The last that the VMM or its guest printed, if it is the VMM that has ended.
    pub console: Option<String>,
}

impl From<Verdict> for Loss {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, console: None }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.console.as_deref() {
            Some("") => f.write_str("its VM ended"),
            Some(words) => write!(f, "its VM ended: {words}"),
            None => f.write_str(&self.verdict.evidence),
        }
    }
}
