//! The wall clock, as records have it.

use std::time::Duration;

use jiff::Timestamp;

/// The time, in the microseconds that Python's clients can echo back.
pub fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now)
}

pub fn after(seconds: u32) -> Timestamp {
    now().checked_add(Duration::from_secs(seconds.into())).unwrap_or(Timestamp::MAX)
}
