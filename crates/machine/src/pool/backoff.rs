//! How long the pool stays empty after it gave way. It may have been the cause of the pressure.

use std::time::Duration;

use tokio::time::Instant;

const SHORTEST: Duration = Duration::from_secs(10);
const LONGEST: Duration = Duration::from_secs(640);

pub(super) struct Backoff {
    until: Instant,
    length: Duration,
}

impl Backoff {
    pub(super) fn new(now: Instant) -> Self {
        Self { until: now, length: Duration::ZERO }
    }

    /// Each is twice as long as the last, unless that one is long past.
    pub(super) fn begin(&mut self, now: Instant) {
        let is_again = now < self.until + self.length * 6;
        self.length = if is_again { (self.length * 2).min(LONGEST) } else { SHORTEST };
        self.until = now + self.length;
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        now >= self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_grows_while_the_pressure_keeps_coming_back() {
        let start = Instant::now();
        let mut backoff = Backoff::new(start);
        assert!(backoff.is_over(start));
        let lengths = [1, 15, 40, 1000].map(|second| {
            let now = start + Duration::from_secs(second);
            backoff.begin(now);
            assert!(!backoff.is_over(now));
            backoff.length.as_secs()
        });
        assert_eq!(lengths, [10, 20, 40, 10]);
    }
}
