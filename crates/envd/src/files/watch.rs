//! Watches on directories, streamed or polled.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use coppice_protocol::envd::Empty;
use coppice_protocol::envd::connect::{Code, Error, encode, encode_end};
use coppice_protocol::envd::filesystem::{Event, EventType, WatchRequest, WatchResponse};
use futures_util::stream::{self, StreamExt};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

use super::entry::describe;
use super::{blocking, failed};
use crate::accounts::Accounts;
use crate::identity::Caller;
use crate::server::rpc::{self, Call, Frames};

/// The most events that wait for a client.
const MAX_QUEUED: usize = 65_536;
/// The `statfs` types of NFS, SMB, CIFS, SMB2 and FUSE, which do not report remote changes.
const NETWORK_TYPES: [i64; 5] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546];

/// The watched directories, and what has happened in them.
struct Tree {
    root: PathBuf,
    request: WatchRequest,
    /// Relative to the root, by watch descriptor.
    directories: BTreeMap<i32, PathBuf>,
    queue: Vec<Event>,
    /// Why events have been missed. The watch is over once the queue is delivered.
    broken: Option<Error>,
}

impl Tree {
    fn new(root: PathBuf, request: WatchRequest) -> io::Result<(OwnedFd, Self)> {
        if !request.allow_network_mounts
            && NETWORK_TYPES.contains(&rustix::fs::statfs(&root)?.f_type)
        {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it is on a network file system",
            ));
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (directories, queue, broken) = Default::default();
        let mut tree = Self { root, request, directories, queue, broken };
        tree.add(&inotify, PathBuf::new(), false)?;
        Ok((inotify, tree))
    }

    /// Watches `top` and, if recursive, all below it. A directory that `is_new` may have been
    /// filled before its watch was in place, so what it holds is reported as created.
    fn add(&mut self, inotify: &OwnedFd, top: PathBuf, is_new: bool) -> io::Result<()> {
        let changes = WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::ATTRIB;
        let flags = changes | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::ONLYDIR;
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            let (path, is_root) = (self.root.join(&directory), directory.as_os_str().is_empty());
            let own = if is_root { WatchFlags::DELETE_SELF } else { WatchFlags::DONT_FOLLOW };
            match inotify::add_watch(inotify, &path, flags | own) {
                Err(Errno::NOENT | Errno::NOTDIR) if !is_root => continue,
                added => self.directories.insert(added?, directory.clone()),
            };
            if !self.request.recursive {
                break;
            }
            for entry in fs::read_dir(path).into_iter().flatten().flatten() {
                let name = directory.join(entry.file_name());
                if is_new {
                    self.push(&name, EventType::Create);
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(name);
                }
            }
        }
        Ok(())
    }

    /// Takes what the kernel has, up to a bound. Returns whether that was all.
    fn collect(&mut self, inotify: &OwnedFd, bound: usize) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut taken = 0;
        while self.broken.is_none() && (taken < bound || !reader.is_buffer_empty()) {
            let Ok(event) = reader.next() else { return true };
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            if let Err(error) = self.apply(inotify, event.wd(), event.events(), name) {
                self.broken = Some(failed("go on watching", &self.root, error));
            }
            taken += 1;
        }
        self.broken.is_some()
    }

    fn apply(
        &mut self,
        inotify: &OwnedFd,
        watch: i32,
        flags: ReadFlags,
        name: Option<&OsStr>,
    ) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) || self.queue.len() >= MAX_QUEUED {
            return Err(io::Error::other("events came faster than they were taken"));
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.directories.remove(&watch);
        }
        let Some(directory) = self.directories.get(&watch) else { return Ok(()) };
        let name = match name {
            Some(name) => directory.join(name),
            None if directory.as_os_str().is_empty() => ".".into(),
            // The watch on this directory's parent reports the same event, with the name.
            None => return Ok(()),
        };
        let kinds = [
            (ReadFlags::CREATE | ReadFlags::MOVED_TO, EventType::Create),
            (ReadFlags::MODIFY, EventType::Write),
            (ReadFlags::DELETE | ReadFlags::DELETE_SELF, EventType::Remove),
            (ReadFlags::MOVED_FROM, EventType::Rename),
            (ReadFlags::ATTRIB, EventType::Chmod),
        ];
        let Some((_, kind)) = kinds.into_iter().find(|(mask, _)| flags.intersects(*mask)) else {
            return Ok(());
        };
        self.push(&name, kind);
        if self.request.recursive && flags.contains(ReadFlags::ISDIR) {
            match kind {
                EventType::Create => self.add(inotify, name, flags.contains(ReadFlags::CREATE))?,
                EventType::Rename => self.directories.retain(|&watch, directory| {
                    let moved = directory.starts_with(&name);
                    if moved {
                        let _ = inotify::remove_watch(inotify, watch);
                    }
                    !moved
                }),
                _ => {}
            }
        }
        Ok(())
    }

    /// Like the kernel, leaves out an event that repeats the last one.
    fn push(&mut self, name: &Path, kind: EventType) {
        let has_entry = !matches!(kind, EventType::Remove | EventType::Rename);
        let entry = (self.request.include_entry && has_entry)
            .then(|| describe(&self.root.join(name), &Accounts::load()).ok().map(Box::new));
        let event = Event { name: name.to_string_lossy().into(), kind, entry: entry.flatten() };
        self.queue.pop_if(|last| last.kind == kind && last.name == event.name);
        self.queue.push(event);
    }

    fn take(&mut self) -> Result<Vec<Event>, Error> {
        match &self.broken {
            Some(error) if self.queue.is_empty() => Err(error.clone()),
            _ => Ok(std::mem::take(&mut self.queue)),
        }
    }
}

pub struct Watch {
    inotify: AsyncFd<OwnedFd>,
    tree: RefCell<Tree>,
}

impl Watch {
    pub async fn new(caller: &Caller, request: WatchRequest) -> Result<Self, Error> {
        let path = caller.resolve(&request.path)?;
        let root = path.clone();
        let watch = blocking(|| Tree::new(root, request)).await?.and_then(|(inotify, tree)| {
            Ok(Self {
                inotify: crate::poll::register(inotify, Interest::READABLE)?,
                tree: tree.into(),
            })
        });
        watch.map_err(|error| failed("watch", &path, error))
    }

    /// Waits for the kernel, and moves a batch of its events to the queue.
    async fn collect(&self) {
        tokio::task::yield_now().await;
        if let Ok(mut ready) = self.inotify.readable().await
            && self.tree.borrow_mut().collect(self.inotify.get_ref(), 256)
        {
            ready.clear_ready();
        }
    }

    pub fn stream(self, call: Call) -> Frames {
        let events = stream::unfold(Some((self, call)), |state| async move {
            let (watch, call) = state?;
            Some(match watch.next(&call).await {
                Ok(frames) => (frames, Some((watch, call))),
                Err(error) => (encode_end(Some(error)), None),
            })
        });
        stream::iter([encode(&WatchResponse::Start(Empty {}))]).chain(events).boxed_local()
    }

    async fn next(&self, call: &Call) -> Result<Bytes, Error> {
        let ping = tokio::time::Instant::now() + call.keepalive;
        loop {
            let events = self.tree.borrow_mut().take()?;
            if !events.is_empty() {
                let frames =
                    events.into_iter().map(|event| encode(&WatchResponse::Filesystem(event)));
                return Ok(frames.collect::<Vec<_>>().concat().into());
            }
            tokio::select! {
                biased;
                () = rpc::until(call.deadline) => return Err(rpc::deadline_exceeded()),
                () = self.collect() => {}
                () = rpc::until(Some(ping)) => return Ok(encode(&WatchResponse::Keepalive(Empty {}))),
            }
        }
    }
}

/// The watches that clients poll. They belong to no connection.
#[derive(Default)]
pub struct Watchers {
    watches: RefCell<BTreeMap<String, (Rc<Watch>, AbortHandle)>>,
}

impl Watchers {
    pub fn add(&self, watch: Watch) -> String {
        // Random, since a counter would give the clones of one sandbox the same IDs. A request
        // this small is always filled.
        let mut random = [0; 16];
        let _ = getrandom(&mut random, GetRandomFlags::empty());
        let id = format!("{:032x}", u128::from_ne_bytes(random));
        let watch = Rc::new(watch);
        let own = watch.clone();
        // New directories need their watches now, not at the next poll.
        let task = tokio::task::spawn_local(async move {
            while own.tree.borrow().broken.is_none() {
                own.collect().await;
            }
        });
        self.watches.borrow_mut().insert(id.clone(), (watch, task.abort_handle()));
        id
    }

    /// Everything that happened before this call, and since the previous one.
    pub fn events(&self, id: &str) -> Result<Vec<Event>, Error> {
        let watches = self.watches.borrow();
        let (watch, _) = watches.get(id).ok_or_else(|| unknown(id))?;
        let mut tree = watch.tree.borrow_mut();
        tree.collect(watch.inotify.get_ref(), MAX_QUEUED);
        tree.take()
    }

    pub fn remove(&self, id: &str) -> Result<(), Error> {
        let (_, task) = self.watches.borrow_mut().remove(id).ok_or_else(|| unknown(id))?;
        task.abort();
        Ok(())
    }
}

fn unknown(id: &str) -> Error {
    Error::new(Code::NotFound, format!("watcher with id {id} not found"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recursive_watch_follows_directories_that_are_made_and_moved() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        let request = WatchRequest { recursive: true, ..WatchRequest::default() };
        let (inotify, mut tree) = Tree::new(root.into(), request).unwrap();
        let mut events = || {
            assert!(tree.collect(&inotify, MAX_QUEUED));
            let events = tree.take().unwrap().into_iter();
            events.map(|event| format!("{:?} {}", event.kind, event.name)).collect::<Vec<_>>()
        };
        fs::create_dir_all(root.join("a/b")).unwrap();
        assert_eq!(events(), ["Create a", "Create a/b"]);
        fs::rename(root.join("a"), root.join("c")).unwrap();
        assert_eq!(events(), ["Rename a", "Create c"]);
        fs::write(root.join("c/b/file"), "text").unwrap();
        assert_eq!(events(), ["Create c/b/file", "Write c/b/file"]);
    }
}
