//! One file system, as it would be once its journal had been replayed.

use std::collections::BTreeMap;
use std::ops::Range;

use coppice_protocol::diff::{BLOCK, JOURNAL_MAGIC, Side};

use crate::disks::{BLOCK_LEN, Block, Disks};
use crate::inode::Inode;
use crate::journal::{self, Logged};
use crate::{Error, Result, join, le16, le32};

pub const ROOT: u32 = 2;
const HAS_JOURNAL: u32 = 0x4;
const FILE_TYPES: u32 = 0x2;
const NEEDS_RECOVERY: u32 = 0x4;
const WIDE: u32 = 0x80;
/// Besides those three: `extent`, `mmp`, `flex_bg`, `metadata_csum_seed` and `large_dir`.
const KNOWN: u32 = FILE_TYPES | NEEDS_RECOVERY | WIDE | 0x40 | 0x100 | 0x200 | 0x2000 | 0x4000;
const BIGALLOC: u32 = 0x200;
const BLOCKS_UNINITIALISED: u16 = 0x2;
/// Enough for 4 TiB.
const MAX_GROUPS: u32 = 32_768;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Geometry {
    pub group_blocks: u64,
    pub group_inodes: u32,
    pub inode_bytes: u16,
}

pub struct Group {
    pub bitmaps: [u64; 2],
    pub table: Range<u64>,
    /// None of its blocks has been given out yet.
    pub is_unused: bool,
}

pub struct Filesystem<'a> {
    pub disks: &'a Disks<'a>,
    pub side: Side,
    pub geometry: Geometry,
    pub groups: Vec<Group>,
    /// The superblock and the groups' descriptors.
    pub header: Range<u64>,
    /// The blocks of the journal itself.
    pub journal: Vec<Range<u64>>,
    /// The blocks whose latest content is in the journal.
    pub logged: BTreeMap<u64, Logged>,
}

impl<'a> Filesystem<'a> {
    pub fn open(disks: &'a Disks<'a>, side: Side) -> Result<Self> {
        let (geometry, groups, header, journal, logged) = Default::default();
        let mut this = Self { disks, side, geometry, groups, header, journal, logged };
        let first = this.read_header()?;
        let superblock = &first[1024..];
        if le32(superblock, 0x5c) & HAS_JOURNAL != 0 {
            let extents = this.map(&this.inode(le32(superblock, 0xe0))?)?.extents;
            this.journal = extents.iter().map(|it| it.blocks.clone()).collect();
            if le32(superblock, 0x60) & NEEDS_RECOVERY != 0 {
                this.logged = journal::replay(&this, &extents)?;
                this.read_header()?;
            }
        }
        Ok(this)
    }

    /// Returns the first block.
    fn read_header(&mut self) -> Result<Block> {
        let first = self.block(0)?;
        let superblock = &first[1024..];
        let (features, inode_bytes) = (le32(superblock, 0x60), le16(superblock, 0x58));
        let (group_blocks, group_inodes) = (le32(superblock, 0x20), le32(superblock, 0x28));
        let descriptor = if features & WIDE == 0 { 32 } else { le16(superblock, 0xfe) };
        let is_size =
            |bytes: u16, least| bytes.is_power_of_two() && (least..=1024).contains(&bytes);
        let count = le32(superblock, 0).checked_div(group_inodes).unwrap_or(0);
        if le16(superblock, 0x38) != 0xef53
            || !(is_size(inode_bytes, 128) && is_size(descriptor, 32))
            || [group_blocks, group_inodes, count].iter().any(|it| !(1..=MAX_GROUPS).contains(it))
        {
            return Err(self.damaged("its superblock"));
        }
        if le32(superblock, 0x18) != 2
            || (features ^ FILE_TYPES) & (!KNOWN | FILE_TYPES) != 0
            || le32(superblock, 0x64) & BIGALLOC != 0
        {
            return Err(self.unreadable(format!(
                "its ext4 has blocks other than 4 KiB, or a rare feature (incompat {features:#x})"
            )));
        }
        self.geometry = Geometry { group_blocks: group_blocks.into(), group_inodes, inode_bytes };
        self.header = 0..1 + (u64::from(count) * u64::from(descriptor)).div_ceil(BLOCK);
        self.prefetch(self.header.clone())?;
        let table_blocks = (u64::from(group_inodes) * u64::from(inode_bytes)).div_ceil(BLOCK);
        let group = |bytes: &[u8]| {
            let block = |at| join(le32(bytes, at), le16(bytes, at + 32));
            Group {
                bitmaps: [block(0), block(4)],
                table: block(8)..block(8) + table_blocks,
                is_unused: le16(bytes, 0x12) & BLOCKS_UNINITIALISED != 0,
            }
        };
        self.groups.clear();
        for number in 1..self.header.end {
            let block = self.block(number)?;
            self.groups.extend(block.chunks_exact(descriptor.into()).map(group));
        }
        self.groups.truncate(count as usize);
        Ok(first)
    }

    pub fn unreadable(&self, why: String) -> Error {
        Error::Unreadable(self.side, why)
    }

    pub fn damaged(&self, what: &str) -> Error {
        self.unreadable(format!("{what} is damaged"))
    }

    /// Where a block's latest content is. Blocks of the two sides are equal if their places are.
    pub fn place(&self, block: u64) -> (Side, u64) {
        self.disks.key(self.side, self.logged.get(&block).map_or(block, |it| it.block))
    }

    pub fn prefetch(&self, blocks: impl IntoIterator<Item = u64>) -> Result<()> {
        Ok(self.disks.prefetch(blocks.into_iter().map(|block| self.place(block)))?)
    }

    pub fn block(&self, number: u64) -> Result<Block> {
        let (side, place) = self.place(number);
        let block = self.disks.block(side, place)?;
        Ok(match self.logged.get(&number) {
            Some(Logged { is_escaped: true, .. }) => [&JOURNAL_MAGIC, &block[4..]].concat().into(),
            _ => block,
        })
    }

    /// The block that holds an inode, and its bytes there.
    fn position(&self, inode: u32) -> Option<(u64, Range<usize>)> {
        let Geometry { group_inodes, inode_bytes, .. } = self.geometry;
        let index = inode.checked_sub(1)?;
        let group = self.groups.get((index / group_inodes) as usize)?;
        let offset = (index % group_inodes) as usize * usize::from(inode_bytes);
        let start = offset % BLOCK_LEN;
        Some((
            group.table.start + (offset / BLOCK_LEN) as u64,
            start..start + usize::from(inode_bytes),
        ))
    }

    pub fn inode_place(&self, inode: u32) -> Option<(Side, u64)> {
        self.position(inode).map(|(block, _)| self.place(block))
    }

    pub fn inode(&self, number: u32) -> Result<Inode> {
        let (block, bytes) =
            self.position(number).ok_or_else(|| self.damaged("an inode's number"))?;
        Ok(Inode::new(number, self.block(block)?, bytes))
    }
}
