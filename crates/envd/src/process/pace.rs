//! Lets the output of a chatty command gather.
//!
//! envd outranks commands, so it would otherwise wake for every line, and spend more on each
//! event than the command spent on its line.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::backlog::CHUNK;

/// The small reads in a row that go through at once.
const FREE_READS: u64 = 16;
const LONGEST_MILLIS: u64 = 25;
/// A silence that ends a burst.
const QUIET: Duration = Duration::from_millis(50);

pub struct Pace {
    /// A read of this size shows that a pause would hold the command up.
    large: usize,
    streak: u64,
    last: Instant,
}

impl Pace {
    pub fn new(has_terminal: bool) -> Self {
        Self { large: if has_terminal { 2048 } else { CHUNK / 2 }, streak: 0, last: Instant::now() }
    }

    pub async fn after_read(&mut self, length: usize) {
        match self.pause(length, self.last.elapsed()) {
            Duration::ZERO if length >= self.large => tokio::task::yield_now().await,
            Duration::ZERO => {}
            pause => sleep(pause).await,
        }
        self.last = Instant::now();
    }

    fn pause(&mut self, length: usize, waited: Duration) -> Duration {
        self.streak = if length >= self.large || waited > QUIET { 0 } else { self.streak + 1 };
        Duration::from_millis(self.streak.saturating_sub(FREE_READS).min(LONGEST_MILLIS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_burst_of_small_reads_is_slowed() {
        let mut pace = Pace::new(false);
        for (length, waited) in [(CHUNK, Duration::ZERO), (1, 2 * QUIET)] {
            let burst: Vec<_> =
                (0..99).map(|_| pace.pause(1, Duration::ZERO).as_millis()).collect();
            assert_eq!((burst[15], burst[16], burst[98]), (0, 1, 25));
            assert_eq!(pace.pause(length, waited), Duration::ZERO);
        }
    }
}
