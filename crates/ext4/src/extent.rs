//! Extent trees, which map a file's blocks to the disk's.

use std::ops::Range;

use crate::blocks::Blocks;
use crate::error::{Error, Result};
use crate::groups::Groups;
use crate::inode::{EXTENTS, Inode};
use crate::layout::{BLOCK, get, narrow, put};

const MAGIC: u16 = 0xf30a;
/// The size of a node's header, and of each of its records.
const RECORD: usize = 12;
const ROOT_RECORDS: usize = 4;
const MAX_DEPTH: u16 = 5;
const DAMAGED: Error = Error::Damaged("extent tree");

/// Never spans two groups, and so is never too long for its record.
pub struct Extent {
    pub logical: u32,
    pub blocks: Range<u32>,
}

#[derive(Default)]
pub struct Tree {
    pub extents: Vec<Extent>,
    /// The blocks that hold the tree itself.
    pub nodes: Vec<u32>,
}

impl Tree {
    pub fn load(inode: &Inode, blocks: &mut Blocks) -> Result<Self> {
        let mut tree = Self::default();
        if inode.flags.get() & EXTENTS != 0 {
            tree.load_node(&inode.map, MAX_DEPTH + 1, blocks)?;
        }
        Ok(tree)
    }

    fn load_node(&mut self, node: &[u8], parent_depth: u16, blocks: &mut Blocks) -> Result<()> {
        let half = |at| u16::from_le_bytes(get(node, at));
        let (count, depth) = (usize::from(half(2)), half(6));
        if half(0) != MAGIC || depth >= parent_depth {
            return Err(DAMAGED);
        }
        for record in node.chunks_exact(RECORD).skip(1).take(count) {
            let word = |at| u32::from_le_bytes(get(record, at));
            if depth == 0 {
                let length = u16::from_le_bytes(get(record, 4));
                let end = word(8).checked_add(length.into()).ok_or(DAMAGED)?;
                self.extents.push(Extent { logical: word(0), blocks: word(8)..end });
            } else {
                self.nodes.push(word(4));
                let child = *blocks.hold(word(4))?;
                self.load_node(&child, depth, blocks)?;
            }
        }
        Ok(())
    }

    /// Maps `blocks` from the file's block `logical`, which lies past all that is mapped.
    pub fn push(&mut self, logical: u32, blocks: Range<u32>) {
        match self.extents.last_mut() {
            Some(last)
                if last.blocks.end == blocks.start
                    && logical - last.logical == blocks.start - last.blocks.start =>
            {
                last.blocks.end = blocks.end;
            }
            _ => self.extents.push(Extent { logical, blocks }),
        }
    }

    /// The data blocks, in the file's order.
    pub fn data(&self) -> impl Iterator<Item = u32> {
        self.extents.iter().flat_map(|extent| extent.blocks.clone())
    }

    /// Makes this the tree of an inode that has none.
    pub fn store(&self, inode: &mut Inode, blocks: &mut Blocks, groups: &mut Groups) -> Result<()> {
        let mut records = Vec::with_capacity(self.extents.len());
        for Extent { logical, blocks } in &self.extents {
            let length = blocks.end - blocks.start;
            records.push([*logical, length, blocks.start]);
            inode.count_blocks(length.into());
        }
        let mut depth = 0;
        while records.len() > ROOT_RECORDS {
            let mut parents = Vec::new();
            for children in records.chunks(BLOCK / RECORD - 1) {
                let number = groups.take_blocks(1)?.start;
                encode(blocks.hold(number)?, depth, children);
                inode.count_blocks(1);
                parents.push([children[0][0], number, 0]);
            }
            (records, depth) = (parents, depth + 1);
        }
        encode(&mut inode.map, depth, &records);
        inode.flags |= EXTENTS;
        Ok(())
    }
}

/// Block numbers fit 32 bits here, so a record of either kind is three plain words.
fn encode(node: &mut [u8], depth: u16, records: &[[u32; 3]]) {
    node.fill(0);
    let header = [MAGIC, narrow(records.len()), narrow(node.len() / RECORD - 1), depth];
    put(node, 0, header.map(u16::to_le_bytes).as_flattened());
    for (index, record) in records.iter().enumerate() {
        put(node, (index + 1) * RECORD, record.map(u32::to_le_bytes).as_flattened());
    }
}
