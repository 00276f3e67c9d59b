//! When to start writing a layer's data to the disk.
//!
//! New blocks go soon, so that a sync finds little left. A block that was overwritten is likely to
//! be overwritten again, and sending every version of it slows the writer, so those wait a while.

use std::time::{Duration, Instant};

/// Write-back is due after this many bytes.
const BYTES: u64 = 16 << 20;
/// Overwriting makes it due no more often than this.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// What has been written since write-back was last started.
pub struct Backlog {
    since: Instant,
    written: u64,
    /// The part of it that took new slots.
    added: u64,
}

impl Backlog {
    pub fn new(since: Instant) -> Self {
        Self { since, written: 0, added: 0 }
    }

    pub fn note(&mut self, written: u64, added: u64) {
        self.written += written;
        self.added += added;
    }

    /// Whether write-back is due. If so, the count starts afresh.
    pub fn claim(&mut self, now: impl Fn() -> Instant) -> bool {
        let is_due =
            self.added >= BYTES || (self.written >= BYTES && now() >= self.since + MIN_INTERVAL);
        if is_due {
            *self = Self::new(now());
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_blocks_are_due_at_once_and_overwritten_ones_after_a_rest() {
        let start = Instant::now();
        let mut backlog = Backlog::new(start);
        let mut is_due = |written, added, intervals| {
            backlog.note(written, added);
            backlog.claim(|| start + MIN_INTERVAL * intervals)
        };
        assert!(is_due(BYTES, BYTES, 0));
        assert!(!is_due(4 * BYTES, 4096, 0));
        assert!(is_due(4096, 0, 1));
        assert!(!is_due(BYTES - 1, 0, 9));
        assert!(is_due(1, 0, 9));
    }
}
