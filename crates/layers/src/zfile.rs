//! ZFile, overlaybd's seekable compression.
//!
//! ```text
//! header (512) | blocks, each compressed by itself | their stored lengths | trailer (512)
//! ```

use std::{
    io::{self, Seek, Write},
    ops::Range,
};

use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use crate::{
    Source,
    error::{damage, ensure},
    source::{read_value, read_values},
    to_usize,
};

const MAGIC: [u8; 24] = *b"ZFile\0\x01\0tuji.yyf@Alibaba";
const RECORD: u64 = size_of::<Record>() as u64;
const HEADER: u64 = 1;
const DATA_FILE: u64 = 1 << 1;
const SEALED: u64 = 1 << 2;
const HEADER_IS_FINAL: u64 = 1 << 3;
const HAS_DIGESTS: u64 = 1 << 4;
const BLOCK_SEED: u32 = 100_007;
/// 256 GiB in blocks of the usual size. It bounds the memory that a table takes.
const MAX_BLOCKS: u64 = 1 << 26;
const ZSTD_LEVEL: i32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Lz4 = 1,
    Zstd = 2,
}

/// The header and the trailer. Old writers left stray bytes in the unused fields.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    magic: [u8; 24],
    size: U32,
    digest: U32,
    flags: U64,
    table_offset: U64,
    blocks: U64,
    original_size: U64,
    table_crc: U32,
    reserved: U32,
    block_size: U32,
    codec: u8,
    level: u8,
    uses_dictionary: u8,
    reserved_too: [u8; 5],
    dictionary_size: U32,
    has_block_crcs: u8,
    padding: [u8; 423],
}

impl Record {
    fn has(&self, flags: u64) -> bool {
        self.flags.get() & flags == flags
    }

    /// This record with `flags`, and the digest that goes with them.
    fn signed(&self, flags: u64) -> Self {
        let mut record = Self { flags: flags.into(), digest: U32::ZERO, ..self.clone() };
        record.digest = raw_crc(0, record.as_bytes()).into();
        record
    }

    fn read(source: &dyn Source, offset: u64) -> io::Result<Self> {
        let record: Self = read_value(source, offset)?;
        let intact =
            !record.has(HAS_DIGESTS) || record.signed(record.flags.get()).digest == record.digest;
        ensure(record.magic == MAGIC && intact, "its ZFile header or trailer is corrupt")?;
        Ok(record)
    }

    fn trailer(source: &dyn Source) -> io::Result<Self> {
        let record = Self::read(source, source.size().saturating_sub(RECORD))?;
        ensure(!record.has(HEADER) && record.has(DATA_FILE | SEALED), "its ZFile is unsealed")?;
        Ok(record)
    }
}

/// CRC-32C without the usual inversions on entry and exit.
fn raw_crc(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

/// Reads through a ZFile, and returns anything else as it is.
pub(crate) fn unwrap(source: Box<dyn Source>) -> io::Result<Box<dyn Source>> {
    let is_zfile = read_value::<[u8; 24]>(&*source, 0)? == MAGIC;
    Ok(if is_zfile { Box::new(Reader::open(source)?) } else { source })
}

/// Whether a ZFile starts at `offset`, and has a checksum for each block.
pub(crate) fn has_block_crcs(source: &dyn Source, offset: u64) -> bool {
    Record::read(source, offset).is_ok_and(|header| header.has_block_crcs != 0)
}

/// The original bytes of a ZFile.
pub struct Reader {
    source: Box<dyn Source>,
    table: Table,
}

/// Where a ZFile's blocks lie, and how to expand them.
pub struct Table {
    codec: Codec,
    block_size: usize,
    size: u64,
    has_block_crcs: bool,
    /// Where each block starts, and where the last one ends.
    bounds: Vec<u64>,
}

impl Reader {
    pub fn open(source: Box<dyn Source>) -> io::Result<Self> {
        let mut record = Record::read(&*source, 0)?;
        ensure(record.has(HEADER), "its ZFile starts with a trailer")?;
        if !record.has(HEADER_IS_FINAL) {
            record = Record::trailer(&*source)?;
        }
        Ok(Self { table: Table::read(&record, &*source, record.table_offset.get())?, source })
    }
}

impl Table {
    /// How many bytes the table and the trailer take in a ZFile of `original_size`.
    pub fn tail_len(original_size: u64, block_size: u32) -> u64 {
        4 * original_size.div_ceil(block_size.into()) + RECORD
    }

    /// Reads it from just those bytes.
    pub fn from_tail(tail: &dyn Source) -> io::Result<Self> {
        Self::read(&Record::trailer(tail)?, tail, 0)
    }

    fn read(record: &Record, source: &dyn Source, offset: u64) -> io::Result<Self> {
        let codec = match record.codec {
            1 => Codec::Lz4,
            2 => Codec::Zstd,
            other => return Err(damage(format!("its ZFile uses the unknown codec {other}"))),
        };
        let (block_size, blocks) = (u64::from(record.block_size.get()), record.blocks.get());
        let size = record.original_size.get();
        ensure(
            (512..=65536).contains(&block_size)
                && blocks <= MAX_BLOCKS
                && blocks == size.div_ceil(block_size),
            "its ZFile has an impossible block size or count",
        )?;

        let table: Vec<U32> = read_values(source, blocks, offset)?;
        ensure(
            !record.has(HAS_DIGESTS) || raw_crc(0, table.as_bytes()) == record.table_crc.get(),
            "its ZFile jump table fails its checksum",
        )?;
        let has_block_crcs = record.has_block_crcs != 0;
        let plausible = if has_block_crcs { 5 } else { 1 }..=2 * block_size;
        let mut end = RECORD + u64::from(record.dictionary_size.get());
        let mut bounds = vec![end];
        for stored in table.iter().map(|stored| u64::from(stored.get())) {
            ensure(plausible.contains(&stored), "its ZFile has a block of impossible length")?;
            end += stored;
            bounds.push(end);
        }
        ensure(end <= record.table_offset.get(), "its ZFile blocks run into the jump table")?;
        Ok(Self { codec, block_size: to_usize(block_size), size, has_block_crcs, bounds })
    }

    fn blocks(&self, original: &Range<u64>) -> io::Result<Range<usize>> {
        if original.start > original.end || original.end > self.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (start, end) = (to_usize(original.start), to_usize(original.end));
        Ok(start / self.block_size..end.div_ceil(self.block_size))
    }

    /// The bytes of the ZFile that hold a range of the original.
    pub fn stored(&self, original: &Range<u64>) -> io::Result<Range<u64>> {
        self.blocks(original).map(|blocks| self.bounds[blocks.start]..self.bounds[blocks.end])
    }

    /// Fills `buf` with the original at `offset`, from the bytes that [`Self::stored`] named.
    pub fn expand(&self, stored: &[u8], buf: &mut [u8], offset: u64) -> io::Result<()> {
        let blocks = self.blocks(&(offset..offset.saturating_add(buf.len() as u64)))?;
        let (start, end) = (to_usize(offset), to_usize(offset) + buf.len());
        let base = self.bounds[blocks.start];
        let at = |block: usize| to_usize(self.bounds[block] - base);
        let (mut scratch, mut zstd) = (vec![0; self.block_size], None);
        for block in blocks {
            let first = block * self.block_size;
            let original = &mut scratch[..self.block_size.min(to_usize(self.size) - first)];
            (stored.get(at(block)..at(block + 1)))
                .and_then(|stored| self.expand_block(stored, original, &mut zstd))
                .ok_or_else(|| damage(format!("its ZFile block {block} is corrupt")))?;
            let (from, to) = (first.max(start), end.min(first + original.len()));
            buf[from - start..to - start].copy_from_slice(&original[from - first..to - first]);
        }
        Ok(())
    }

    /// Checks one stored block and expands it to fill `out`. `zstd` is made on first use.
    fn expand_block(
        &self,
        mut stored: &[u8],
        out: &mut [u8],
        zstd: &mut Option<zstd::bulk::Decompressor<'static>>,
    ) -> Option<()> {
        if self.has_block_crcs {
            let (body, crc) = stored.split_last_chunk()?;
            (raw_crc(BLOCK_SEED, body) == u32::from_le_bytes(*crc)).then_some(())?;
            stored = body;
        }
        let len = match self.codec {
            Codec::Lz4 => lz4_flex::block::decompress_into(stored, out).ok()?,
            Codec::Zstd => zstd.get_or_insert_default().decompress_to_buffer(stored, out).ok()?,
        };
        (len == out.len()).then_some(())
    }
}

impl Source for Reader {
    fn size(&self) -> u64 {
        self.table.size
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let range = self.table.stored(&(offset..offset.saturating_add(buf.len() as u64)))?;
        // One request for all the blocks, since the source may be remote.
        let stored: Vec<u8> = read_values(&*self.source, range.end - range.start, range.start)?;
        self.table.expand(&stored, buf, offset)
    }

    fn repair(&self, ranges: Vec<Range<u64>>) -> io::Result<bool> {
        let stored = ranges.iter().map(|range| self.table.stored(range));
        self.source.repair(stored.collect::<io::Result<_>>()?)
    }
}

/// Writes `original` as a ZFile from the start of `out`, with every checksum that the format has.
///
/// `block_size` is a power of two from 4096 to 32768: the sizes that upstream reads reliably.
pub fn compress(
    original: &dyn Source,
    mut out: impl Write + Seek,
    codec: Codec,
    block_size: u32,
) -> io::Result<()> {
    out.rewind()?;
    let record = write(original, &mut out, codec, block_size)?;
    out.rewind()?;
    out.write_all(record.signed(HEADER | DATA_FILE | HEADER_IS_FINAL | HAS_DIGESTS).as_bytes())?;
    out.flush()
}

/// Like [`compress`], in one pass: only the trailer locates the table. Returns the bytes written.
pub fn stream(
    original: &dyn Source,
    out: impl Write,
    codec: Codec,
    block_size: u32,
) -> io::Result<u64> {
    let record = write(original, out, codec, block_size)?;
    Ok(record.table_offset.get() + Table::tail_len(original.size(), block_size))
}

fn write(
    original: &dyn Source,
    mut out: impl Write,
    codec: Codec,
    block_size: u32,
) -> io::Result<Record> {
    if !block_size.is_power_of_two() || !(4096..=32768).contains(&block_size) {
        let reason = format!("ZFile block size {block_size} is not a power of two in 4096..=32768");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
    }
    let mut record = Record {
        magic: MAGIC,
        size: 96.into(),
        block_size: block_size.into(),
        codec: codec as u8,
        has_block_crcs: 1,
        ..Record::new_zeroed()
    };
    out.write_all(record.signed(HEADER | DATA_FILE | HAS_DIGESTS).as_bytes())?;

    let mut zstd = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
    let mut scratch = vec![0; block_size as usize];
    let mut table = Vec::<U32>::new();
    for offset in (0..original.size()).step_by(scratch.len()) {
        let block = &mut scratch[..to_usize((original.size() - offset).min(block_size.into()))];
        original.read_at(block, offset)?;
        let mut stored = match codec {
            Codec::Lz4 => lz4_flex::block::compress(block),
            Codec::Zstd => zstd.compress(block)?,
        };
        stored.extend(raw_crc(BLOCK_SEED, &stored).to_le_bytes());
        out.write_all(&stored)?;
        table.push(u32::try_from(stored.len()).map_err(io::Error::other)?.into());
    }

    record.table_offset = table.iter().fold(RECORD, |end, len| end + u64::from(len.get())).into();
    record.blocks = (table.len() as u64).into();
    record.original_size = original.size().into();
    record.table_crc = raw_crc(0, table.as_bytes()).into();
    out.write_all(table.as_bytes())?;
    out.write_all(record.signed(DATA_FILE | SEALED | HAS_DIGESTS).as_bytes())?;
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_match_the_check_values() {
        assert_eq!(raw_crc(0, b"123456789"), 0x58E3_FA20);
        assert_eq!(raw_crc(BLOCK_SEED, b"123456789"), 0x3C9B_D4E0);
        assert_eq!(RECORD, 512);
    }
}
