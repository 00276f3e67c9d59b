//! API keys beside the node's own, and how many sandboxes each may run.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use coppice_catalog::KeyRow;
use coppice_protocol::keys::{Key, NewKey};
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};

use crate::error::{Error, Result};
use crate::ids;
use crate::node::Node;
use crate::record::Record;
use crate::selection::RUNNING;
use crate::templates::Reference;

/// Owns what the node's own key makes.
pub const OPERATOR: &str = "default";
/// Where a cluster's catalog has that key.
pub const KEY_SETTING: &str = "api-key";

#[derive(Default)]
pub(crate) struct Keys {
    by_hash: RwLock<HashMap<String, KeyRow>>,
    read_at: tokio::sync::Mutex<Option<Instant>>,
    /// Each [`Slot`] holds a clone of its owner's.
    running: Mutex<HashMap<String, Arc<()>>>,
}

/// A place in an owner's quota. It cannot be cloned, since a clone would take another.
pub(crate) struct Slot {
    _counted: Arc<()>,
}

impl Keys {
    pub(crate) fn load(&self, rows: Vec<KeyRow>) {
        *self.by_hash.write() = rows.into_iter().map(|row| (row.hash.clone(), row)).collect();
    }

    pub(crate) fn quota(&self, owner: &str) -> Option<u32> {
        self.by_hash.read().values().find(|key| key.name == owner)?.max_sandboxes
    }

    pub(crate) fn take_slot(&self, owner: &str) -> Result<Slot> {
        let most = self.quota(owner);
        let mut running = self.running.lock();
        let count = running.entry(owner.to_owned()).or_default();
        match most {
            Some(most) if Arc::strong_count(count) > most as usize => Err(limited(most)),
            _ => Ok(Slot { _counted: count.clone() }),
        }
    }

    /// For a sandbox that is running already.
    pub(crate) fn force_slot(&self, owner: &str) -> Slot {
        Slot { _counted: self.running.lock().entry(owner.to_owned()).or_default().clone() }
    }
}

/// Harbor waits for a slot when it sees these words.
fn limited(most: u32) -> Error {
    Error::Limited(format!(
        "this key has reached its maximum number of concurrent sandboxes, {most}"
    ))
}

/// In the form that older SDKs insist on.
pub fn new_secret() -> String {
    format!("e2b_{}", hex::encode(ids::random_bytes::<20>()))
}

fn view(row: &KeyRow) -> Key {
    let created_at = Timestamp::from_second(row.created_at).unwrap_or_default();
    Key { name: row.name.clone(), max_sandboxes: row.max_sandboxes, created_at, key: None }
}

impl Node {
    pub async fn owner_of(&self, secret: &[u8]) -> Option<String> {
        let (hash, asked) = (ids::digest(secret), Instant::now());
        let known = || self.keys.by_hash.read().get(&hash).map(|key| key.name.clone());
        // Another node may just have made it.
        if known().is_none() && self.store.member.as_ref().is_some_and(|it| it.has_lease()) {
            let _ = self.reload_keys(asked).await;
        }
        known()
    }

    /// Checks a quota against the whole cluster.
    pub(crate) async fn check_shared_quota(&self, record: &Record, most: u32) -> Result<()> {
        let others = self.store.catalog.count(&record.owner, RUNNING, &record.id).await?;
        if others < most.into() { Ok(()) } else { Err(limited(most)) }
    }

    /// False once an owner's key is revoked.
    pub fn has_key(&self, owner: &str) -> bool {
        owner == OPERATOR || self.keys.by_hash.read().values().any(|key| key.name == owner)
    }

    pub async fn keys(&self) -> Result<Vec<Key>> {
        let mut keys: Vec<_> = self.store.catalog.keys().await?.iter().map(view).collect();
        keys.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(keys)
    }

    /// A key with the name of a revoked one gets what that one made.
    pub async fn create_key(
        self: &Arc<Self>,
        NewKey { name, max_sandboxes }: NewKey,
    ) -> Result<Key> {
        let plain = Reference::parse("", &name).filter(|parsed| parsed.name == name);
        if plain.is_none() || name == OPERATOR {
            return Err(Error::Invalid(format!(
                "a key's name has up to 128 of a-z, 0-9, `_` and `-`, and is not `{OPERATOR}`"
            )));
        }
        let secret = new_secret();
        let (hash, created_at) = (ids::digest(&secret), Timestamp::now().as_second());
        let row = KeyRow { name, hash, max_sandboxes, created_at };
        self.detached(|node| async move {
            if !node.store.catalog.add_key(&row).await? {
                return Err(Error::Conflict(format!("there is a key `{}` already", row.name)));
            }
            node.reload_keys(Instant::now()).await.map(|()| Key { key: Some(secret), ..view(&row) })
        })
        .await
    }

    /// What it made stays.
    pub async fn revoke_key(self: &Arc<Self>, name: String) -> Result<()> {
        self.detached(|node| async move {
            if !node.store.catalog.remove_key(&name).await? {
                return Err(Error::NotFound(format!("there is no key `{name:.128}`")));
            }
            node.reload_keys(Instant::now()).await
        })
        .await
    }

    /// Takes in every change from before `asked`.
    pub(crate) async fn reload_keys(&self, asked: Instant) -> Result<()> {
        let mut read_at = self.keys.read_at.lock().await;
        if read_at.is_none_or(|at| at <= asked) {
            let now = Instant::now();
            self.keys.load(self.store.catalog.keys().await?);
            *read_at = Some(now);
        }
        Ok(self.store.catalog.sync().await?)
    }
}
