//! A stack of layers and the next one, as the disk of the file-system editor.

use std::io::{self, BufReader, Read};

use coppice_ext4::{Disk, Editor};
use coppice_layers::{BLOCK, LayerDir, LayerId, LayerWriter, MAX_SIZE, Stack};

use crate::blob::Budget;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::unpack::unpack_plain;

/// Keeps a layer within the 1,000,000 entries of one file, with room for the cuts in long runs.
const MAX_RUNS: u32 = 900_000;
const ZEROS: [u8; 4096] = [0; 4096];

/// Writes layer `id` to go above `layers`, so that a guest can store at least `free_bytes`. Returns
/// the size of the disk. Blocks.
///
/// Only a disk that was converted here can grow, and only until it is mounted. Any other keeps its
/// size, under an empty layer.
pub fn grow(dir: &LayerDir, layers: &[LayerId], free_bytes: u64, id: LayerId) -> Result<u64> {
    let mut disk = LayerDisk::new(dir, layers, id)?;
    let size = match Editor::open(&mut disk).and_then(|editor| editor.finish(free_bytes)) {
        Err(coppice_ext4::Error::Foreign) => disk.previous_size(),
        size => size?,
    };
    disk.finish(size).map(|()| size)
}

/// How many of `layers`, from the bottom, were converted here and hold nothing that a guest wrote.
/// A guest's first mount changes the superblock, and that is all that this reads. Blocks.
pub fn count_converted(dir: &LayerDir, layers: &[LayerId]) -> Result<usize> {
    for count in 0..layers.len() {
        let (stack, mut block) = (dir.stack(&layers[..=count]).map_err(Error::store)?, ZEROS);
        stack.read_at(&mut block, 0).map_err(Error::store)?;
        if !coppice_ext4::is_editable(&block) {
            return Ok(count);
        }
    }
    Ok(layers.len())
}

/// Writes layer `id`, which adds the files in a tar to converted `layers`, or to an empty file
/// system if there are none. Returns the size of the disk. Blocks.
pub fn add_files(dir: &LayerDir, layers: &[LayerId], tar: impl Read, id: LayerId) -> Result<u64> {
    let mut disk = LayerDisk::new(dir, layers, id)?;
    let mut editor = match layers {
        [] => Editor::format(&mut disk, Digest::of(id.to_string()).half())?,
        _ => Editor::open(&mut disk)?,
    };
    unpack_plain(BufReader::with_capacity(1 << 17, tar), &mut editor, &Budget::after(0))?;
    let size = editor.finish(0)?;
    disk.finish(size).map(|()| size)
}

pub(crate) struct LayerDisk<'a> {
    dir: &'a LayerDir,
    previous: Stack,
    writer: LayerWriter,
    /// How many runs of data or of zeros the layer has.
    runs: u32,
    /// Where the last run ends, and whether it is of zeros.
    last: Option<(u64, bool)>,
}

impl<'a> LayerDisk<'a> {
    pub fn new(dir: &'a LayerDir, below: &[LayerId], id: LayerId) -> Result<Self> {
        let previous = dir.stack(below).map_err(Error::store)?;
        let writer = dir.writer(id, MAX_SIZE).map_err(Error::store)?;
        Ok(Self { dir, previous, writer, runs: 0, last: None })
    }

    pub fn previous_size(&self) -> u64 {
        self.previous.size()
    }

    /// Makes the layer appear, and survive a power cut.
    pub fn finish(mut self, size: u64) -> Result<()> {
        if self.runs > MAX_RUNS {
            return Err(Error::invalid(format!("it changes more than {MAX_RUNS} runs of blocks")));
        }
        self.writer.set_size(size).map_err(Error::store)?;
        self.writer.finish().and_then(|ids| self.dir.sync(&ids)).map_err(Error::store)
    }

    fn count(&mut self, offset: u64, length: u64, zeros: bool) {
        self.runs = self.runs.saturating_add((self.last != Some((offset, zeros))).into());
        self.last = Some((offset + length, zeros));
    }
}

impl Disk for LayerDisk<'_> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Ok(self.previous.read_at(buffer, offset)?)
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        for (index, block) in (0..).zip(data.chunks(ZEROS.len())) {
            self.count(offset + index * BLOCK, BLOCK, block == ZEROS);
        }
        Ok(self.writer.write(offset, data)?)
    }

    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.count(offset, length, true);
        Ok(self.writer.zero(offset, length)?)
    }
}
