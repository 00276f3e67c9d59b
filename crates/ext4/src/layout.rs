//! Where things are on the disk.
//!
//! ```text
//! group 0:  superblock | room for all descriptors | 2 bitmaps | inode table | journal | data
//! group n:  2 bitmaps | inode table | data
//! ```
//!
//! The room for descriptors counts as free until growth takes it, and the editor puts nothing else
//! there. With no backup superblocks either, growing is only appending groups: nothing moves.

pub const BLOCK: usize = 4096;
pub const BLOCK_BYTES: u64 = BLOCK as u64;
pub const INODE_SIZE: u16 = 256;
pub const GROUP_BLOCKS: u32 = 32768;
/// One inode for each 16 KiB.
pub const GROUP_INODES: u32 = 8192;
pub const MAX_GROUPS: u32 = 32768;
/// The size of the largest disk, in bytes.
pub const MAX_SIZE: u64 = MAX_GROUPS as u64 * GROUP_BLOCKS as u64 * BLOCK_BYTES;
/// The highest inode number that the editor gives out. This bounds its memory.
pub const MAX_INODES: u32 = 4_000_000;

const BLOCK_INODES: u32 = 16;
pub const BLOCK_DESCRIPTORS: u32 = 128;
/// The bitmaps and the inode table.
pub const GROUP_OVERHEAD: u32 = 2 + GROUP_INODES / BLOCK_INODES;

pub const ROOT_INODE: u32 = 2;
pub const JOURNAL_INODE: u32 = 8;
pub const FIRST_INODE: u32 = 11;
pub const JOURNAL_BLOCKS: u32 = 16384;

pub type Block = [u8; BLOCK];

/// The byte offset of a block.
pub fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK_BYTES
}

/// How many blocks the superblock and the descriptors of `groups` groups take.
pub fn header_blocks(groups: u32) -> u32 {
    1 + groups.div_ceil(BLOCK_DESCRIPTORS)
}

pub fn block_bitmap(group: u32) -> u32 {
    if group == 0 { header_blocks(MAX_GROUPS) } else { group * GROUP_BLOCKS }
}

pub fn inode_bitmap(group: u32) -> u32 {
    block_bitmap(group) + 1
}

pub fn inode_table(group: u32) -> u32 {
    block_bitmap(group) + 2
}

pub fn first_data_block(group: u32) -> u32 {
    block_bitmap(group) + GROUP_OVERHEAD
}

/// An inode's group, and its index there.
pub fn inode_group(inode: u32) -> (u32, u32) {
    ((inode - 1) / GROUP_INODES, (inode - 1) % GROUP_INODES)
}

/// The block that holds an inode, and its byte offset there.
pub fn inode_position(inode: u32) -> (u32, usize) {
    let (group, index) = inode_group(inode);
    let slot = (index % BLOCK_INODES) as usize;
    (inode_table(group) + index / BLOCK_INODES, slot * usize::from(INODE_SIZE))
}

/// Converts a value that the layout bounds to the width of its field.
pub fn narrow<T: TryFrom<U>, U>(value: U) -> T {
    T::try_from(value).unwrap_or_else(|_| unreachable!("the layout bounds this value"))
}

/// Copies `bytes` into `buffer` at `at`.
pub fn put(buffer: &mut [u8], at: usize, bytes: impl AsRef<[u8]>) {
    let bytes = bytes.as_ref();
    buffer[at..at + bytes.len()].copy_from_slice(bytes);
}

/// The `N` bytes of `buffer` at `at`.
pub fn get<const N: usize>(buffer: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| buffer[at + index])
}
