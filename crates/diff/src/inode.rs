//! The fields of an inode.

use std::ops::Range;

use coppice_protocol::diff::{File, Piece};

use crate::disks::{BLOCK_LEN, Block};
use crate::filesystem::Filesystem;
use crate::{Result, field, join, le16, le32};

const KIND: u16 = 0o170_000;
const DIRECTORY: u16 = 0o040_000;
const REGULAR: u16 = 0o100_000;
const SYMLINK: u16 = 0o120_000;
const DEVICES: [u16; 2] = [0o020_000, 0o060_000];
const FIFO: u16 = 0o010_000;
const SOCKET: u16 = 0o140_000;
const EXTENTS: u32 = 0x8_0000;
const FIXED_BYTES: usize = 128;

pub struct Inode {
    pub number: u32,
    block: Block,
    range: Range<usize>,
}

impl Inode {
    pub fn new(number: u32, block: Block, range: Range<usize>) -> Self {
        Self { number, block, range }
    }

    fn bytes(&self) -> &[u8] {
        &self.block[self.range.clone()]
    }

    fn kind(&self) -> u16 {
        le16(self.bytes(), 0) & KIND
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == DIRECTORY
    }

    pub fn is_symlink(&self) -> bool {
        self.kind() == SYMLINK
    }

    pub fn links(&self) -> u16 {
        le16(self.bytes(), 26)
    }

    pub fn size(&self) -> u64 {
        join(le32(self.bytes(), 4), le32(self.bytes(), 108))
    }

    pub fn has_extents(&self) -> bool {
        le32(self.bytes(), 32) & EXTENTS != 0
    }

    /// The root of its map of blocks, a short link's target, or a device's number.
    pub fn map(&self) -> &[u8] {
        &self.bytes()[40..100]
    }

    pub fn has_blocks(&self) -> bool {
        matches!(self.kind(), REGULAR | DIRECTORY)
            || self.is_symlink() && self.size() >= self.map().len() as u64
    }

    pub fn xattr_block(&self) -> Option<u64> {
        Some(join(le32(self.bytes(), 104), le16(self.bytes(), 118))).filter(|&block| block != 0)
    }

    /// The later fields, and the room for extended attributes behind them.
    pub fn extra(&self) -> (&[u8], &[u8]) {
        let rest = &self.bytes()[FIXED_BYTES..];
        rest.split_at_checked(le16(rest, 0).into()).unwrap_or_default()
    }

    fn device(&self) -> (u32, u32) {
        match (le32(self.map(), 0), le32(self.map(), 4)) {
            _ if !DEVICES.contains(&self.kind()) => (0, 0),
            (0, new) => (new >> 8 & 0xfff, new & 0xff | new >> 12 & 0xf_ff00),
            (old, _) => (old >> 8 & 0xff, old & 0xff),
        }
    }
}

impl Filesystem<'_> {
    pub fn describe(&self, inode: &Inode) -> Result<File> {
        let (bytes, later) = (inode.bytes(), le32(inode.extra().0, 8));
        let id = |low, high| u32::from(le16(bytes, low)) | u32::from(le16(bytes, high)) << 16;
        let seconds =
            i64::from(i32::from_le_bytes(field(bytes, 16))) + (i64::from(later & 3) << 32);
        let (target, content) = match inode.kind() {
            REGULAR => (Vec::new(), self.content(inode)?),
            SYMLINK => (self.target(inode)?, Vec::<Piece>::new()),
            kind if [DIRECTORY, FIFO, SOCKET].contains(&kind) || DEVICES.contains(&kind) => {
                Default::default()
            }
            _ => return Err(self.damaged("an inode")),
        };
        Ok(File {
            inode: inode.number,
            links: if inode.is_directory() { 1 } else { inode.links() },
            mode: le16(bytes, 0).into(),
            owner: (id(2, 120), id(24, 122)),
            modified: (seconds, (later >> 2).min(999_999_999)),
            device: inode.device(),
            xattrs: self.xattrs(inode)?,
            target,
            content,
        })
    }

    fn target(&self, inode: &Inode) -> Result<Vec<u8>> {
        let first = self.map(inode)?.data().next().map(|block| self.block(block)).transpose()?;
        let size = usize::try_from(inode.size()).ok().filter(|size| (1..BLOCK_LEN).contains(size));
        let target = size.and_then(|size| first.as_deref().unwrap_or(inode.map()).get(..size));
        let target = target.filter(|it| !it.contains(&0)).map(<[u8]>::to_vec);
        target.ok_or_else(|| self.damaged("a symbolic link"))
    }
}
