//! Keeps a disk to a rate, by delaying its answers.

use std::{
    num::NonZeroU64,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A disk that has rested may do this much time's work at once.
const BURST: Duration = Duration::from_millis(250);

/// The most that one disk does in a second. Reads and writes count together.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rate {
    pub bytes: Option<NonZeroU64>,
    pub requests: Option<NonZeroU64>,
}

pub struct Pacer {
    rate: Rate,
    /// When all requests so far would have ended, at that rate.
    paid_until: Mutex<Instant>,
}

impl Pacer {
    pub fn new(rate: Rate) -> Self {
        Self { rate, paid_until: Mutex::new(Instant::now()) }
    }

    /// How long the answer to a request that moved `bytes` must wait, if at all.
    pub fn delay(&self, bytes: usize) -> Option<Duration> {
        self.rate.bytes.or(self.rate.requests).and_then(|_| self.delay_at(Instant::now(), bytes))
    }

    fn delay_at(&self, now: Instant, bytes: usize) -> Option<Duration> {
        let nanos = |amount: u64, rate: Option<NonZeroU64>| {
            rate.map_or(0, |rate| amount.saturating_mul(1_000_000_000) / rate)
        };
        let cost = nanos(bytes as u64, self.rate.bytes).max(nanos(1, self.rate.requests));
        let mut paid_until = self.paid_until.lock();
        *paid_until = now.max(*paid_until) + Duration::from_nanos(cost);
        paid_until.checked_duration_since(now + BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slower_limit_decides_and_rest_earns_only_one_burst() {
        let pacer =
            Pacer::new(Rate { bytes: NonZeroU64::new(1000), requests: NonZeroU64::new(10) });
        let now = Instant::now() + Duration::from_secs(3600);
        let delays =
            [1, 1, 1, 500].map(|bytes| pacer.delay_at(now, bytes).map(|it| it.as_millis()));
        assert_eq!(delays, [None, None, Some(50), Some(550)]);
        assert_eq!(Pacer::new(Rate::default()).delay(usize::MAX), None);
    }
}
