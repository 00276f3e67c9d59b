//! What a node and a helper VM say to each other while the helper compares two disks.
//!
//! The node sends a [`Job`], and the helper sends [`Message`]s, each as one line of JSON. The helper
//! has no disk of its own. It asks the node for blocks, and describes a file's content by where that
//! lies, so the node moves the data and yet parses no file system.

use std::ops::Range;
use std::path::Path;

use glob::{MatchOptions, Pattern};
use serde::{Deserialize, Serialize};

use crate::envd::json::base64;

pub const BLOCK: u64 = 4096;
/// The most blocks in one [`Message::Read`].
pub const MAX_READ: u64 = 4096;
/// In a carried tar, the PAX record of an entry that stands for a deletion.
pub const DELETED_RECORD: &str = "COPPICE.deleted";
/// What begins the PAX record of an extended attribute there. Its name and value are in hexadecimal,
/// since a reader may take a line break in them for the start of another record.
pub const XATTR_RECORD: &str = "COPPICE.xattr.";
/// What each block of ext4's journal begins with, unless it is a copy of another block.
pub const JOURNAL_MAGIC: [u8; 4] = [0xc0, 0x3b, 0x39, 0x98];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Side {
    Old,
    New,
}

/// How much is wanted of each difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    Path,
    File,
    /// The file, for a copy that must be exact: its time counts too, and so does having several names.
    Replica,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The blocks outside of these are equal on both disks.
    pub differing: Vec<Range<u64>>,
    pub scope: Scope,
    pub detail: Detail,
}

/// The part of a file system that is looked at.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    /// Absolute and normal, and none below another.
    pub paths: Vec<String>,
    /// Patterns. What matches one is left out, with all that is below it.
    pub excluded: Vec<String>,
}

/// The patterns of a [`Scope`], compiled.
pub struct Exclusions(Vec<Pattern>);

impl Scope {
    /// It leaves out only the folder under the guest tools, which no program sees.
    pub fn everything() -> Self {
        Self { paths: vec!["/".into()], excluded: vec!["/.coppice".into()] }
    }

    pub fn exclusions(&self) -> Result<Exclusions, glob::PatternError> {
        self.excluded.iter().map(|it| Pattern::new(it)).collect::<Result<_, _>>().map(Exclusions)
    }

    pub fn contains(&self, exclusions: &Exclusions, path: &Path) -> bool {
        self.paths.iter().any(|root| path.starts_with(root))
            && !path.ancestors().any(|it| exclusions.matches(it))
    }
}

impl Exclusions {
    pub fn matches(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let path = path.to_string_lossy();
        self.0.iter().any(|pattern| pattern.matches_with(&path, options))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The node answers with the bytes of these blocks.
    Read(Vec<(Side, Range<u64>)>),
    /// A folder comes before what is added to it, and after what is deleted from it.
    Found(Box<Difference>),
    Done,
    /// The job's scope does not fit the old disk.
    Refused(String),
    Unreadable(Side, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "api", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Added,
    Modified,
    Deleted,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Difference {
    #[serde(with = "base64")]
    pub path: Vec<u8>,
    pub change: Change,
    /// It is no difference after all if these two contents, the old and the new, are equal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unless_equal: Option<[Vec<Piece>; 2]>,
    /// As the new disk has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<File>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub inode: u32,
    pub links: u16,
    /// With its kind, as `stat` gives it.
    pub mode: u32,
    pub owner: (u32, u32),
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    pub device: (u32, u32),
    /// Names and values, as `setxattr` takes them.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// Of a symbolic link.
    #[serde(with = "base64")]
    pub target: Vec<u8>,
    pub content: Vec<Piece>,
}

/// A part of a file's content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Piece {
    /// These bytes of its disk.
    Stored(Range<u64>),
    Zeros(u64),
    /// So many bytes of [`JOURNAL_MAGIC`], which the journal blanks in its copy of a block.
    Magic(u8),
}

impl Piece {
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Stored(range) => range.end.saturating_sub(range.start),
            Self::Zeros(bytes) => *bytes,
            Self::Magic(bytes) => u64::from(*bytes).min(4),
        }
    }
}
