//! What the node has learnt from indexes of when files were published.
//!
//! A guest may be able to put up an index of its own making. So an index vouches only for its own
//! host's files. What it says of another host's counts only for the sandbox that read it, and only
//! where that host has no index.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::PackageFile;
use crate::gateway::Gateway;
use crate::message::{Head, plain_path};

/// Of each of two generations. What is forgotten is learnt again.
const KEPT: usize = 1_700_000;
/// The public hosts of files whose index is on another host, with what its paths begin with.
const INDEXES: [(&str, &str, &str); 3] = [
    ("files.pythonhosted.org", "pypi.org", "/simple/"),
    ("static.crates.io", "index.crates.io", "/"),
    ("crates.io", "index.crates.io", "/"),
];

pub(super) fn index_of(host: &str) -> Option<(&'static str, &'static str)> {
    INDEXES.iter().find(|(files, ..)| *files == host).map(|&(_, index, prefix)| (index, prefix))
}

/// The server whose index vouches for the file at `head`.
fn voucher(head: &Head) -> &str {
    index_of(head.host())
        .map_or(head.uri.authority().map_or("", |it| it.as_str()), |(index, _)| index)
}

#[derive(Default)]
pub(super) struct Dates {
    hasher: RandomState,
    /// In microseconds. The newer comes first.
    generations: Mutex<[HashMap<u64, i64>; 2]>,
}

impl Dates {
    fn get(&self, key: u64) -> Option<Timestamp> {
        let found = self.generations.lock().iter().filter_map(|it| it.get(&key).copied()).max();
        Timestamp::from_microsecond(found?).ok()
    }

    /// Of two dates for one file, the later counts.
    fn put(&self, key: u64, at: Timestamp) {
        let [newer, older] = &mut *self.generations.lock();
        if newer.len() >= KEPT {
            *older = std::mem::take(newer);
        }
        let known = newer.entry(key).or_insert(i64::MIN);
        *known = at.as_microsecond().max(*known);
    }

    /// `dates` has the URLs of files, which may be relative to the index.
    pub(super) fn learn(
        &self,
        Gateway { client, .. }: &Gateway,
        index: &Head,
        dates: Vec<(String, Timestamp)>,
    ) {
        let bare = Head { headers: Default::default(), ..index.clone() };
        for (url, at) in dates {
            let Some((path, file)) =
                bare.get(&url).and_then(|it| Some((plain_path(it.uri.path())?, it)))
            else {
                continue;
            };
            let id = PackageFile::id_of(&path).unwrap_or(path);
            self.put(self.hasher.hash_one((&client.owner, voucher(index), &id)), at);
            if voucher(&file) != voucher(index) {
                self.put(self.hasher.hash_one((&client.id, &id)), at);
            }
        }
    }

    /// What its own server's index says of the file `id`.
    pub(super) fn vouched(&self, gateway: &Gateway, file: &Head, id: &str) -> Option<Timestamp> {
        self.get(self.hasher.hash_one((&gateway.client.owner, voucher(file), id)))
    }

    /// The same, or else what any index has told this sandbox.
    pub(super) fn of(&self, gateway: &Gateway, file: &Head, id: &str) -> Option<Timestamp> {
        let told = || self.get(self.hasher.hash_one((&gateway.client.id, id)));
        self.vouched(gateway, file, id)
            .or_else(|| told().filter(|_| index_of(file.host()).is_none()))
    }
}
