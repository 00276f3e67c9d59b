//! A lock for each name, or several turns.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub struct Locks(parking_lot::Mutex<HashMap<String, Weak<Semaphore>>>);

impl Locks {
    pub async fn lock(&self, name: String) -> OwnedSemaphorePermit {
        self.turn(name, 1).await
    }

    /// Waits until fewer than `most` have a turn under this name.
    pub async fn turn(&self, name: String, most: usize) -> OwnedSemaphorePermit {
        let lock = {
            let mut locks = self.0.lock();
            // Only when the table would grow, so that a burst does not go through it for every lock.
            if locks.len() == locks.capacity() {
                locks.retain(|_, lock| lock.strong_count() > 0);
            }
            let entry = locks.entry(name).or_default();
            let lock = entry.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(most)));
            *entry = Arc::downgrade(&lock);
            lock
        };
        lock.acquire_owned().await.expect("nothing closes it")
    }
}
