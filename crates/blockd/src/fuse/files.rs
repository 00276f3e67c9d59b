//! The files of the mount: one flat folder, in which a file's name spells its node ID.

use std::{collections::HashMap, sync::Arc};

use parking_lot::RwLock;

use crate::{
    daemon::volume::{View, Volume},
    protocol::Key,
};

#[derive(Clone)]
pub enum Content {
    Disk(Arc<Volume>),
    View(Arc<View>),
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Disk(volume) => volume.writable.size(),
            Self::View(view) => view.stack.size(),
        }
    }
}

pub struct Files {
    table: RwLock<HashMap<Key, Content>>,
    on_removal: Box<dyn Fn(Key) + Send + Sync>,
}

impl Files {
    pub fn new(on_removal: impl Fn(Key) + Send + Sync + 'static) -> Self {
        Self { table: RwLock::default(), on_removal: Box::new(on_removal) }
    }

    pub fn publish(self: &Arc<Self>, key: Key, content: Content) -> Published {
        self.table.write().insert(key, content);
        Published { files: self.clone(), key }
    }

    pub fn get(&self, key: Key) -> Option<Content> {
        self.table.read().get(&key).cloned()
    }
}

/// A file that exists until this is dropped.
pub struct Published {
    files: Arc<Files>,
    key: Key,
}

impl Published {
    pub fn key(&self) -> Key {
        self.key
    }

    pub fn name(&self) -> String {
        self.key.to_string()
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        // Bound to a name, so that its layers are closed outside the lock.
        let _content = self.files.table.write().remove(&self.key);
        (self.files.on_removal)(self.key);
    }
}
