//! The `filesystem.Filesystem` service.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use coppice_protocol::envd::Empty;
use coppice_protocol::envd::connect::{Code, Error};
use coppice_protocol::envd::filesystem::{
    Entry, EntryResponse, EventsResponse, ListDirRequest, ListDirResponse, MoveRequest,
    PathRequest, WatcherId,
};
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::entry::describe;
use super::watch::{Watch, Watchers};
use super::{blocking, failed, lookup_failed, make_directories};
use crate::accounts::Accounts;
use crate::identity::{Caller, Identity};
use crate::server::http::{Response, read_json};
use crate::server::rpc::{self, Call, Frames, Messages, reply};

/// A listing is one message, held in memory.
const MAX_ENTRIES: usize = 100_000;

pub async fn unary(
    watchers: &Watchers,
    identity: &Identity,
    method: &str,
    call: Call,
    body: Incoming,
) -> Result<Response, Error> {
    let caller = || identity.caller(&call.user);
    match method {
        "Stat" => answer(body, caller, stat).await,
        "MakeDir" => answer(body, caller, make_dir).await,
        "Move" => answer(body, caller, rename).await,
        "ListDir" => answer(body, caller, list_dir).await,
        "Remove" => answer(body, caller, remove).await,
        "CreateWatcher" => {
            let request = read_json(body).await?;
            reply(&WatcherId { watcher_id: watchers.add(Watch::new(&caller()?, request).await?) })
        }
        "GetWatcherEvents" => {
            let WatcherId { watcher_id } = read_json(body).await?;
            reply(&EventsResponse { events: watchers.events(&watcher_id)? })
        }
        "RemoveWatcher" => {
            watchers.remove(&read_json::<WatcherId>(body).await?.watcher_id)?;
            reply(&Empty {})
        }
        _ => Err(rpc::no_such_method(method)),
    }
}

pub async fn streaming(
    identity: &Identity,
    method: &str,
    call: Call,
    messages: Messages,
) -> Result<Frames, Error> {
    if method != "WatchDir" {
        return Err(rpc::no_such_method(method));
    }
    let request = messages.only().await?;
    Ok(Watch::new(&identity.caller(&call.user)?, request).await?.stream(call))
}

async fn answer<Q: DeserializeOwned + Send + 'static, A: Serialize + Send + 'static>(
    body: Incoming,
    caller: impl FnOnce() -> Result<Caller, Error>,
    method: fn(&Caller, Q) -> Result<A, Error>,
) -> Result<Response, Error> {
    let (request, caller) = (read_json(body).await?, caller()?);
    reply(&blocking(move || method(&caller, request)).await??)
}

fn entry(caller: &Caller, path: &Path) -> Result<EntryResponse, Error> {
    let entry =
        describe(path, &caller.accounts).map_err(|error| lookup_failed("stat", path, error));
    Ok(EntryResponse { entry: entry? })
}

fn stat(caller: &Caller, request: PathRequest) -> Result<EntryResponse, Error> {
    entry(caller, &caller.resolve(&request.path)?)
}

fn make_dir(caller: &Caller, request: PathRequest) -> Result<EntryResponse, Error> {
    let path = caller.resolve(&request.path)?;
    let made = match path.is_dir() {
        true => Err(ErrorKind::AlreadyExists.into()),
        false => make_directories(&path, &caller.user),
    };
    made.map_err(|error| failed("make the directory", &path, error))?;
    entry(caller, &path)
}

fn rename(caller: &Caller, request: MoveRequest) -> Result<EntryResponse, Error> {
    let (from, to) = (caller.resolve(&request.source)?, caller.resolve(&request.destination)?);
    fs::symlink_metadata(&from).map_err(|error| lookup_failed("move", &from, error))?;
    make_directories(to.parent().unwrap_or(&to), &caller.user)
        .and_then(|()| fs::rename(&from, &to))
        .map_err(|error| failed(&format!("move '{}' to", from.display()), &to, error))?;
    entry(caller, &to)
}

fn remove(caller: &Caller, request: PathRequest) -> Result<Empty, Error> {
    let path = caller.resolve(&request.path)?;
    let removed = match fs::remove_file(&path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(&path),
        other => other,
    };
    match removed.map_err(|error| lookup_failed("remove", &path, error)) {
        Err(error) if error.code != Code::NotFound => Err(error),
        _ => Ok(Empty {}),
    }
}

fn list_dir(caller: &Caller, request: ListDirRequest) -> Result<ListDirResponse, Error> {
    let path = caller.resolve(&request.path)?;
    let entries = walk(&path, request.depth, &caller.accounts);
    Ok(ListDirResponse { entries: entries.map_err(|error| failed("list", &path, error))? })
}

/// Depth first and sorted by name. What vanishes on the way is left out.
fn walk(root: &Path, depth: u32, accounts: &Accounts) -> io::Result<Vec<Entry>> {
    let children = |directory: &Path, level: u32| {
        let entries = fs::read_dir(directory)?.flatten().take(MAX_ENTRIES + 1);
        let mut children: Vec<(PathBuf, u32)> =
            entries.map(|entry| (entry.path(), level)).collect();
        children.sort_unstable_by(|a, b| b.0.as_os_str().cmp(a.0.as_os_str()));
        io::Result::Ok(children)
    };
    let (mut entries, mut pending) = (Vec::new(), children(root, 1)?);
    while let Some((path, level)) = pending.pop() {
        if entries.len() + pending.len() >= MAX_ENTRIES {
            let message = format!("it has over {MAX_ENTRIES} entries at this depth");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        let Ok(entry) = describe(&path, accounts) else { continue };
        if level < depth && !entry.is_symlink {
            pending.extend(children(&path, level + 1).unwrap_or_default());
        }
        entries.push(entry);
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listings_are_depth_first_and_follow_only_the_root() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        fs::create_dir_all(root.join("b/c/d")).unwrap();
        fs::write(root.join("b.txt"), "").unwrap();
        std::os::unix::fs::symlink("b", root.join("a")).unwrap();
        let names = |path: &Path, depth| {
            let entries = walk(path, depth, &Accounts::load()).unwrap();
            entries.into_iter().map(|entry| entry.name).collect::<Vec<_>>()
        };
        assert_eq!(names(root, 0), ["a", "b", "b.txt"]);
        assert_eq!(names(root, 2), ["a", "b", "c", "b.txt"]);
        assert_eq!(names(&root.join("a"), 9), ["c", "d"]);
    }
}
