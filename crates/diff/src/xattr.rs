//! Reads extended attributes, from an inode and from its block of them.

use crate::filesystem::Filesystem;
use crate::inode::Inode;
use crate::{Result, le16, le32};

const MAGIC: u32 = 0xea02_0000;
const ENTRY_HEADER: usize = 16;
const BLOCK_HEADER: usize = 32;

type Xattrs = Vec<(Vec<u8>, Vec<u8>)>;

impl Filesystem<'_> {
    /// By name.
    pub fn xattrs(&self, inode: &Inode) -> Result<Xattrs> {
        let (mut all, (_, room)) = (Vec::new(), inode.extra());
        let mut is_whole = le32(room, 0) != MAGIC || read(&room[4..], 0, &mut all).is_some();
        if let Some(block) = inode.xattr_block().map(|block| self.block(block)).transpose()? {
            is_whole &= le32(&block, 0) == MAGIC && read(&block, BLOCK_HEADER, &mut all).is_some();
        }
        all.sort_unstable();
        is_whole.then_some(all).ok_or_else(|| self.damaged("an extended attribute"))
    }

    /// An inode's block of attributes, unless other inodes have it too.
    pub fn own_xattr_block(&self, inode: &Inode) -> Result<Option<u64>> {
        let Some(block) = inode.xattr_block() else { return Ok(None) };
        Ok((le32(&self.block(block)?, 4) == 1).then_some(block))
    }
}

/// Entries begin at `at`, and their values are counted from the start of `space`.
fn read(space: &[u8], mut at: usize, all: &mut Xattrs) -> Option<()> {
    while le32(space, at) != 0 {
        let entry = space.get(at..)?;
        let name = entry.get(ENTRY_HEADER..ENTRY_HEADER + usize::from(entry[0]))?;
        let value = space.get(le16(entry, 2).into()..)?.get(..le32(entry, 8) as usize)?;
        at += ENTRY_HEADER + name.len().next_multiple_of(4);
        let (prefix, value) = match entry[1] {
            1 => ("user.", value.to_vec()),
            2 => ("system.posix_acl_access", acl(value)?),
            3 => ("system.posix_acl_default", acl(value)?),
            4 => ("trusted.", value.to_vec()),
            6 => ("security.", value.to_vec()),
            // The kernel shows no others.
            _ => continue,
        };
        all.push(([prefix.as_bytes(), name].concat(), value));
    }
    Some(())
}

/// Converts a POSIX ACL from ext4's form, in which only the entries for a named user or group have
/// an ID, to that of the system calls.
fn acl(stored: &[u8]) -> Option<Vec<u8>> {
    let (mut acl, mut rest) = (2u32.to_le_bytes().to_vec(), stored.get(4..)?);
    while !rest.is_empty() {
        let has_id = matches!(le16(rest, 0), 0x02 | 0x08);
        let (entry, later) = rest.split_at_checked(if has_id { 8 } else { 4 })?;
        acl.extend(entry.iter().chain(&[0xff; 4]).take(8));
        rest = later;
    }
    Some(acl)
}
