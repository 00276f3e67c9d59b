//! Directories: one plain block, or a hash tree when the entries need more.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::inode::{Kind, MAX_LINKS};
use crate::layout::{BLOCK, Block, MAX_INODES, get, narrow, put};

const RECORD_HEADER: usize = 8;
/// Where the index starts in the tree's root, and in an inner node.
const ROOT_INDEX: usize = 32;
const NODE_INDEX: usize = 8;
const HASH_TEA: u8 = 2;
const DAMAGED: Error = Error::Damaged("directory");

#[derive(Clone, Copy)]
pub struct Entry {
    pub inode: u32,
    pub kind: Kind,
    /// This edit added the entry, or something below it.
    pub fresh: bool,
}

#[derive(Default)]
pub struct Directory {
    pub parent: u32,
    pub entries: BTreeMap<Box<[u8]>, Entry>,
    pub changed: bool,
    /// Nothing below is inherited from the previous state.
    pub all_fresh: bool,
}

type Record<'a> = (&'a [u8], Entry);

impl Directory {
    pub fn new(parent: u32) -> Self {
        Self { parent, entries: BTreeMap::new(), changed: true, all_fresh: true }
    }

    /// Adds the entries of a block. Those of an index look like unused space.
    pub fn decode(&mut self, block: &Block) -> Result<()> {
        let mut rest = &block[..];
        while rest.len() >= RECORD_HEADER {
            let length = usize::from(u16::from_le_bytes(get(rest, 4)));
            let (record, next) = rest.split_at_checked(length).ok_or(DAMAGED)?;
            let name = record.get(RECORD_HEADER..RECORD_HEADER + usize::from(rest[6]));
            match (u32::from_le_bytes(get(rest, 0)), name.ok_or(DAMAGED)?) {
                (0, _) | (_, b".") => {}
                (inode, b"..") => self.parent = inode,
                (inode @ ..=MAX_INODES, name) => {
                    let kind = Kind::from_code(record[7]).ok_or(DAMAGED)?;
                    self.entries.insert(name.into(), Entry { inode, kind, fresh: false });
                }
                _ => return Err(DAMAGED),
            }
            rest = next;
        }
        Ok(())
    }

    /// The link count, in which 1 stands for too many to count.
    pub fn links(&self) -> u16 {
        let children = self.entries.values().filter(|entry| entry.kind == Kind::Directory).count();
        u16::try_from(children + 2).ok().filter(|&links| links <= MAX_LINKS).unwrap_or(1)
    }

    /// The blocks of this directory as inode `inode`. More than one make a hash tree.
    pub fn encode(&self, inode: u32) -> Result<Vec<Block>> {
        let dot = |inode| Entry { inode, kind: Kind::Directory, fresh: false };
        let mut records: Vec<Record> = vec![(b".", dot(inode)), (b"..", dot(self.parent))];
        records.extend(self.entries.iter().map(|(name, &entry)| (&**name, entry)));
        if fitting(&records) == records.len() {
            return Ok(vec![leaf(&records)]);
        }

        let (dots, mut rest) = records.split_at_mut(2);
        rest.sort_by_cached_key(|(name, _)| hash(name));
        let mut blocks = vec![leaf(dots)];
        let mut index = Vec::new();
        let mut previous = None;
        while !rest.is_empty() {
            let (taken, left) = rest.split_at_mut(fitting(rest));
            let first = hash(taken[0].0);
            // The low bit says that names with this hash began in the block before.
            index.push((first | u32::from(previous == Some(first)), narrow(blocks.len())));
            blocks.push(leaf(taken));
            previous = taken.last().map(|(name, _)| hash(name));
            rest = left;
        }

        let inner = index.len() > capacity(ROOT_INDEX);
        if inner {
            for children in std::mem::take(&mut index).chunks(capacity(NODE_INDEX)) {
                let mut node = [0; BLOCK];
                put(&mut node, 4, u16::to_le_bytes(narrow(BLOCK)));
                put_index(&mut node, NODE_INDEX, children);
                index.push((children[0].0, narrow(blocks.len())));
                blocks.push(node);
            }
        }
        if index.len() > capacity(ROOT_INDEX) {
            return Err(Error::Limit("1 GiB of names in one directory"));
        }
        put(&mut blocks[0], ROOT_INDEX - 4, [HASH_TEA, 8, u8::from(inner), 0]);
        put_index(&mut blocks[0], ROOT_INDEX, &index);
        Ok(blocks)
    }
}

fn record_size(name: &[u8]) -> usize {
    RECORD_HEADER + name.len().next_multiple_of(4)
}

/// How many of the first records fit a block.
fn fitting(records: &[Record]) -> usize {
    let mut used = 0;
    let overflow = records.iter().position(|(name, _)| {
        used += record_size(name);
        used > BLOCK
    });
    overflow.unwrap_or(records.len())
}

fn leaf(records: &[Record]) -> Block {
    let mut block = [0; BLOCK];
    let mut at = 0;
    for (index, (name, entry)) in records.iter().enumerate() {
        let length = if index + 1 == records.len() { BLOCK - at } else { record_size(name) };
        put(&mut block, at, entry.inode.to_le_bytes());
        put(&mut block, at + 4, u16::to_le_bytes(narrow(length)));
        put(&mut block, at + 6, [narrow(name.len()), entry.kind as u8]);
        put(&mut block, at + RECORD_HEADER, name);
        at += length;
    }
    block
}

fn capacity(start: usize) -> usize {
    (BLOCK - start) / 8
}

/// Writes pairs of lowest hash and block. The capacity and count take the first hash's place.
fn put_index(block: &mut Block, start: usize, children: &[(u32, u32)]) {
    for (index, &(hash, child)) in children.iter().enumerate() {
        put(block, start + index * 8, [hash, child].map(u32::to_le_bytes).as_flattened());
    }
    let header: [u16; 2] = [capacity(start), children.len()].map(narrow);
    put(block, start, header.map(u16::to_le_bytes).as_flattened());
}

/// ext4's TEA hash with the default seed: each 16 bytes of the name key one encryption.
fn hash(name: &[u8]) -> u32 {
    let mut state = [0x6745_2301_u32, 0xefcd_ab89];
    for start in (0..name.len()).step_by(16) {
        let rest = &name[start..];
        let mut key = [u32::from_le_bytes([narrow(rest.len()); 4]); 4];
        for (word, bytes) in key.iter_mut().zip(rest.chunks(4)) {
            *word = bytes.iter().fold(*word, |word, &byte| word << 8 | u32::from(byte));
        }
        let [mut left, mut right] = state;
        for round in 1..=16u32 {
            let sum = round.wrapping_mul(0x9e37_79b9);
            let mix = |half: u32, a, b| {
                (half << 4).wrapping_add(a) ^ half.wrapping_add(sum) ^ (half >> 5).wrapping_add(b)
            };
            left = left.wrapping_add(mix(right, key[0], key[1]));
            right = right.wrapping_add(mix(left, key[2], key[3]));
        }
        state = [state[0].wrapping_add(left), state[1].wrapping_add(right)];
    }
    // The highest even value marks the end of a listing.
    (state[0] & !1).min(0xffff_fffc)
}
