//! The blocks that a writable layer holds, from its first write until it is sealed.

use std::{
    fs::Permissions,
    io, iter,
    ops::Range,
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    sync::Arc,
};

use rustix::fs::FallocateFlags;
use zerocopy::little_endian::U32;

use super::{
    files::{Files, WRITABLE_MODE},
    map::{BlockMap, Place, Run, position},
};
use crate::{
    BLOCK, BLOCK_LEN, LayerId, crc,
    error::{damage, ensure},
    is_zero,
    lsmt::{self, Record, Segment},
};

/// What a block holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Zeros,
    Data {
        crc: u32,
    },
    /// A write to it may have been interrupted, so it holds whatever the file does.
    Unknown,
}

impl Content {
    pub fn of(block: &[u8]) -> Self {
        if is_zero(block) { Self::Zeros } else { Self::Data { crc: crc::of_block(block) } }
    }

    /// What each of some whole blocks holds.
    pub fn of_each(data: &[u8]) -> impl Iterator<Item = Self> {
        data.as_chunks().0.chunk_by(|a, b| is_zero(a) == is_zero(b)).flat_map(|run| {
            let (zeros, data) = if is_zero(&run[0]) { (run.len(), &[][..]) } else { (0, run) };
            iter::repeat_n(Self::Zeros, zeros)
                .chain(crc::of_blocks(data).map(|crc| Self::Data { crc }))
        })
    }
}

pub struct Upper {
    pub files: Arc<Files>,
    pub map: BlockMap,
    slots: Vec<Content>,
    /// How many of the slots are holes in the file.
    holes: u64,
    /// How many blocks of the stack below have been discarded, since this was opened.
    pub hidden: u64,
    /// The length of the log.
    records: u32,
}

impl Upper {
    pub fn create(folder: &Path, id: LayerId, size: u64) -> io::Result<Self> {
        Ok(Self::new(Files::create(folder, id, size)?, 0))
    }

    fn new(files: Files, records: u32) -> Self {
        let (files, map) = (Arc::new(files), BlockMap::default());
        Self { files, map, slots: Vec::new(), holes: 0, hidden: 0, records }
    }

    /// Reads only the log, so that guests go on at once however much they wrote.
    pub fn reopen(folder: &Path, id: LayerId, size: u64) -> io::Result<Option<Self>> {
        let Some((files, runs)) = Files::reopen(folder, id)? else { return Ok(None) };
        let mut upper = Self::new(files, runs.len().try_into().map_err(io::Error::other)?);
        for run in runs {
            let fits = run.count > 0 && u64::from(run.block) + u64::from(run.count) <= size / BLOCK;
            let in_order = run.place == Place::Zeroed || run.place == upper.next_slot();
            ensure(fits && in_order, "its log does not fit the device")?;
            if run.place != Place::Zeroed {
                upper.slots.resize(upper.slots.len() + run.count as usize, Content::Unknown);
            }
            upper.map.insert(run);
        }
        ensure(upper.files.data.metadata()?.len() >= upper.data_end(), "it is cut short")?;
        upper.unseal()?;
        Ok(Some(upper))
    }

    #[expect(clippy::cast_possible_truncation, reason = "a device has under 2^31 blocks")]
    fn slot_count(&self) -> u32 {
        self.slots.len() as u32
    }

    fn next_slot(&self) -> Place {
        Place::Slot(self.slot_count())
    }

    pub fn data_end(&self) -> u64 {
        position(self.slot_count())
    }

    /// The space that its blocks take.
    pub fn stored_bytes(&self) -> u64 {
        (u64::from(self.slot_count()) - self.holes) * BLOCK
    }

    /// Whether each of `blocks` takes space already, and so can be overwritten without more.
    pub fn stores(&self, mut blocks: Range<u32>) -> bool {
        blocks.all(|block| match self.map.run(block, block + 1).place {
            Place::Slot(slot) => self.slots[slot as usize] != Content::Zeros,
            Place::Below | Place::Zeroed => false,
        })
    }

    /// Reads and verifies whole slots, from `first` on.
    pub fn read(&self, buf: &mut [u8], first: u32) -> io::Result<()> {
        self.files.data.read_exact_at(buf, position(first))?;
        for (slot, content) in (first as usize..).zip(Content::of_each(buf)) {
            if self.slots[slot] != Content::Unknown && self.slots[slot] != content {
                return Err(damage(format!("its stored block {slot} fails its checksum")));
            }
        }
        Ok(())
    }

    /// Writes whole blocks from `block` on. `contents` describes each of them.
    pub fn write(
        &mut self,
        mut block: u32,
        mut data: &[u8],
        contents: &[Content],
    ) -> io::Result<()> {
        for mut alike in contents.chunk_by(|a, b| (*a == Content::Zeros) == (*b == Content::Zeros))
        {
            let end = block + u32::try_from(alike.len()).map_err(io::Error::other)?;
            while block < end {
                let run = self.map.run(block, end);
                let (bytes, described);
                (bytes, data) = data.split_at(run.count as usize * BLOCK_LEN);
                (described, alike) = alike.split_at(run.count as usize);
                self.write_run(run, bytes, described)?;
                block += run.count;
            }
        }
        Ok(())
    }

    /// Replaces the blocks of `run`, with nothing but zeros or nothing but data.
    fn write_run(&mut self, run: Run, data: &[u8], contents: &[Content]) -> io::Result<()> {
        match (run.place, contents[0] == Content::Zeros) {
            (Place::Slot(first), true) => self.punch(first, run.count)?,
            (Place::Slot(first), false) => {
                self.forget(first, run.count);
                self.files.data.write_all_at(data, position(first))?;
                self.slots[first as usize..][..contents.len()].copy_from_slice(contents);
            }
            (Place::Zeroed, true) => {}
            (Place::Below, true) => self.remap(Run { place: Place::Zeroed, ..run })?,
            (Place::Below | Place::Zeroed, false) => {
                self.files.data.write_all_at(data, self.data_end())?;
                self.remap(Run { place: self.next_slot(), ..run })?;
                self.slots.extend_from_slice(contents);
            }
        }
        Ok(())
    }

    /// Frees the slots of `blocks`. With `hide`, those that show the stack below become zeros too.
    pub fn zero(&mut self, mut blocks: Range<u32>, hide: bool) -> io::Result<()> {
        while !blocks.is_empty() {
            let run = self.map.run(blocks.start, blocks.end);
            match run.place {
                Place::Slot(first) => self.punch(first, run.count)?,
                Place::Below if hide => {
                    self.remap(Run { place: Place::Zeroed, ..run })?;
                    self.hidden += u64::from(run.count);
                }
                Place::Below | Place::Zeroed => {}
            }
            blocks.start += run.count;
        }
        Ok(())
    }

    /// Makes slots read as zeros, and gives their space back if the file system can.
    fn punch(&mut self, first: u32, count: u32) -> io::Result<()> {
        self.forget(first, count);
        let (file, len) = (&self.files.data, u64::from(count) * BLOCK);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if rustix::fs::fallocate(file, punch, position(first), len).is_err() {
            let write_zeros = |slot| file.write_all_at(&[0; BLOCK_LEN], position(slot));
            (first..first + count).try_for_each(write_zeros)?;
        }
        self.slots[first as usize..][..count as usize].fill(Content::Zeros);
        self.holes += u64::from(count);
        Ok(())
    }

    /// Call it before changing slots: if that fails half way, they hold whatever the file does.
    fn forget(&mut self, first: u32, count: u32) {
        for slot in &mut self.slots[first as usize..][..count as usize] {
            self.holes -= u64::from(*slot == Content::Zeros);
            *slot = Content::Unknown;
        }
    }

    fn remap(&mut self, run: Run) -> io::Result<()> {
        self.files.record(self.records, run)?;
        self.records += 1;
        self.map.insert(run);
        Ok(())
    }

    /// The sorted index. It first reads the slots whose content is not known.
    pub fn index(&mut self) -> io::Result<Vec<Segment>> {
        let mut block = [0; BLOCK_LEN];
        for (slot, content) in (0..).zip(&mut self.slots) {
            if *content == Content::Unknown {
                self.files.data.read_exact_at(&mut block, position(slot))?;
                *content = Content::of(&block);
                self.holes += u64::from(*content == Content::Zeros);
            }
        }
        let mut index = Vec::new();
        self.map.iter().for_each(|(block, place)| {
            let stored = match place {
                Place::Slot(slot) if self.slots[slot as usize] != Content::Zeros => Some(slot),
                _ => None,
            };
            let segment = Segment::new(u64::from(block) * BLOCK, BLOCK, stored.map(position));
            lsmt::push_joined(&mut index, segment);
        });
        Ok(index)
    }

    /// Turns the data file into a sealed layer with `index`.
    pub fn seal(&self, header: &Record, index: &[Segment]) -> io::Result<()> {
        let crcs = self.slots.iter().map(|content| match content {
            Content::Data { crc } => U32::new(*crc),
            // No entry of the index points at these slots, so their checksums are never read.
            Content::Zeros | Content::Unknown => U32::ZERO,
        });
        let tail = lsmt::encode_tail(header, index, &crcs.collect::<Vec<_>>());
        let (file, end) = (&self.files.data, self.data_end() + tail.len() as u64);
        file.write_all_at(&tail, self.data_end())?;
        // A failed write may have left bytes further on, and the trailer must come last.
        if file.metadata()?.len() > end {
            file.set_len(end)?;
        }
        file.set_permissions(Permissions::from_mode(0o400))
    }

    /// Undoes any part of [`seal`](Self::seal).
    pub fn unseal(&self) -> io::Result<()> {
        self.files.data.set_permissions(Permissions::from_mode(WRITABLE_MODE))?;
        self.files.data.set_len(self.data_end())
    }
}
