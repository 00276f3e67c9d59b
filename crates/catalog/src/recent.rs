//! Keeps rows of a node's own database in memory, so that reading them again does not queue for the
//! connection that creates need. A shared database has none of this, since other nodes change it.

use std::collections::HashMap;
use std::hash::Hash;

use tokio::sync::Mutex;

use crate::Result;

/// Whoever fills it or changes such a row holds the lock until the database has answered.
pub(crate) struct Recent<K, V, const MOST: usize>(Mutex<HashMap<K, V>>);

impl<K, V, const MOST: usize> Default for Recent<K, V, MOST> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone, const MOST: usize> Recent<K, V, MOST> {
    /// Runs `read` only for a row that is not here.
    pub(crate) async fn get(
        &self,
        key: K,
        read: impl Future<Output = Result<V>>,
        is_worth_keeping: fn(&V) -> bool,
    ) -> Result<V> {
        let mut rows = self.0.lock().await;
        if let Some(row) = rows.get(&key) {
            return Ok(row.clone());
        }
        let row = read.await?;
        if is_worth_keeping(&row) {
            if rows.len() == MOST {
                rows.clear();
            }
            rows.insert(key, row.clone());
        }
        Ok(row)
    }

    /// Runs a change to the row `only`, or to any rows.
    pub(crate) async fn change<T>(&self, only: Option<K>, change: impl Future<Output = T>) -> T {
        let mut rows = self.0.lock().await;
        match only {
            Some(key) => drop(rows.remove(&key)),
            None => rows.clear(),
        }
        change.await
    }
}
