//! The bytes of LSMT, overlaybd's layer format.
//!
//! ```text
//! header (4096) | data | index (16 bytes an entry) | gap | trailer (4096)
//! ```
//!
//! Upstream ignores the gap. Our layers keep their checksums there, see [`crate::checksums`].

use std::io;

use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use crate::{BLOCK, BLOCK_LEN, LayerId, checksums, error::ensure};

pub const SECTOR: u64 = 512;
/// The size of the header and of the trailer, and so where data starts.
pub const RECORD: u64 = size_of::<Record>() as u64;
/// Upstream's limit, padding included.
pub const MAX_STORED_ENTRIES: u64 = 1_000_000;
/// The most entries that stay within that limit once they are padded to whole blocks.
pub const MAX_ENTRIES: usize = 1_000_000 / ENTRIES_A_BLOCK * ENTRIES_A_BLOCK;
/// The most whole blocks that an entry's 14-bit sector count can hold.
pub const MAX_ENTRY_BLOCKS: u64 = 2047;

const ENTRIES_A_BLOCK: usize = BLOCK_LEN / size_of::<Entry>();
const MAGIC: [u8; 24] =
    *b"LSMT\0\x01\x02\0\x65\x7E\x63\xD2\x94\x44\x08\x4C\xA2\xD2\xC8\xEC\x4F\xCF\xAE\x8A";
const HEADER: u32 = 1;
const DATA_FILE: u32 = 1 << 1;
const SEALED: u32 = 1 << 2;
/// The user tag by which a layer promises a checksum table.
const CHECKSUMS_TAG: &[u8] = b"coppice:crc32c";

/// The header and the trailer.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    magic: [u8; 24],
    size: U32,
    flags: U32,
    pub index_offset: U64,
    pub index_entries: U64,
    pub virtual_size: U64,
    uuid: [u8; 37],
    parent_uuid: [u8; 37],
    reserved: [u8; 2],
    version: [u8; 2],
    user_tag: [u8; 256],
    padding: [u8; 3706],
}

impl Record {
    /// The header of a layer that is written once and for all.
    pub fn committed(id: LayerId, virtual_size: u64) -> Self {
        Self { flags: (HEADER | DATA_FILE | SEALED).into(), ..Self::writable(id, virtual_size) }
    }

    /// The header of a writable layer, which sealing leaves as it is.
    pub fn writable(id: LayerId, virtual_size: u64) -> Self {
        let mut header = Self {
            magic: MAGIC,
            size: 390.into(),
            flags: (HEADER | DATA_FILE).into(),
            virtual_size: virtual_size.into(),
            version: [1, 1],
            ..Self::new_zeroed()
        };
        header.uuid[..36].copy_from_slice(id.uuid().as_bytes());
        header.parent_uuid[..36].copy_from_slice(LayerId::from_bytes([0; 16]).uuid().as_bytes());
        header.user_tag[..CHECKSUMS_TAG.len()].copy_from_slice(CHECKSUMS_TAG);
        header
    }

    pub fn is_header(&self) -> bool {
        self.has_flags(HEADER | DATA_FILE, HEADER | DATA_FILE)
    }

    pub fn is_trailer(&self) -> bool {
        self.has_flags(HEADER | DATA_FILE | SEALED, DATA_FILE | SEALED)
    }

    fn has_flags(&self, mask: u32, flags: u32) -> bool {
        self.magic == MAGIC && self.flags.get() & mask == flags
    }

    pub fn promises_checksums(&self) -> bool {
        self.user_tag.starts_with(CHECKSUMS_TAG)
    }

    pub fn id(&self) -> Option<LayerId> {
        str::from_utf8(&self.uuid[..36]).ok()?.replace('-', "").parse().ok()
    }
}

/// A mapped range of the device, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub offset: u64,
    pub len: u64,
    /// The layer's place in its stack (8 bits) above the position in its file (56 bits). No data
    /// lies at position 0, so that stands for zeros.
    location: u64,
}

impl Segment {
    const POSITION_BITS: u32 = 56;

    pub fn new(offset: u64, len: u64, position: Option<u64>) -> Self {
        Self { offset, len, location: position.unwrap_or(0) }
    }

    pub fn end(&self) -> u64 {
        self.offset + self.len
    }

    /// Where the data lies in the layer's file, or `None` for zeros.
    pub fn position(&self) -> Option<u64> {
        Some(self.location % (1 << Self::POSITION_BITS)).filter(|&position| position != 0)
    }

    pub fn layer(&self) -> usize {
        (self.location >> Self::POSITION_BITS) as usize
    }

    pub fn in_layer(self, layer: usize) -> Self {
        Self { location: self.location | (layer as u64) << Self::POSITION_BITS, ..self }
    }

    /// The part within `from..to`, which must overlap this segment.
    pub fn clip(self, from: u64, to: u64) -> Self {
        let offset = from.max(self.offset);
        let skipped = if self.position().is_some() { offset - self.offset } else { 0 };
        Self { offset, len: to.min(self.end()) - offset, location: self.location + skipped }
    }
}

/// Adds `next` to an index, as part of the last entry if it continues that one.
pub fn push_joined(index: &mut Vec<Segment>, next: Segment) {
    match index.last_mut() {
        Some(last)
            if last.end() == next.offset
                && last.position().map(|position| position + last.len) == next.position()
                && last.len + next.len <= MAX_ENTRY_BLOCKS * BLOCK =>
        {
            last.len += next.len;
        }
        _ => index.push(next),
    }
}

/// An index entry as stored. All its numbers count sectors.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    /// The offset (50 bits), then the length (14).
    range: U64,
    /// The position (55 bits), the zeroed flag, then a tag (8) that means nothing on disk.
    mapping: U64,
}

impl Entry {
    const OFFSET_MASK: u64 = (1 << 50) - 1;
    const ZEROED: u64 = 1 << 55;
    const PADDING: Self = Self { range: U64::new(Self::OFFSET_MASK), mapping: U64::ZERO };

    fn new(segment: &Segment) -> Self {
        // Upstream refuses a zeroed entry unless its unused position lies in the data area too.
        let mapping = segment.position().map_or(Self::ZEROED | (RECORD / SECTOR), |at| at / SECTOR);
        let range = (segment.offset / SECTOR) | (segment.len / SECTOR) << 50;
        Self { range: range.into(), mapping: mapping.into() }
    }
}

/// Decodes and checks the index of a layer whose data ends at `data_end`.
pub fn decode_index(entries: &[Entry], data_end: u64) -> io::Result<Vec<Segment>> {
    ensure(data_end < 1 << Segment::POSITION_BITS, "it is impossibly large")?;
    let mut index = Vec::with_capacity(entries.len());
    let mut end = 0;
    for entry in entries {
        let (range, mapping) = (entry.range.get(), entry.mapping.get());
        if range & Entry::OFFSET_MASK == Entry::OFFSET_MASK {
            continue;
        }
        let (offset, len) = ((range & Entry::OFFSET_MASK) * SECTOR, (range >> 50) * SECTOR);
        let position = (mapping & Entry::ZEROED == 0).then(|| mapping % Entry::ZEROED * SECTOR);
        ensure(len > 0 && offset >= end, "its index is out of order")?;
        ensure(
            position.is_none_or(|at| at >= RECORD && at.saturating_add(len) <= data_end),
            "its index points outside its data",
        )?;
        end = offset + len;
        index.push(Segment::new(offset, len, position));
    }
    Ok(index)
}

/// All that follows the data in a layer of ours. `crcs` has one value for each stored block.
pub fn encode_tail(header: &Record, index: &[Segment], crcs: &[U32]) -> Vec<u8> {
    let padded = index.len().next_multiple_of(ENTRIES_A_BLOCK);
    let trailer = Record {
        flags: (DATA_FILE | SEALED).into(),
        index_offset: (RECORD + crcs.len() as u64 * BLOCK).into(),
        index_entries: (padded as u64).into(),
        ..header.clone()
    };
    let mut tail =
        Vec::with_capacity(padded * size_of::<Entry>() + size_of_val(crcs) + 3 * BLOCK_LEN);
    for entry in index.iter().map(Entry::new).chain(std::iter::repeat(Entry::PADDING)).take(padded)
    {
        tail.extend_from_slice(entry.as_bytes());
    }
    checksums::append(&mut tail, header, &trailer, crcs);
    tail.extend_from_slice(trailer.as_bytes());
    tail
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_have_upstreams_bytes() {
        let real = Segment::new(0, 8448 * SECTOR, Some(RECORD));
        assert_eq!(hex::encode(Entry::new(&real).as_bytes()), "00000000000000840800000000000000");
        let zeroed = Segment::new(SECTOR, SECTOR, None);
        assert_eq!(hex::encode(Entry::new(&zeroed).as_bytes()), "01000000000004000800000000008000");
        assert_eq!(hex::encode(Entry::PADDING.as_bytes()), "ffffffffffff03000000000000000000");
        assert_eq!(RECORD, 4096);
    }

    #[test]
    fn a_senseless_index_is_refused() {
        let decode = |segments: &[Segment]| {
            let entries: Vec<_> = segments.iter().map(Entry::new).collect();
            decode_index(&entries, 2 * BLOCK).unwrap_err().to_string()
        };
        let zeros = Segment::new(0, BLOCK, None);
        assert_eq!(decode(&[zeros, zeros]), "its index is out of order");
        assert_eq!(decode(&[Segment::new(0, 0, None)]), "its index is out of order");
        for position in [SECTOR, BLOCK + SECTOR] {
            let outside = Segment::new(0, BLOCK, Some(position));
            assert_eq!(decode(&[outside]), "its index points outside its data");
        }
    }
}
