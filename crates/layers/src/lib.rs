//! The overlaybd layer format: read, write, stack, seal and merge.
//!
//! A [`Layer`] is one sealed file that maps some ranges of a virtual device. A [`Stack`] reads
//! several as one device, and a [`Writable`] takes writes on top of a stack until it is sealed into
//! a layer itself. Layers live in a [`LayerDir`] under their [`LayerId`].
//!
//! `docs/layers.md` gives the stored formats.

mod checksums;
mod crc;
mod dir;
mod disk;
mod error;
mod id;
mod layer;
mod lsmt;
mod source;
mod sparse;
mod stack;
pub mod tar;
mod writable;
mod writer;
pub mod zfile;

pub use dir::LayerDir;
pub use disk::Space;
pub use error::{Error, Result, is_damage};
pub use id::LayerId;
pub use layer::{Layer, has_block_checksums};
pub use source::{FileSource, Source};
pub use sparse::{CHUNK, CachedFile, Fetch, REPAIRS, Wanted, chunks_of};
pub use stack::{Extent, MAX_LAYERS, Stack};
pub use writable::{Usage, Writable};
pub use writer::LayerWriter;

/// The unit of allocation and of checksums, in bytes.
pub const BLOCK: u64 = 4096;
/// The largest device that can be written, in bytes. It keeps block numbers within 31 bits.
pub const MAX_SIZE: u64 = 1 << 42;

pub const BLOCK_LEN: usize = to_usize(BLOCK);

#[expect(clippy::cast_possible_truncation, reason = "only 64-bit hosts are supported")]
const fn to_usize(value: u64) -> usize {
    const { assert!(usize::BITS == u64::BITS) };
    value as usize
}

fn is_zero(block: &[u8]) -> bool {
    block == [0; BLOCK_LEN]
}

/// Checks the size of a device that is about to be written.
fn check_size(size: u64) -> Result<()> {
    if size.is_multiple_of(BLOCK) && size <= MAX_SIZE {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a device of {size} bytes is impossible: it must be whole {BLOCK}-byte blocks, 4 TiB at most"
    )))
}

/// Checks that a range is made of whole `unit`s and lies within a device of `size` bytes.
fn check_range(offset: u64, len: u64, unit: u64, size: u64) -> Result<()> {
    let problem = if !offset.is_multiple_of(unit) || !len.is_multiple_of(unit) {
        format!("are not aligned to {unit}")
    } else if offset.checked_add(len).is_none_or(|end| end > size) {
        format!("lie outside a device of {size} bytes")
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("{len} bytes at {offset} {problem}")))
}
