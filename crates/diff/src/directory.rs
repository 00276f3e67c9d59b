//! Reads the entries of folders.

use coppice_protocol::diff::BLOCK;

use crate::filesystem::Filesystem;
use crate::inode::Inode;
use crate::{Result, le16, le32};

const RECORD_HEADER: usize = 8;
const TYPE_DIRECTORY: u8 = 2;
/// 128 MiB of names, which is some three million.
const MAX_BLOCKS: usize = 32_768;

pub struct Entry<'a> {
    pub name: &'a [u8],
    pub inode: u32,
    pub is_directory: bool,
}

impl Filesystem<'_> {
    pub fn directory_blocks(&self, inode: &Inode) -> Result<Vec<u64>> {
        let count = usize::try_from(inode.size() / BLOCK).ok().filter(|&count| count <= MAX_BLOCKS);
        let large = || self.unreadable("a folder has more than 128 MiB of names".into());
        Ok(self.map(inode)?.data().take(count.ok_or_else(large)?).collect())
    }

    /// Leaves out `.` and `..`. The index of a large folder looks like unused space.
    pub fn read_entries(&self, block: u64, mut each: impl FnMut(Entry)) -> Result<()> {
        let block = self.block(block)?;
        let mut rest = &block[..];
        while !rest.is_empty() {
            let split = rest.split_at_checked(le16(rest, 4).into());
            let named = split.and_then(|(record, later)| {
                Some((record.get(RECORD_HEADER..)?.get(..record[6].into())?, later))
            });
            let (name, later) = named.ok_or_else(|| self.damaged("a folder"))?;
            let inode = le32(rest, 0);
            if inode != 0 && !matches!(name, b"." | b"..") {
                each(Entry { name, inode, is_directory: rest[7] == TYPE_DIRECTORY });
            }
            rest = later;
        }
        Ok(())
    }
}
