//! Block groups: what is in use, what to give out next, and the descriptors that say so.
//!
//! Blocks and inodes are given out in rising order, past the last one in use, so an edit never
//! reuses what it freed. Groups are appended as they are needed.

use std::collections::BTreeMap;
use std::ops::Range;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::blocks::Blocks;
use crate::error::{Error, Result};
use crate::layout::{
    self, BLOCK, BLOCK_BYTES, BLOCK_DESCRIPTORS, Block, FIRST_INODE, GROUP_BLOCKS, GROUP_INODES,
    GROUP_OVERHEAD, MAX_GROUPS, MAX_INODES, narrow, put,
};
use crate::superblock::Superblock;

const BITMAPS_UNINITIALISED: u16 = 0x1 | 0x2;
/// Spares the kernel from zeroing the inode table in the background.
const TABLE_ZEROED: u16 = 0x4;
/// Linux keeps up to this many free blocks for itself.
const KERNEL_RESERVE: u64 = 4096;
const TOO_LARGE: Error = Error::Limit("4 TiB");

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    block_bitmap: U32,
    inode_bitmap: U32,
    inode_table: U32,
    free_blocks: U16,
    free_inodes: U16,
    directories: U16,
    flags: U16,
    unused: [u8; 8],
    untouched_inodes: U16,
    checksum: U16,
}

struct Bitmap(Box<Block>);

impl Bitmap {
    fn with(bits: Range<u32>) -> Self {
        let mut this = Self(Box::new([0; BLOCK]));
        this.set(bits, true);
        this
    }

    fn set(&mut self, bits: Range<u32>, used: bool) {
        for bit in bits {
            let (byte, mask) = (&mut self.0[bit as usize / 8], 1 << (bit % 8));
            *byte = if used { *byte | mask } else { *byte & !mask };
        }
    }

    /// How many of the first `bits` are clear.
    fn free(&self, bits: u32) -> u32 {
        self.0[..bits as usize / 8].iter().map(|byte| byte.count_zeros()).sum()
    }

    /// One past the last of the first `bits` that is set.
    fn end(&self, bits: u32) -> u32 {
        let last = self.0[..bits as usize / 8].iter().rposition(|&byte| byte != 0);
        last.map_or(0, |at| narrow::<u32, _>(at + 1) * 8 - self.0[at].leading_zeros())
    }
}

struct Group {
    blocks: Bitmap,
    inodes: Bitmap,
    directories: u16,
}

impl Group {
    fn empty(number: u32) -> Self {
        let start = layout::block_bitmap(number) % GROUP_BLOCKS;
        Self {
            blocks: Bitmap::with(start..start + GROUP_OVERHEAD),
            // The rest of the block is padding, which must be set.
            inodes: Bitmap::with(GROUP_INODES..GROUP_BLOCKS),
            directories: 0,
        }
    }
}

pub struct Groups {
    count: u32,
    /// The groups with bitmaps on the disk. The others are empty and cost only a descriptor.
    initialised: BTreeMap<u32, Group>,
    next_block: u32,
    next_inode: u32,
}

impl Groups {
    pub fn new() -> Self {
        let mut this =
            Self { count: 1, initialised: BTreeMap::new(), next_block: 0, next_inode: FIRST_INODE };
        this.group(0).inodes.set(0..FIRST_INODE - 1, true);
        this
    }

    pub fn load(blocks: &Blocks, count: u32) -> Result<Self> {
        let mut this = Self { count, ..Self::new() };
        for first in (0..count).step_by(BLOCK_DESCRIPTORS as usize) {
            let descriptors: [Descriptor; BLOCK_DESCRIPTORS as usize] =
                zerocopy::transmute!(blocks.previous(1 + first / BLOCK_DESCRIPTORS)?);
            for (number, descriptor) in (first..count).zip(descriptors) {
                if descriptor.flags.get() & BITMAPS_UNINITIALISED == 0 {
                    this.load_group(blocks, number, descriptor.directories.get())?;
                }
            }
        }
        Ok(this)
    }

    fn load_group(&mut self, blocks: &Blocks, number: u32, directories: u16) -> Result<()> {
        let group = Group {
            blocks: Bitmap(Box::new(blocks.previous(layout::block_bitmap(number))?)),
            inodes: Bitmap(Box::new(blocks.previous(layout::inode_bitmap(number))?)),
            directories,
        };
        let end = number * GROUP_BLOCKS + group.blocks.end(GROUP_BLOCKS);
        if end > layout::first_data_block(number) {
            self.next_block = end;
        }
        if let end @ 1.. = group.inodes.end(GROUP_INODES) {
            self.next_inode = number * GROUP_INODES + end + 1;
        }
        self.initialised.insert(number, group);
        Ok(())
    }

    fn group(&mut self, number: u32) -> &mut Group {
        self.count = self.count.max(number + 1);
        self.initialised.entry(number).or_insert_with(|| Group::empty(number))
    }

    /// Every block in use is below this one, or belongs to a group's own metadata.
    pub fn next_block(&self) -> u32 {
        self.next_block
    }

    /// Gives out at least one and at most `wanted` adjacent blocks.
    pub fn take_blocks(&mut self, wanted: u32) -> Result<Range<u32>> {
        let number = self.next_block / GROUP_BLOCKS;
        if number >= MAX_GROUPS {
            return Err(TOO_LARGE);
        }
        let base = number * GROUP_BLOCKS;
        let start = self.next_block.max(layout::first_data_block(number));
        let end = start + wanted.min(base + GROUP_BLOCKS - start);
        self.group(number).blocks.set(start - base..end - base, true);
        self.next_block = end;
        Ok(start..end)
    }

    /// Frees blocks of one group.
    pub fn free_blocks(&mut self, blocks: Range<u32>) -> Result<()> {
        let number = blocks.start / GROUP_BLOCKS;
        let base = number * GROUP_BLOCKS;
        if number >= self.count || blocks.end - base > GROUP_BLOCKS {
            return Err(Error::Damaged("extent"));
        }
        self.group(number).blocks.set(blocks.start - base..blocks.end - base, false);
        Ok(())
    }

    pub fn take_inode(&mut self, directory: bool) -> Result<u32> {
        let inode = self.next_inode;
        if inode > MAX_INODES {
            return Err(Error::Limit("4,000,000 files"));
        }
        self.next_inode += 1;
        self.mark_inode(inode, directory, true);
        Ok(inode)
    }

    pub fn mark_inode(&mut self, inode: u32, directory: bool, used: bool) {
        let (number, index) = layout::inode_group(inode);
        let group = self.group(number);
        group.inodes.set(index..index + 1, used);
        if directory {
            group.directories = group.directories.saturating_add_signed(if used { 1 } else { -1 });
        }
    }

    /// Appends groups until a guest can store `bytes` more.
    pub fn make_room(&mut self, bytes: u64) -> Result<()> {
        let room = u64::from(GROUP_BLOCKS - GROUP_OVERHEAD);
        let free = |number| match self.initialised.get(&number) {
            Some(group) => u64::from(group.blocks.free(GROUP_BLOCKS)),
            None => room,
        };
        let reserve = KERNEL_RESERVE + u64::from(layout::header_blocks(MAX_GROUPS));
        let wanted = bytes.div_ceil(BLOCK_BYTES) + reserve;
        let missing = wanted.saturating_sub((0..self.count).map(free).sum());
        let count = u32::try_from(u64::from(self.count) + missing.div_ceil(room));
        self.count = count.ok().filter(|&count| count <= MAX_GROUPS).ok_or(TOO_LARGE)?;
        Ok(())
    }

    /// Writes the bitmaps and descriptors, and puts their totals into `superblock`.
    pub fn store(mut self, blocks: &mut Blocks, superblock: &mut Superblock) -> Result<()> {
        let count = self.count;
        self.group(0).blocks.set(0..layout::header_blocks(count), true);
        // e2fsck insists on a bitmap for the last group.
        self.group(count - 1);
        (superblock.groups, superblock.free_blocks, superblock.free_inodes) = (count, 0, 0);
        for number in 0..count {
            let descriptor = self.describe(number, superblock.uuid);
            superblock.free_blocks += u32::from(descriptor.free_blocks.get());
            superblock.free_inodes += u32::from(descriptor.free_inodes.get());
            let at = (number % BLOCK_DESCRIPTORS) as usize * size_of::<Descriptor>();
            put(blocks.hold(1 + number / BLOCK_DESCRIPTORS)?, at, descriptor.as_bytes());
        }
        for (&number, group) in &self.initialised {
            blocks.update(layout::block_bitmap(number), &group.blocks.0)?;
            blocks.update(layout::inode_bitmap(number), &group.inodes.0)?;
        }
        Ok(())
    }

    fn describe(&self, number: u32, uuid: [u8; 16]) -> Descriptor {
        let half = |value: u32| U16::new(narrow(value));
        let mut descriptor = Descriptor {
            block_bitmap: layout::block_bitmap(number).into(),
            inode_bitmap: layout::inode_bitmap(number).into(),
            inode_table: layout::inode_table(number).into(),
            free_blocks: half(GROUP_BLOCKS - GROUP_OVERHEAD),
            free_inodes: half(GROUP_INODES),
            untouched_inodes: half(GROUP_INODES),
            flags: (BITMAPS_UNINITIALISED | TABLE_ZEROED).into(),
            ..Descriptor::default()
        };
        if let Some(group) = self.initialised.get(&number) {
            descriptor.free_blocks = half(group.blocks.free(GROUP_BLOCKS));
            descriptor.free_inodes = half(group.inodes.free(GROUP_INODES));
            descriptor.untouched_inodes = half(GROUP_INODES - group.inodes.end(GROUP_INODES));
            descriptor.directories = group.directories.into();
            descriptor.flags = TABLE_ZEROED.into();
        }
        let fields = &descriptor.as_bytes()[..std::mem::offset_of!(Descriptor, checksum)];
        descriptor.checksum = crc16(uuid.iter().chain(&number.to_le_bytes()).chain(fields)).into();
        descriptor
    }
}

fn crc16<'a>(bytes: impl Iterator<Item = &'a u8>) -> u16 {
    bytes.fold(u16::MAX, |crc, &byte| {
        (0..8).fold(crc ^ u16::from(byte), |crc, _| (crc >> 1) ^ ((crc & 1) * 0xa001))
    })
}
