//! Open stacks and their view files, kept for a while so that the next create finds them warm.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use coppice_layers::{LayerDir, LayerId, Stack};
use parking_lot::Mutex;
use rustix::fs::inotify;

use super::{fetch::Supplier, volume::View};
use crate::{
    Result,
    error::Context,
    fuse::{Content, Files, Published},
    protocol::Key,
};

/// How long an entry outlives its last use, and how many such entries there may be.
const LINGER: Duration = Duration::from_secs(300);
const MAX_IDLE: usize = 128;

struct Entry {
    stack: Arc<Stack>,
    /// Holders of the view have clones of this.
    view: Option<Arc<Published>>,
    used: Instant,
}

impl Entry {
    fn new(stack: Arc<Stack>) -> Self {
        Self { stack, view: None, used: Instant::now() }
    }

    fn is_idle(&self) -> bool {
        self.view.as_ref().is_none_or(|view| Arc::strong_count(view) == 1)
    }
}

pub struct Cache {
    dir: LayerDir,
    supplier: Supplier,
    files: Arc<Files>,
    entries: Mutex<HashMap<Vec<LayerId>, Entry>>,
    /// Requests for one stack take turns, so a burst opens it once and holds up few others.
    turns: [Mutex<()>; 32],
    hasher: RandomState,
    deletions: OwnedFd,
}

impl Cache {
    pub fn new(dir: LayerDir, supplier: Supplier, files: Arc<Files>) -> Result<Self> {
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        let deletions = inotify::init(flags).cannot("start inotify")?;
        inotify::add_watch(&deletions, dir.path(), inotify::WatchFlags::DELETE)
            .cannot("watch the layer folder")?;
        let (entries, turns, hasher) = Default::default();
        Ok(Self { dir, supplier, files, entries, turns, hasher, deletions })
    }

    pub fn stack(&self, ids: &[LayerId]) -> Result<Arc<Stack>> {
        self.with_entry(ids, |entry| entry.stack.clone())
    }

    /// The one view of `ids`. A recovering worker gives the `key` that the kernel knows it by.
    pub fn view(&self, ids: &[LayerId], key: Option<Key>) -> Result<Arc<Published>> {
        self.with_entry(ids, |entry| {
            entry.view.take_if(|view| key.is_some_and(|key| key != view.key()));
            let publish = || {
                let content =
                    Content::View(Arc::new(View::new(entry.stack.clone(), &self.supplier)));
                Arc::new(self.files.publish(key.unwrap_or_else(Key::random), content))
            };
            entry.view.get_or_insert_with(publish).clone()
        })
    }

    /// Offers a freshly sealed stack to the forks that are about to ask for it.
    pub fn offer(&self, ids: Vec<LayerId>, stack: Arc<Stack>) {
        self.entries.lock().entry(ids).or_insert_with(|| Entry::new(stack));
    }

    /// Restarts an entry's clock when a holder lets go.
    pub fn touch(&self, ids: &[LayerId]) {
        if let Some(entry) = self.entries.lock().get_mut(ids) {
            entry.used = Instant::now();
        }
    }

    fn with_entry<T>(&self, ids: &[LayerId], then: impl FnOnce(&mut Entry) -> T) -> Result<T> {
        let _turn = self.turns[usize::from(self.hasher.hash_one(ids).to_le_bytes()[0] % 32)].lock();
        // The folder shares a layer only while its file is unchanged, which makes this the check
        // that an entry is still good.
        let open = |&id| self.supplier.with_fetches(|| true, || self.dir.layer(id));
        let layers = ids.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let is_current = |entry: &&mut Entry| {
            entry.stack.layers().iter().zip(&layers).all(|(had, has)| Arc::ptr_eq(had, has))
        };
        if let Some(entry) = self.entries.lock().get_mut(ids).filter(is_current) {
            entry.used = Instant::now();
            return Ok(then(entry));
        }
        let mut entry = Entry::new(Arc::new(Stack::new(layers)?));
        let result = then(&mut entry);
        self.entries.lock().insert(ids.to_vec(), entry);
        Ok(result)
    }

    /// Drops idle entries that are too old or too many, and says when the next one is due.
    pub fn expire(&self) -> Option<Instant> {
        let idle = |entry: &Entry| entry.is_idle().then_some(entry.used + LINGER);
        let mut due: Vec<_> = self.entries.lock().values().filter_map(idle).collect();
        due.sort_unstable();
        let surplus = due.iter().rev().nth(MAX_IDLE).copied();
        let cutoff = surplus.into_iter().fold(Instant::now(), Instant::max);
        self.drop_where(|_, entry| idle(entry).is_some_and(|due| due <= cutoff));
        due.into_iter().find(|&due| due > cutoff)
    }

    /// Readable when [`drop_deleted`](Self::drop_deleted) has work.
    pub fn deletions(&self) -> BorrowedFd<'_> {
        self.deletions.as_fd()
    }

    /// Closes layers that were removed from the folder, which is what frees their space.
    pub fn drop_deleted(&self) {
        let mut space = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.deletions, &mut space);
        let (mut deleted, mut overflowed) = (HashSet::<LayerId>::new(), false);
        while let Ok(event) = events.next() {
            overflowed |= event.events().contains(inotify::ReadFlags::QUEUE_OVERFLOW);
            deleted.extend(
                event.file_name().and_then(|name| name.to_str().ok()?.parse::<LayerId>().ok()),
            );
        }
        let is_gone =
            |id: &LayerId| (overflowed || deleted.contains(id)) && !self.dir.contains(*id);
        self.drop_where(|ids, _| ids.iter().any(is_gone));
    }

    fn drop_where(&self, doomed: impl Fn(&[LayerId], &Entry) -> bool) {
        let removed: Vec<_> =
            self.entries.lock().extract_if(|ids, entry| doomed(ids, entry)).collect();
        // Closing a large, deleted file is slow, so it happens outside the lock.
        drop(removed);
    }
}
