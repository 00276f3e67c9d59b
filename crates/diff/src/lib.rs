//! Compares two ext4 file systems, at a cost that follows their difference.
//!
//! Only envd uses this, in a helper VM, so the host parses no guest's file system. Either disk may
//! have been mounted when it was captured, and a guest's root may have written any block of it.
//!
//! The blocks that differ say which inodes may differ (`suspects`). The folders that hold those are
//! looked for (`search`), and only they are entered (`walk`). If a block has changed that no changed
//! inode accounts for, as after a write to the raw disk, every folder is entered.

#![forbid(unsafe_code)]

mod directory;
mod disks;
mod extents;
mod filesystem;
mod inode;
mod journal;
mod ranges;
mod search;
mod suspects;
mod walk;
mod xattr;

use std::io;
use std::ops::Range;

use coppice_protocol::diff::{Difference, Job, Side};

use crate::disks::Disks;
use crate::filesystem::Filesystem;

/// Where blocks come from, and where differences go.
pub trait Host {
    /// The bytes of these blocks, one range after another.
    fn read(&self, blocks: Vec<(Side, Range<u64>)>) -> io::Result<Vec<u8>>;

    fn found(&self, difference: Difference) -> io::Result<()>;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{1}")]
    Unreadable(Side, String),
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Host(#[from] io::Error),
}

type Result<T> = std::result::Result<T, Error>;

/// The stack that [`compare`] needs for the deepest tree.
pub const STACK_BYTES: usize = 32 << 20;

pub fn compare(host: &dyn Host, Job { differing, scope, detail }: Job) -> Result<()> {
    let disks = Disks::new(host, differing.into_iter().collect());
    disks.prefetch([Side::Old, Side::New].into_iter().flat_map(|side| [(side, 0), (side, 1)]))?;
    let (old, new) = (Filesystem::open(&disks, Side::Old)?, Filesystem::open(&disks, Side::New)?);
    let leads = match suspects::find(&old, &new)? {
        Some(suspects) => Some(search::with_ancestors(&old, suspects)?),
        None => None,
    };
    walk::walk((&old, &new), leads.as_ref(), &scope, detail)
}

/// The `N` bytes at `at`. Those beyond the end are zeros, so that no offset from a disk can panic.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(|rest| rest.first_chunk()).copied().unwrap_or([0; N])
}

fn le16(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(field(bytes, at))
}

fn le32(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(field(bytes, at))
}

/// A number that is stored in two halves.
fn join(low: u32, high: impl Into<u64>) -> u64 {
    u64::from(low) | high.into() << 32
}
