//! Where each written block of a writable layer is.

use std::{collections::BTreeMap, ops::Range};

use crate::{BLOCK, lsmt::RECORD};

/// Blocks that are mapped together: 1 KiB of map for 1 MiB of device.
const CHUNK: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Not written: the stack below has it.
    Below,
    /// Only ever written with zeros.
    Zeroed,
    /// In this block of the data file.
    Slot(u32),
}

impl Place {
    /// The place of the block that is `blocks` further along the same run.
    pub fn advanced(self, blocks: u32) -> Self {
        match self {
            Self::Slot(slot) => Self::Slot(slot + blocks),
            other => other,
        }
    }

    pub fn encode(self) -> u32 {
        match self {
            Self::Below => 0,
            Self::Zeroed => 1,
            Self::Slot(slot) => slot + 2,
        }
    }

    pub fn decode(value: u32) -> Self {
        match value {
            0 => Self::Below,
            1 => Self::Zeroed,
            _ => Self::Slot(value - 2),
        }
    }
}

/// Where a slot starts in the data file.
pub fn position(slot: u32) -> u64 {
    RECORD + u64::from(slot) * BLOCK
}

/// Consecutive blocks in consecutive places.
#[derive(Clone, Copy)]
pub struct Run {
    pub block: u32,
    pub count: u32,
    pub place: Place,
}

/// A sparse array, so that a lookup is cheap and sealing needs no sort.
#[derive(Default)]
pub struct BlockMap(BTreeMap<u32, Box<[u32; CHUNK as usize]>>);

impl BlockMap {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn get(&self, block: u32) -> Place {
        let chunk = self.0.get(&(block / CHUNK));
        chunk.map_or(Place::Below, |chunk| Place::decode(chunk[(block % CHUNK) as usize]))
    }

    /// The longest run that starts at `block` and stops by `end`.
    pub fn run(&self, block: u32, end: u32) -> Run {
        let place = self.get(block);
        let stop = (block + 1..end).find(|&next| self.get(next) != place.advanced(next - block));
        Run { block, count: stop.unwrap_or(end) - block, place }
    }

    /// The parts of `blocks` in which anything may have been written.
    pub fn written_in(&self, blocks: Range<u32>) -> Vec<Range<u32>> {
        let chunks = self.0.range(blocks.start / CHUNK..blocks.end.div_ceil(CHUNK));
        let clip = |start: u32| start.max(blocks.start)..(start + CHUNK).min(blocks.end);
        chunks.map(|(number, _)| clip(number * CHUNK)).collect()
    }

    pub fn insert(&mut self, run: Run) {
        for (step, block) in (0..run.count).zip(run.block..) {
            let chunk = self.0.entry(block / CHUNK).or_insert_with(|| Box::new([0; _]));
            chunk[(block % CHUNK) as usize] = run.place.advanced(step).encode();
        }
    }

    /// Every written block, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = (u32, Place)> {
        let places = self.0.iter().flat_map(|(number, chunk)| {
            (number * CHUNK..).zip(chunk.iter().map(|&value| Place::decode(value)))
        });
        places.filter(|&(_, place)| place != Place::Below)
    }
}
