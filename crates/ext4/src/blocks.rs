//! The disk, and the metadata blocks held in memory until an edit ends.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use crate::error::{Error, Result};
use crate::layout::{BLOCK, Block, offset};

const MAX_HELD: usize = (2 << 30) / BLOCK;

/// The previous state of a disk, and the changes that make the next.
///
/// Offsets and lengths are multiples of 4 KiB. Each block is written or zeroed at most once.
pub trait Disk {
    /// Reads the previous state, which is all zeros past its end.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()>;
    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()>;
}

pub struct Blocks<'a> {
    disk: &'a mut dyn Disk,
    held: BTreeMap<u32, Box<Block>>,
}

impl<'a> Blocks<'a> {
    pub fn new(disk: &'a mut dyn Disk) -> Self {
        Self { disk, held: BTreeMap::new() }
    }

    /// A block as the previous state has it.
    pub fn previous(&self, number: u32) -> Result<Block> {
        let mut block = [0; BLOCK];
        self.disk.read(offset(number), &mut block).map_err(Error::Disk)?;
        Ok(block)
    }

    /// A block that is kept in memory, with any changes made to it, until `flush`.
    pub fn hold(&mut self, number: u32) -> Result<&mut Block> {
        if self.held.len() >= MAX_HELD {
            return Err(Error::Limit("2 GiB of metadata in one layer"));
        }
        if !self.held.contains_key(&number) {
            self.held.insert(number, Box::new(self.previous(number)?));
        }
        Ok(self.held.get_mut(&number).expect("just inserted"))
    }

    /// Drops the changes to these blocks.
    pub fn forget(&mut self, numbers: Range<u32>) {
        self.held.extract_if(numbers, |_, _| true).for_each(drop);
    }

    pub fn write(&mut self, first: u32, data: &[u8]) -> Result<()> {
        self.disk.write(offset(first), data).map_err(Error::Disk)
    }

    pub fn zero(&mut self, numbers: Range<u32>) -> Result<()> {
        let length = offset(numbers.end - numbers.start);
        self.disk.zero(offset(numbers.start), length).map_err(Error::Disk)
    }

    /// Writes a block's final content, unless the previous state has it already.
    pub fn update(&mut self, number: u32, block: &Block) -> Result<()> {
        if self.previous(number)? == *block { Ok(()) } else { self.write(number, block) }
    }

    pub fn flush(&mut self) -> Result<()> {
        let held = std::mem::take(&mut self.held);
        held.into_iter().try_for_each(|(number, block)| self.update(number, &block))
    }
}
