//! API keys beside the node's own, and how many sandboxes each may run.

use std::collections::HashMap;
use std::sync::Arc;

use coppice_catalog::KeyRow;
use coppice_model::{Error, OPERATOR, Reference, Result, ids};
use coppice_protocol::keys::{Key, NewKey};
use coppice_store::Store;
use jiff::Timestamp;
use parking_lot::RwLock;
use tokio::time::Instant;

pub struct Keys {
    by_hash: RwLock<HashMap<String, KeyRow>>,
    read_at: tokio::sync::Mutex<Option<Instant>>,
    store: Arc<Store>,
}

fn view(row: &KeyRow) -> Key {
    let created_at = Timestamp::from_second(row.created_at).unwrap_or_default();
    Key { name: row.name.clone(), max_sandboxes: row.max_sandboxes, created_at, key: None }
}

impl Keys {
    pub(crate) async fn open(store: Arc<Store>) -> Result<Arc<Self>> {
        let keys = Self { by_hash: RwLock::default(), read_at: None.into(), store };
        keys.reload(Instant::now()).await.map(|()| keys.into())
    }

    pub(crate) fn quota(&self, owner: &str) -> Option<u32> {
        self.by_hash.read().values().find(|key| key.name == owner)?.max_sandboxes
    }

    pub async fn owner_of(&self, secret: &[u8]) -> Option<String> {
        let (hash, asked) = (ids::digest(secret), Instant::now());
        let known = || self.by_hash.read().get(&hash).map(|key| key.name.clone());
        let ownership = &self.store.ownership;
        // Another node may just have made it.
        if known().is_none() && ownership.is_shared() && ownership.has_lease() {
            let _ = self.reload(asked).await;
        }
        known()
    }

    /// False once an owner's key is revoked.
    pub fn exists(&self, owner: &str) -> bool {
        owner == OPERATOR || self.by_hash.read().values().any(|key| key.name == owner)
    }

    pub async fn list(&self) -> Result<Vec<Key>> {
        let mut keys: Vec<_> = self.store.catalog.keys().await?.iter().map(view).collect();
        keys.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(keys)
    }

    /// A key with the name of a revoked one gets what that one made.
    pub async fn create(self: &Arc<Self>, NewKey { name, max_sandboxes }: NewKey) -> Result<Key> {
        let plain = Reference::parse("", &name).filter(|parsed| parsed.name == name);
        if plain.is_none() || name == OPERATOR {
            return Err(Error::Invalid(format!(
                "a key's name has up to 128 of a-z, 0-9, `_` and `-`, and is not `{OPERATOR}`"
            )));
        }
        let secret = ids::secret();
        let (hash, created_at) = (ids::digest(&secret), Timestamp::now().as_second());
        let row = KeyRow { name, hash, max_sandboxes, created_at };
        self.store
            .tasks
            .detached(self, |this| async move {
                if !this.store.catalog.add_key(&row).await? {
                    return Err(Error::Conflict(format!("there is a key `{}` already", row.name)));
                }
                this.store.catalog.sync().await?;
                this.reload(Instant::now()).await.map(|()| Key { key: Some(secret), ..view(&row) })
            })
            .await
    }

    /// What it made stays.
    pub async fn revoke(self: &Arc<Self>, name: String) -> Result<()> {
        self.store
            .tasks
            .detached(self, |this| async move {
                if !this.store.catalog.remove_key(&name).await? {
                    return Err(Error::NotFound(format!("there is no key `{name:.128}`")));
                }
                this.store.catalog.sync().await?;
                this.reload(Instant::now()).await
            })
            .await
    }

    /// Takes in every change from before `asked`.
    pub async fn reload(&self, asked: Instant) -> Result<()> {
        let mut read_at = self.read_at.lock().await;
        if read_at.is_none_or(|at| at <= asked) {
            let now = Instant::now();
            let rows = self.store.catalog.keys().await?;
            *self.by_hash.write() = rows.into_iter().map(|row| (row.hash.clone(), row)).collect();
            *read_at = Some(now);
        }
        Ok(())
    }
}
