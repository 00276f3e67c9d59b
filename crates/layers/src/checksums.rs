//! The checksums that our layers keep between the LSMT index and the trailer.
//!
//! ```text
//! CRC-32C of each stored block, in file order | zeros | footer (16), ending on a block boundary
//! ```
//!
//! The footer's checksum covers the header, the index and the trailer. The table needs none of its
//! own, since damage to it fails the block it speaks of, so it can be read a page at a time.

use std::{io, ops::Range, sync::OnceLock};

use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian::U32};

use crate::{
    BLOCK, BLOCK_LEN, Source, crc,
    error::{damage, ensure},
    lsmt::{RECORD, Record},
    source::{read_value, read_values},
    to_usize,
};

const MAGIC: [u8; 8] = *b"CPCECRCS";
const VERSION: u32 = 1;
/// Checksums that are loaded together: 4 KiB of table for 4 MiB of data.
const PAGE: u64 = 1024;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Footer {
    magic: [u8; 8],
    version: U32,
    metadata_crc: U32,
}

fn metadata_crc(header: &Record, index: &[u8], trailer: &Record) -> U32 {
    [header.as_bytes(), index, trailer.as_bytes()].into_iter().fold(0, crc32c::crc32c_append).into()
}

/// Adds the table and the footer to `tail`, which holds the encoded index.
pub fn append(tail: &mut Vec<u8>, header: &Record, trailer: &Record, crcs: &[U32]) {
    let metadata_crc = metadata_crc(header, tail, trailer);
    tail.extend_from_slice(crcs.as_bytes());
    let end = (tail.len() + size_of::<Footer>()).next_multiple_of(BLOCK_LEN);
    tail.resize(end - size_of::<Footer>(), 0);
    tail.extend(Footer { magic: MAGIC, version: VERSION.into(), metadata_crc }.as_bytes());
}

/// The checksums of an open layer.
pub struct Table {
    offset: u64,
    blocks: u64,
    pages: Box<[OnceLock<Box<[U32]>>]>,
}

impl Table {
    /// Checks a layer's metadata and finds its table. Upstream's layers have none.
    pub fn open(
        source: &dyn Source,
        header: &Record,
        index: &[u8],
        trailer: &Record,
    ) -> io::Result<Option<Self>> {
        if !header.promises_checksums() && !trailer.promises_checksums() {
            return Ok(None);
        }
        let footer_at = source.size() - RECORD - size_of::<Footer>() as u64;
        let footer: Footer = read_value(source, footer_at)?;
        ensure(footer.magic == MAGIC, "its checksum table is lost")?;
        if footer.version != VERSION {
            let found = footer.version;
            return Err(damage(format!("its checksum table has version {found}, not {VERSION}")));
        }
        ensure(
            footer.metadata_crc == metadata_crc(header, index, trailer),
            "its header, index or trailer fails its checksum",
        )?;
        let data_end = trailer.index_offset.get();
        let (offset, blocks) = (data_end + index.len() as u64, (data_end - RECORD) / BLOCK);
        ensure(
            data_end.is_multiple_of(BLOCK) && offset + 4 * blocks <= footer_at,
            "its checksum table does not cover its data",
        )?;
        let pages = (0..blocks.div_ceil(PAGE)).map(|_| OnceLock::new()).collect();
        Ok(Some(Self { offset, blocks, pages }))
    }

    /// Reads and verifies any range of the data area.
    pub fn read_at(&self, source: &dyn Source, buf: &mut [u8], position: u64) -> io::Result<()> {
        let skip = to_usize(position % BLOCK);
        if skip != 0 || !buf.len().is_multiple_of(BLOCK_LEN) {
            let mut whole = vec![0; (skip + buf.len()).next_multiple_of(BLOCK_LEN)];
            self.read_at(source, &mut whole, position - position % BLOCK)?;
            buf.copy_from_slice(&whole[skip..][..buf.len()]);
            return Ok(());
        }
        source.read_at(buf, position)?;
        for (number, crc) in ((position - RECORD) / BLOCK..).zip(crc::of_blocks(buf.as_chunks().0))
        {
            // The loaded page may hold damage that has been repaired since.
            if crc != self.expected(source, number)?
                && crc != read_value::<U32>(source, self.offset + 4 * number)?.get()
            {
                return Err(damage(format!("its stored block {number} fails its checksum")));
            }
        }
        Ok(())
    }

    /// Where the checksums of a range of the data area lie.
    pub fn range_for(&self, data: &Range<u64>) -> Range<u64> {
        let (first, end) = ((data.start - RECORD) / BLOCK, (data.end - RECORD).div_ceil(BLOCK));
        self.offset + 4 * first..self.offset + 4 * end
    }

    fn expected(&self, source: &dyn Source, block: u64) -> io::Result<u32> {
        let cell = &self.pages[to_usize(block / PAGE)];
        let page = match cell.get() {
            Some(page) => page,
            None => {
                let first = block - block % PAGE;
                let count = PAGE.min(self.blocks - first);
                let page = read_values(source, count, self.offset + 4 * first)?;
                cell.get_or_init(|| page.into())
            }
        };
        Ok(page[to_usize(block % PAGE)].get())
    }
}
