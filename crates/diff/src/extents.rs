//! Where an inode's data lies.

use std::ops::Range;

use coppice_protocol::diff::{BLOCK, Piece};

use crate::filesystem::Filesystem;
use crate::inode::Inode;
use crate::{Result, join, le16, le32};

const MAGIC: u16 = 0xf30a;
const RECORD: usize = 12;
const MAX_DEPTH: u16 = 5;
/// A longer extent is that much shorter, and has not been written yet.
const LONGEST: u16 = 32_768;
/// Of one file. A forged tree could name the same nodes without end.
const MAX_PARTS: usize = 1 << 20;
const DIRECT_BLOCKS: usize = 12;
const POINTERS: u64 = BLOCK / 4;

pub struct Extent {
    pub logical: u64,
    pub blocks: Range<u64>,
    pub is_written: bool,
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.logical + (self.blocks.end - self.blocks.start)
    }
}

#[derive(Default)]
pub struct Map {
    /// In the file's order.
    pub extents: Vec<Extent>,
    /// The blocks that hold the map itself.
    pub nodes: Vec<u64>,
}

impl Map {
    pub fn data(&self) -> impl Iterator<Item = u64> {
        self.extents.iter().filter(|it| it.is_written).flat_map(|it| it.blocks.clone())
    }

    /// False if the extent cannot follow the last.
    fn push(&mut self, extent: Extent) -> bool {
        let fits = self.extents.last().is_none_or(|last| last.end() <= extent.logical);
        match self.extents.last_mut() {
            Some(last)
                if (last.end(), last.blocks.end, last.is_written)
                    == (extent.logical, extent.blocks.start, extent.is_written) =>
            {
                last.blocks.end = extent.blocks.end;
            }
            _ => self.extents.push(extent),
        }
        fits && self.extents.len() < MAX_PARTS
    }
}

impl Filesystem<'_> {
    pub fn map(&self, inode: &Inode) -> Result<Map> {
        let mut map = Map::default();
        if inode.has_blocks() && inode.has_extents() {
            self.read_node(inode.map(), MAX_DEPTH + 1, &mut map)?;
        } else if inode.has_blocks() {
            let (direct, indirect) = inode.map().split_at(4 * DIRECT_BLOCKS);
            let mut logical = self.read_pointers(direct, 0, 0, &mut map)?;
            for (pointer, depth) in indirect.chunks(4).zip(1..) {
                logical = self.read_pointers(pointer, depth, logical, &mut map)?;
            }
        }
        Ok(map)
    }

    fn read_node(&self, node: &[u8], parent_depth: u16, map: &mut Map) -> Result<()> {
        let (depth, damaged) = (le16(node, 6), || self.damaged("a file's map of blocks"));
        if le16(node, 0) != MAGIC || depth >= parent_depth || map.nodes.len() > MAX_PARTS {
            return Err(damaged());
        }
        for record in node.chunks_exact(RECORD).skip(1).take(le16(node, 2).into()) {
            if depth > 0 {
                let child = join(le32(record, 4), le16(record, 8));
                map.nodes.push(child);
                self.read_node(&self.block(child)?, depth, map)?;
                continue;
            }
            let (length, start) = (le16(record, 4), join(le32(record, 8), le16(record, 6)));
            let is_written = length <= LONGEST;
            let blocks =
                start..start + u64::from(if is_written { length } else { length - LONGEST });
            if length == 0
                || !map.push(Extent { logical: le32(record, 0).into(), blocks, is_written })
            {
                return Err(damaged());
            }
        }
        Ok(())
    }

    /// Reads the map of a file that `chattr -e` has taken its extents from. Returns the number of
    /// the file's next block.
    fn read_pointers(
        &self,
        list: &[u8],
        depth: u32,
        mut logical: u64,
        map: &mut Map,
    ) -> Result<u64> {
        for block in list.chunks_exact(4).map(|pointer| u64::from(le32(pointer, 0))) {
            let is_sound = match (block, depth) {
                (0, _) => true,
                (_, 0) => map.push(Extent { logical, blocks: block..block + 1, is_written: true }),
                _ => {
                    map.nodes.push(block);
                    self.read_pointers(&self.block(block)?, depth - 1, logical, map)?;
                    map.nodes.len() < MAX_PARTS
                }
            };
            if !is_sound {
                return Err(self.damaged("a file's map of blocks"));
            }
            logical += POINTERS.pow(depth);
        }
        Ok(logical)
    }

    /// A regular file's bytes, as parts of the raw disk.
    pub fn content(&self, inode: &Inode) -> Result<Vec<Piece>> {
        let (mut pieces, mut done, size) = (Vec::new(), 0, inode.size());
        let mut push = |piece: Piece| {
            let bytes = piece.bytes().min(size - done);
            done += bytes;
            pieces.extend((bytes > 0).then(|| match piece {
                Piece::Stored(range) => Piece::Stored(range.start..range.start + bytes),
                Piece::Zeros(_) => Piece::Zeros(bytes),
                Piece::Magic(_) => Piece::Magic(bytes.to_le_bytes()[0]),
            }));
        };
        let mut logical = 0;
        for extent in self.map(inode)?.extents.iter().filter(|it| it.is_written) {
            push(Piece::Zeros((extent.logical - logical) * BLOCK));
            let mut from = extent.blocks.start;
            // The data of a file with `chattr +j` goes through the journal too.
            for (&block, copy) in self.logged.range(extent.blocks.clone()) {
                let magic = if copy.is_escaped { 4 } else { 0 };
                push(Piece::Stored(from * BLOCK..block * BLOCK));
                push(Piece::Magic(magic));
                push(Piece::Stored(
                    copy.block * BLOCK + u64::from(magic)..(copy.block + 1) * BLOCK,
                ));
                from = block + 1;
            }
            push(Piece::Stored(from * BLOCK..extent.blocks.end * BLOCK));
            logical = extent.end();
        }
        push(Piece::Zeros(size));
        Ok(pieces)
    }
}
