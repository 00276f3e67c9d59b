//! Inodes and their contents, by number.

use std::io::{self, Read};
use std::ops::Range;

use zerocopy::{FromZeros, IntoBytes};

use crate::blocks::{Blocks, Disk};
use crate::directory::Directory;
use crate::error::{Error, Result};
use crate::extent::Tree;
use crate::groups::Groups;
use crate::inode::{Attributes, EXTENTS, INDEXED, Inode, Kind};
use crate::layout::{
    self, BLOCK, BLOCK_BYTES, GROUP_BLOCKS, INODE_SIZE, JOURNAL_BLOCKS, JOURNAL_INODE, MAX_INODES,
    MAX_SIZE, ROOT_INODE, get, narrow, put,
};
use crate::path::MAX_PATH;
use crate::superblock::{self, Superblock};
use crate::xattr;

/// File data is handled in pieces of this size. One that is all zeros becomes a hole.
const CHUNK: usize = 32 * BLOCK;
static ZEROS: [u8; CHUNK] = [0; CHUNK];

pub struct Volume<'a> {
    blocks: Blocks<'a>,
    groups: Groups,
    superblock: Superblock,
    /// Data blocks below this one belong to the previous state.
    first_new_block: u32,
    names_read: usize,
    chunk: Vec<u8>,
}

impl<'a> Volume<'a> {
    /// A file system with a journal, whose root inode is reserved but not yet written.
    pub fn format(disk: &'a mut dyn Disk, uuid: [u8; 16]) -> Result<Self> {
        let (mut blocks, mut groups) = (Blocks::new(disk), Groups::new());
        groups.mark_inode(ROOT_INODE, true, true);

        let mut journal = Inode::new(Kind::File);
        journal.set_attributes(Kind::File, &Attributes { mode: 0o600, ..Attributes::default() });
        journal.set_size(layout::offset(JOURNAL_BLOCKS));
        let extent = groups.take_blocks(JOURNAL_BLOCKS)?;
        blocks.write(extent.start, &superblock::journal(uuid))?;
        let mut tree = Tree::default();
        tree.push(0, extent);
        tree.store(&mut journal, &mut blocks, &mut groups)?;

        let mut this = Self::new(blocks, groups, Superblock::new(uuid, &journal));
        this.set_inode(JOURNAL_INODE, &journal)?;
        Ok(this)
    }

    pub fn open(disk: &'a mut dyn Disk) -> Result<Self> {
        let blocks = Blocks::new(disk);
        let superblock = Superblock::decode(&blocks.previous(0)?)?;
        let groups = Groups::load(&blocks, superblock.groups)?;
        Ok(Self::new(blocks, groups, superblock))
    }

    fn new(blocks: Blocks<'a>, groups: Groups, superblock: Superblock) -> Self {
        let first_new_block = groups.next_block();
        Self { blocks, groups, superblock, first_new_block, names_read: 0, chunk: vec![0; CHUNK] }
    }

    /// Returns the size of the disk.
    pub fn finish(mut self, free_bytes: u64) -> Result<u64> {
        self.groups.make_room(free_bytes)?;
        self.groups.store(&mut self.blocks, &mut self.superblock)?;
        self.blocks.update(0, &self.superblock.encode())?;
        self.blocks.flush()?;
        Ok(layout::offset(self.superblock.groups * GROUP_BLOCKS))
    }

    pub fn inode(&mut self, number: u32) -> Result<Inode> {
        let (block, at) = layout::inode_position(number);
        let bytes: [u8; INODE_SIZE as usize] = get(self.blocks.hold(block)?, at);
        Ok(zerocopy::transmute!(bytes))
    }

    pub fn set_inode(&mut self, number: u32, inode: &Inode) -> Result<()> {
        let (block, at) = layout::inode_position(number);
        put(self.blocks.hold(block)?, at, inode.as_bytes());
        Ok(())
    }

    pub fn add_inode(&mut self, kind: Kind, inode: &Inode) -> Result<u32> {
        let number = self.groups.take_inode(kind == Kind::Directory)?;
        self.set_inode(number, inode)?;
        Ok(number)
    }

    /// Drops one name of an inode, and with the last one the inode and its blocks.
    pub fn unlink(&mut self, number: u32, kind: Kind) -> Result<()> {
        let mut inode = self.inode(number)?;
        if kind != Kind::Directory && inode.links.get() > 1 {
            inode.links -= 1;
            return self.set_inode(number, &inode);
        }
        self.free_content(&mut inode)?;
        self.free_xattr_block(&mut inode)?;
        self.groups.mark_inode(number, kind == Kind::Directory, false);
        self.set_inode(number, &Inode::new_zeroed())
    }

    /// Inherited blocks are zeroed too, so that the raw disk does not give away deleted files.
    fn free(&mut self, inode: &mut Inode, blocks: Range<u32>) -> Result<()> {
        self.groups.free_blocks(blocks.clone())?;
        self.blocks.forget(blocks.clone());
        inode.count_blocks(-i64::from(blocks.end - blocks.start));
        if blocks.start < self.first_new_block { self.blocks.zero(blocks) } else { Ok(()) }
    }

    fn free_content(&mut self, inode: &mut Inode) -> Result<()> {
        let Tree { extents, nodes } = Tree::load(inode, &mut self.blocks)?;
        let nodes = nodes.into_iter().map(|node| node..node.saturating_add(1));
        let mut all = extents.into_iter().map(|extent| extent.blocks).chain(nodes);
        all.try_for_each(|blocks| self.free(inode, blocks))
    }

    fn free_xattr_block(&mut self, inode: &mut Inode) -> Result<()> {
        match std::mem::take(&mut inode.xattr_block).get() {
            0 => Ok(()),
            block => self.free(inode, block..block.saturating_add(1)),
        }
    }

    pub fn set_attributes(&mut self, inode: &mut Inode, kind: Kind, to: &Attributes) -> Result<()> {
        inode.set_attributes(kind, to);
        self.free_xattr_block(inode)?;
        if let Some(block) = xattr::encode(&to.xattrs, &mut inode.xattrs)? {
            let number = self.groups.take_blocks(1)?.start;
            *self.blocks.hold(number)? = block;
            inode.xattr_block = number.into();
            inode.count_blocks(1);
        }
        Ok(())
    }

    /// Streams `content` to new blocks, for an inode that has none.
    pub fn write_content(&mut self, inode: &mut Inode, content: &mut dyn Read) -> Result<()> {
        let mut tree = Tree::default();
        let mut size = 0;
        loop {
            let length = fill(content, &mut self.chunk).map_err(Error::Content)?;
            let mut logical: u32 = narrow(size / BLOCK_BYTES);
            size += length as u64;
            if size > MAX_SIZE {
                return Err(Error::Limit("4 TiB in one file"));
            }
            let padded = length.next_multiple_of(BLOCK);
            self.chunk[length..padded].fill(0);
            let mut data = if self.chunk[..padded] == ZEROS { &[] } else { &self.chunk[..padded] };
            while !data.is_empty() {
                let blocks = self.groups.take_blocks(narrow(data.len() / BLOCK))?;
                let (now, later) = data.split_at(blocks.len() * BLOCK);
                self.blocks.write(blocks.start, now)?;
                tree.push(logical, blocks.clone());
                logical += blocks.end - blocks.start;
                data = later;
            }
            if length < CHUNK {
                inode.set_size(size);
                return tree.store(inode, &mut self.blocks, &mut self.groups);
            }
        }
    }

    pub fn write_symlink(&mut self, inode: &mut Inode, target: &[u8]) -> Result<()> {
        if target.is_empty() || target.len() > MAX_PATH || target.contains(&0) {
            return Err(Error::Invalid("the symlink's target is empty, too long or has a NUL"));
        }
        inode.set_size(target.len() as u64);
        if target.len() < inode.map.len() {
            put(&mut inode.map, 0, target);
            return Ok(());
        }
        let extent = self.groups.take_blocks(1)?;
        let block = self.blocks.hold(extent.start)?;
        block.fill(0);
        put(block, 0, target);
        let mut tree = Tree::default();
        tree.push(0, extent);
        tree.store(inode, &mut self.blocks, &mut self.groups)
    }

    pub fn read_symlink(&mut self, number: u32) -> Result<Vec<u8>> {
        const DAMAGED: Error = Error::Damaged("symlink");
        let inode = self.inode(number)?;
        let bytes: &[u8] = if inode.flags.get() & EXTENTS == 0 {
            &inode.map
        } else {
            let block = Tree::load(&inode, &mut self.blocks)?.data().next();
            self.blocks.hold(block.ok_or(DAMAGED)?)?
        };
        let target = usize::try_from(inode.size()).ok().and_then(|size| bytes.get(..size));
        Ok(target.ok_or(DAMAGED)?.to_vec())
    }

    /// A directory as the previous state has it.
    pub fn read_directory(&mut self, number: u32) -> Result<Directory> {
        let mut directory = Directory::default();
        for block in Tree::load(&self.inode(number)?, &mut self.blocks)?.data() {
            directory.decode(&self.blocks.previous(block)?)?;
            // Hard links let names outnumber inodes, so their memory needs a bound of its own.
            if self.names_read + directory.entries.len() > MAX_INODES as usize {
                return Err(Error::Limit("4,000,000 names"));
            }
        }
        self.names_read += directory.entries.len();
        Ok(directory)
    }

    /// Writes a directory's final state, in place if its size is unchanged.
    pub fn write_directory(&mut self, number: u32, directory: &Directory) -> Result<()> {
        let content = directory.encode(number)?;
        let size = layout::offset(narrow(content.len()));
        let mut inode = self.inode(number)?;
        if inode.size() == size {
            let tree = Tree::load(&inode, &mut self.blocks)?;
            tree.data().zip(&content).try_for_each(|(at, block)| self.blocks.update(at, block))?;
        } else {
            self.free_content(&mut inode)?;
            self.write_content(&mut inode, &mut content.as_flattened())?;
        }
        inode.flags = (EXTENTS | if content.len() > 1 { INDEXED } else { 0 }).into();
        inode.links = directory.links().into();
        self.set_inode(number, &inode)
    }
}

/// Reads until `buffer` is full or `reader` ends, so that chunks do not depend on how data arrives.
fn fill(reader: &mut dyn Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match reader.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(length) => filled += length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
