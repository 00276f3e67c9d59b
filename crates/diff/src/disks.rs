//! The raw blocks of both disks, and a cache of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use coppice_protocol::diff::{BLOCK, MAX_READ, Side};

use crate::Host;
use crate::ranges::Ranges;

pub const BLOCK_LEN: usize = 4096;
const MAX_CACHED: usize = 32_768;

pub type Block = Rc<[u8]>;

pub struct Disks<'a> {
    pub host: &'a dyn Host,
    pub differing: Ranges,
    cache: RefCell<BTreeMap<(Side, u64), Block>>,
}

impl<'a> Disks<'a> {
    pub fn new(host: &'a dyn Host, differing: Ranges) -> Self {
        Self { host, differing, cache: RefCell::default() }
    }

    /// A block that is equal on both disks is read only from the old one.
    pub fn key(&self, side: Side, block: u64) -> (Side, u64) {
        (if self.differing.touches(block..block + 1) { side } else { Side::Old }, block)
    }

    /// Reads blocks in one exchange with the host. It may leave some out if there are very many.
    pub fn prefetch(&self, blocks: impl IntoIterator<Item = (Side, u64)>) -> io::Result<()> {
        let keys = blocks.into_iter().map(|(side, block)| self.key(side, block));
        let missing = keys.filter(|key| !self.cache.borrow().contains_key(key));
        let mut missing: Vec<_> = (0..MAX_READ).zip(missing).map(|(_, key)| key).collect();
        if missing.is_empty() {
            return Ok(());
        }
        missing.sort_unstable();
        missing.dedup();
        let runs = missing.chunk_by(|a, b| *b == (a.0, a.1 + 1));
        let run = |run: &[(Side, u64)]| (run[0].0, run[0].1..run[0].1 + run.len() as u64);
        let (bytes, mut cache) =
            (self.host.read(runs.map(run).collect())?, self.cache.borrow_mut());
        if cache.len() > MAX_CACHED {
            cache.clear();
        }
        cache.extend(missing.into_iter().zip(bytes.chunks_exact(BLOCK_LEN).map(Block::from)));
        Ok(())
    }

    pub fn has(&self, side: Side, block: u64) -> bool {
        self.cache.borrow().contains_key(&self.key(side, block))
    }

    pub fn block(&self, side: Side, block: u64) -> io::Result<Block> {
        let cached = || self.cache.borrow().get(&self.key(side, block)).cloned();
        if let Some(block) = cached() {
            return Ok(block);
        }
        self.prefetch([(side, block)])?;
        cached().ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    /// Whether these bytes are sure to be equal on both disks.
    pub fn is_shared(&self, bytes: &Range<u64>) -> bool {
        !self.differing.touches(bytes.start / BLOCK..bytes.end.div_ceil(BLOCK))
    }
}
