use std::{
    fs::File,
    io::{self, BufWriter, Write},
    mem,
    os::unix::fs::FileExt,
};

use zerocopy::{IntoBytes, little_endian::U32};

use crate::{
    BLOCK, BLOCK_LEN, Error, LayerDir, LayerId, Result, check_range, check_size, crc,
    disk::start_writeback,
    is_zero,
    lsmt::{self, MAX_ENTRIES, MAX_ENTRY_BLOCKS, RECORD, Record, Segment},
    to_usize,
};

/// Small writes are gathered up to this size.
const BUFFER: usize = 256 << 10;
/// The most that [`LayerWriter::copy`] holds in memory.
const COPY_CHUNK: u64 = 1 << 20;
/// The file system's free space is checked each time that this many bytes have been stored.
const ROOM_CHECK: u64 = 4 << 20;

/// Writes a new sealed layer. Its file has no name until [`finish`](Self::finish), so neither
/// dropping the writer nor a crash leaves anything behind.
pub struct LayerWriter {
    dir: LayerDir,
    virtual_size: u64,
    /// Parts that reached the limit on entries.
    full: Vec<(LayerId, File)>,
    part: Part,
    /// A write failed half way, so the file and the index may disagree.
    broken: bool,
}

/// One layer file in the making.
struct Part {
    id: LayerId,
    header: Box<Record>,
    file: BufWriter<File>,
    index: Vec<Segment>,
    crcs: Vec<U32>,
}

impl Part {
    fn new(dir: &LayerDir, id: LayerId, virtual_size: u64) -> io::Result<Self> {
        let header = Box::new(Record::committed(id, virtual_size));
        let mut file = BufWriter::with_capacity(BUFFER, dir.unnamed_file()?);
        file.write_all(header.as_bytes())?;
        Ok(Self { id, header, file, index: Vec::new(), crcs: Vec::new() })
    }

    fn close(mut self) -> io::Result<(LayerId, File)> {
        self.index.sort_unstable_by_key(|segment| segment.offset);
        if let Some(pair) = self.index.windows(2).find(|pair| pair[0].end() > pair[1].offset) {
            let reason = format!("the block at {} was written twice", pair[1].offset);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        self.file.write_all(&lsmt::encode_tail(&self.header, &self.index, &self.crcs))?;
        Ok((self.id, self.file.into_inner()?))
    }
}

impl LayerWriter {
    pub(crate) fn new(dir: LayerDir, id: LayerId, virtual_size: u64) -> Result<Self> {
        check_size(virtual_size)?;
        let part = Part::new(&dir, id, virtual_size).map_err(|e| Error::io("create", id, e))?;
        Ok(Self { dir, virtual_size, full: Vec::new(), part, broken: false })
    }

    /// Adds whole blocks, in any order and each at most once. Blocks of zeros store no data.
    pub fn write(&mut self, mut offset: u64, data: &[u8]) -> Result<()> {
        check_range(offset, data.len() as u64, BLOCK, self.virtual_size)?;
        for piece in data.chunks(to_usize(MAX_ENTRY_BLOCKS * BLOCK)) {
            let blocks = piece.as_chunks::<BLOCK_LEN>().0;
            for run in blocks.chunk_by(|a, b| is_zero(a) == is_zero(b)) {
                let len = run.len() as u64 * BLOCK;
                self.add(offset, len, (!is_zero(&run[0])).then_some(run.as_flattened()))?;
                offset += len;
            }
        }
        Ok(())
    }

    /// Makes whole blocks read as zeros, whatever the layers below hold.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<()> {
        check_range(offset, len, BLOCK, self.virtual_size)?;
        pieces(offset, len, MAX_ENTRY_BLOCKS * BLOCK)
            .try_for_each(|(offset, len)| self.add(offset, len, None))
    }

    /// Adds a range of any length, which `read` supplies piece by piece.
    pub(crate) fn copy(
        &mut self,
        offset: u64,
        len: u64,
        read: impl Fn(&mut [u8], u64) -> Result<()>,
    ) -> Result<()> {
        let mut buf = vec![0; to_usize(len.min(COPY_CHUNK))];
        pieces(offset, len, COPY_CHUNK).try_for_each(|(offset, len)| {
            let piece = &mut buf[..to_usize(len)];
            read(piece, offset)?;
            self.write(offset, piece)
        })
    }

    /// Changes the size of the device, for a writer that learns it late. It must cover all that was
    /// written, and the layer must still be one file.
    pub fn set_size(&mut self, virtual_size: u64) -> Result<()> {
        check_size(virtual_size)?;
        let part = &mut self.part;
        if !self.full.is_empty() || part.index.iter().any(|segment| segment.end() > virtual_size) {
            let id = part.id;
            return Err(Error::Invalid(format!(
                "cannot resize layer {id} to {virtual_size} bytes"
            )));
        }
        self.virtual_size = virtual_size;
        part.header.virtual_size = virtual_size.into();
        let header = part.header.as_bytes();
        let written = part.file.flush().and_then(|()| part.file.get_ref().write_all_at(header, 0));
        self.broken |= written.is_err();
        written.map_err(|error| Error::io("write", part.id, error))
    }

    /// Starts sending what has been written to the disk, so that a later sync has less to wait for.
    pub fn write_behind(&self) {
        start_writeback(self.part.file.get_ref());
    }

    /// Whether nothing has been written or zeroed.
    pub fn is_empty(&self) -> bool {
        self.full.is_empty() && self.part.index.is_empty()
    }

    /// Puts the layer in its folder, unsynced, and returns its ID. Past LSMT's limit on entries
    /// there are several layers, to be stacked in the order given.
    ///
    /// An intact layer that already has the ID is kept, and a damaged one is replaced.
    pub fn finish(mut self) -> Result<Vec<LayerId>> {
        let id = self.part.id;
        if self.broken {
            return Err(Error::Invalid(format!("cannot finish layer {id} after a failed write")));
        }
        self.full.push(self.part.close().map_err(|error| Error::io("finish", id, error))?);
        // Publish the first part last, so that whoever finds it finds the other parts too.
        for (id, file) in self.full.iter().rev() {
            self.dir.publish(*id, file).map_err(|error| Error::io("store", id, error))?;
        }
        Ok(self.full.iter().map(|(id, _)| *id).collect())
    }

    /// Adds one entry's worth of data, or of zeros.
    fn add(&mut self, offset: u64, len: u64, data: Option<&[u8]>) -> Result<()> {
        self.try_add(offset, len, data).map_err(|error| {
            self.broken = true;
            Error::io("write", self.part.id, error)
        })
    }

    fn try_add(&mut self, offset: u64, len: u64, data: Option<&[u8]>) -> io::Result<()> {
        if self.part.index.len() == MAX_ENTRIES {
            let next = Part::new(&self.dir, self.part.id.overflow(), self.virtual_size)?;
            self.full.push(mem::replace(&mut self.part, next).close()?);
        }
        let part = &mut self.part;
        let position = data.map(|_| RECORD + part.crcs.len() as u64 * BLOCK);
        if let Some((data, position)) = data.zip(position) {
            if position / ROOM_CHECK != (position + len) / ROOM_CHECK {
                self.dir.ensure_room(len)?;
            }
            part.file.write_all(data)?;
            part.crcs.extend(crc::of_blocks(data.as_chunks().0).map(U32::new));
        }
        lsmt::push_joined(&mut part.index, Segment::new(offset, len, position));
        Ok(())
    }
}

/// Cuts a range into offsets and lengths of at most `most` bytes.
fn pieces(offset: u64, len: u64, most: u64) -> impl Iterator<Item = (u64, u64)> {
    let end = offset + len;
    (offset..end).step_by(to_usize(most)).map(move |start| (start, most.min(end - start)))
}
