//! What client and daemon say to each other: lines of JSON, one request at a time on a connection.
//!
//! Every request can be sent twice, because the client picks the [`Key`] of what it attaches.

use std::{fmt, path::PathBuf, time::Duration};

use coppice_layers::LayerId;
use serde::{Deserialize, Serialize};

use crate::{Backend, Rate};

/// A daemon outlives the server that started it, so it may meet a client of another version.
pub const VERSION: u32 = 1;

/// Identifies a disk, a holder of a view or a FUSE file. It is random, so never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(pub u64);

impl Key {
    pub fn random() -> Self {
        // Keys double as FUSE node IDs, of which 0 and 1 are taken.
        Self(getrandom::u64().expect("the kernel supplies random bytes") | 2)
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let key = Self(u64::from_str_radix(str::from_utf8(text).ok()?, 16).ok()?);
        (key.to_string().as_bytes() == text).then_some(key)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Envelope<T> {
    pub version: u32,
    pub request: T,
}

/// Each is answered by a `Result<T, String>`, with the `T` named here.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// `()`, if the daemon serves this layer folder.
    Hello { layers: PathBuf },
    /// [`Attachment`].
    Attach { key: Key, name: String, layers: Vec<LayerId>, backend: Backend, rate: Rate },
    /// [`Attachment`].
    View { key: Key, name: String, layers: Vec<LayerId> },
    /// `Vec<Attachment>`.
    List,
    /// `Vec<LayerId>`: the whole sealed stack.
    Seal { key: Key },
    /// `()`. It is refused unless the stack is `from`, or already `to`.
    Restack { key: Key, from: Vec<LayerId>, to: Vec<LayerId> },
    /// `Option<String>`.
    WriteErrors { key: Key },
    /// [`Health`], of a disk or a view.
    Health { key: Key },
    /// `()`. The writable layer is written out, and leaves the page cache.
    Uncache { key: Key },
    /// `Vec<(LayerId, Vec<u64>)>`: the chunks that were read since the last such request.
    Touched,
    /// `Vec<DiskUsage>`: the disks that wait for space, or that hide sealed data. From now on the
    /// daemon keeps this many more bytes out of the reach of disks that write much.
    Usage { kept_for_pauses: u64 },
    /// `()`. For a while the disk gets a larger share of a nearly full file system.
    Favour { key: Key },
    /// `()`. From now on the disk's requests fail where they would wait.
    StopWaiting { key: Key },
    /// `()`, also if the key is unknown.
    Release { key: Key },
    /// `()` if something is attached. Otherwise the daemon exits, which closes the connection.
    Shutdown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Disk(Backend),
    View,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub key: Key,
    pub kind: Kind,
    pub name: String,
    /// Absolute, or relative to the daemon's folder.
    pub path: PathBuf,
    pub layers: Vec<LayerId>,
}

/// What a disk takes of the host's file system.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskUsage {
    pub(crate) key: Key,
    pub name: String,
    /// What it has written since it was attached, and not discarded.
    pub stored_bytes: u64,
    /// What it has written lately. Each minute halves the weight of a byte.
    pub recent_bytes: u64,
    /// Data in its sealed layers that it has discarded since its last seal.
    pub hidden_bytes: u64,
    /// Whether a write waits for space.
    pub is_waiting: bool,
}

/// How well the host has served a disk or a view.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    /// How long its requests have waited, apart from its rate limit.
    pub waited: Duration,
    /// Whether a request waits now, for a fetch or for space.
    pub is_blocked: bool,
    /// How many such waits have ended.
    pub unblocked: u64,
    /// The latest read or write that the host failed. A view has only a recent one.
    pub error: Option<String>,
}
