//! The superblocks of the file system and of its journal.

use crate::error::{Error, Result};
use crate::inode::{EXTRA_SIZE, Inode};
use crate::layout::{
    BLOCK, BLOCK_BYTES, Block, FIRST_INODE, GROUP_BLOCKS, GROUP_INODES, INODE_SIZE, JOURNAL_BLOCKS,
    JOURNAL_INODE, MAX_GROUPS, get, narrow, put,
};

/// Where the superblock starts in block 0.
const START: usize = 1024;
/// `has_journal`, `ext_attr`, `dir_index`, `sparse_super2`.
const COMPAT: u32 = 0x4 | 0x8 | 0x20 | 0x200;
/// `filetype`, `extent`, `flex_bg`.
const INCOMPAT: u32 = 0x2 | 0x40 | 0x200;
/// `sparse_super`, `large_file`, `huge_file`, `uninit_bg`, `dir_nlink`, `extra_isize`.
const RO_COMPAT: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

/// The fields that vary.
pub struct Superblock {
    pub uuid: [u8; 16],
    pub groups: u32,
    pub free_blocks: u32,
    pub free_inodes: u32,
    /// The `i_block` field of the journal's inode, which the superblock repeats.
    pub journal_map: [u8; 60],
}

impl Superblock {
    pub fn new(uuid: [u8; 16], journal: &Inode) -> Self {
        Self { uuid, groups: 0, free_blocks: 0, free_inodes: 0, journal_map: journal.map }
    }

    /// Accepts only what `encode` writes. A writable mount changes it, and so is noticed.
    pub fn decode(block: &Block) -> Result<Self> {
        let fields = &block[START..];
        let number = |at| u32::from_le_bytes(get(fields, at));
        let this = Self {
            uuid: get(fields, 0x68),
            groups: number(0x04) / GROUP_BLOCKS,
            free_blocks: number(0x0c),
            free_inodes: number(0x10),
            journal_map: get(fields, 0x10c),
        };
        let ours = (1..=MAX_GROUPS).contains(&this.groups) && this.encode() == *block;
        if ours { Ok(this) } else { Err(Error::Foreign) }
    }

    pub fn encode(&self) -> Block {
        let words = [
            (0x00, self.groups * GROUP_INODES),
            (0x04, self.groups * GROUP_BLOCKS),
            (0x0c, self.free_blocks),
            (0x10, self.free_inodes),
            (0x18, 2), // s_log_block_size
            (0x1c, 2), // s_log_cluster_size
            (0x20, GROUP_BLOCKS),
            (0x24, GROUP_BLOCKS),
            (0x28, GROUP_INODES),
            (0x4c, 1), // s_rev_level
            (0x54, FIRST_INODE),
            (0x5c, COMPAT),
            (0x60, INCOMPAT),
            (0x64, RO_COMPAT),
            (0xe0, JOURNAL_INODE),
            (0x100, 0x4 | 0x8), // s_default_mount_opts: user_xattr, acl
            (0x14c, JOURNAL_BLOCKS * narrow::<u32, _>(BLOCK)), // the journal's i_size
            (0x160, 0x2),       // s_flags: names hash as unsigned bytes on every architecture
        ];
        let halves = [
            (0x36, u16::MAX), // s_max_mnt_count: no limit
            (0x38, 0xef53),   // s_magic
            (0x3a, 1),        // s_state: clean
            (0x3c, 1),        // s_errors: continue
            (0x58, INODE_SIZE),
            (0x15c, EXTRA_SIZE),
            (0x15e, EXTRA_SIZE),
        ];
        let mut block = [0; BLOCK];
        let fields = &mut block[START..];
        for (at, value) in words {
            put(fields, at, value.to_le_bytes());
        }
        for (at, value) in halves {
            put(fields, at, value.to_le_bytes());
        }
        put(fields, 0x68, self.uuid);
        put(fields, 0x10c, self.journal_map);
        fields[0xfc] = 1; // s_def_hash_version: half MD4
        fields[0xfd] = 1; // s_jnl_backup_type
        fields[0x174] = 4; // s_log_groups_per_flex
        block
    }
}

/// Whether a disk with this first block was made by the editor, and never mounted for writing.
pub fn is_editable(first_block: &Block) -> bool {
    Superblock::decode(first_block).is_ok()
}

/// The first block of an empty journal. The others stay unwritten.
pub fn journal(uuid: [u8; 16]) -> Block {
    let words = [
        (0x00, 0xc03b_3998), // h_magic
        (0x04, 4),           // h_blocktype: superblock, version 2
        (0x0c, narrow(BLOCK_BYTES)),
        (0x10, JOURNAL_BLOCKS),
        (0x14, 1), // s_first
        (0x18, 1), // s_sequence
        (0x40, 1), // s_nr_users
    ];
    let mut block = [0; BLOCK];
    for (at, value) in words {
        put(&mut block, at, u32::to_be_bytes(value));
    }
    put(&mut block, 0x30, uuid);
    block
}
