//! How long a disk's requests have been kept waiting, by the host's disk or by the repository.

use std::cell::Cell;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::protocol::Health;

/// A quicker request has waited for nothing but a copy in memory.
const QUICK: Duration = Duration::from_millis(2);

/// Time in which several requests wait counts once.
#[derive(Default)]
pub struct Waits(Mutex<Sum>);

#[derive(Default)]
struct Sum {
    total: Duration,
    counted_until: Option<Instant>,
    /// How many requests are known to wait now, for a fetch or for space.
    blocked: u32,
    unblocked: u64,
}

impl Sum {
    fn count_from(&mut self, start: Instant) {
        let now = Instant::now();
        let from =
            self.counted_until.replace(now).filter(|&until| until > start || self.blocked > 0);
        self.total += now - from.unwrap_or(start);
    }
}

impl Waits {
    /// Times a request, which calls the function that it is given whenever it has to wait.
    pub fn time<T>(&self, on_wait: &dyn Fn(), request: impl FnOnce(&dyn Fn()) -> T) -> T {
        let (start, is_blocked) = (Instant::now(), Cell::new(false));
        let result = request(&|| {
            if !is_blocked.replace(true) {
                let mut sum = self.0.lock();
                sum.count_from(start);
                sum.blocked += 1;
            }
            on_wait();
        });
        if is_blocked.get() || start.elapsed() > QUICK {
            let mut sum = self.0.lock();
            sum.count_from(start);
            sum.blocked -= u32::from(is_blocked.get());
            sum.unblocked += u64::from(is_blocked.get());
        }
        result
    }

    pub fn health(&self) -> Health {
        let mut sum = self.0.lock();
        if sum.blocked > 0 {
            sum.count_from(Instant::now());
        }
        Health {
            waited: sum.total,
            is_blocked: sum.blocked > 0,
            unblocked: sum.unblocked,
            error: None,
        }
    }
}
