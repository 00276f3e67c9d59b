//! A sealed layer is reported as damaged, or reads the same in pieces and through each wrapper.

use std::fs;
use std::io::Cursor;
use std::sync::Arc;

use coppice_layers::zfile::{self, Codec};
use coppice_layers::{BLOCK, Error, Extent, Layer, LayerDir, LayerId, Stack};

use crate::tars;

/// The size of LSMT's header and of its trailer.
const RECORD: usize = 4096;
/// Where those keep the index's offset and its number of entries, and the user tag.
const INDEX_OFFSET: usize = 32;
const INDEX_ENTRIES: usize = 40;
const USER_TAG: usize = 134;
const ENTRY: usize = 16;
/// How much is read around the start of an extent.
const WINDOW: usize = 6000;

pub fn run(input: &[u8]) -> bool {
    let mut blob = tars::with_checksums(input);
    mend_footer(&mut blob);
    let found = read(blob.clone());
    if found.is_some() && blob.starts_with(b"LSMT\0") && !blob[257..].starts_with(b"ustar") {
        assert_eq!(read(tars::file("layer", &compress(&blob, Codec::Lz4))), found);
    }
    found.is_some()
}

/// The first extents, each with the bytes around its start. `None` if the layer is damaged.
fn read(blob: Vec<u8>) -> Option<Vec<(Extent, Vec<u8>)>> {
    let layer = Arc::new(unless_damaged(Layer::open("input", blob))?);
    let is_intact = unless_damaged(layer.verify()).is_some();
    let stack = Stack::new(vec![layer.clone()]).expect("a stack");
    let doubled = stack.under(vec![layer]).expect("a stack");
    assert!(doubled.extents().eq(stack.extents()));
    let mut end = 0;
    for extent in stack.extents() {
        assert!(extent.len > 0 && extent.offset >= end);
        end = extent.offset + extent.len;
    }
    assert!(end <= stack.size());

    let mut found = Vec::new();
    for extent in stack.extents().take(8) {
        let start = extent.offset.saturating_sub(100);
        let (mut whole, mut pieces) = (vec![1; WINDOW], vec![2; WINDOW]);
        if unless_damaged(stack.read_at(&mut whole, start)).is_none() {
            assert!(!is_intact, "a verified layer cannot be read");
            return None;
        }
        for (offset, piece) in (start..).step_by(2500).zip(pieces.chunks_mut(2500)) {
            doubled.read_at(piece, offset).expect("a part of what was read");
        }
        assert_eq!(pieces, whole);
        found.push((extent, whole));
    }
    is_intact.then_some(found)
}

fn unless_damaged<T>(result: Result<T, Error>) -> Option<T> {
    result.inspect_err(|error| assert!(matches!(error, Error::Damaged { .. }), "{error:?}")).ok()
}

/// Makes the checksum of header, index and trailer right, so that changes to them get past it.
fn mend_footer(blob: &mut [u8]) -> Option<()> {
    let (body, trailer) = blob.split_last_chunk_mut::<RECORD>()?;
    let (body, footer) = body.split_last_chunk_mut::<16>()?;
    let index = body.get(field(trailer, INDEX_OFFSET)..)?;
    let index = index.get(..field(trailer, INDEX_ENTRIES).checked_mul(ENTRY)?)?;
    let crc = [body.get(..RECORD)?, index, trailer].into_iter().fold(0, crc32c::crc32c_append);
    footer.starts_with(b"CPCECRCS").then(|| footer[12..].copy_from_slice(&crc.to_le_bytes()))
}

fn field(record: &[u8], at: usize) -> usize {
    usize::from_le_bytes(*record[at..].first_chunk().expect("a whole record"))
}

fn compress(blob: &[u8], codec: Codec) -> Vec<u8> {
    let mut packed = Cursor::new(Vec::new());
    zfile::compress(&blob.to_vec(), &mut packed, codec, 4096).expect("a write to memory");
    packed.into_inner()
}

/// A layer of 16 blocks with three entries: data, zeros and data.
pub(crate) fn sealed() -> Vec<u8> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let (dir, id) =
        (LayerDir::open(folder.path()).expect("a folder"), LayerId::from_bytes([1; 16]));
    let mut writer = dir.writer(id, 16 * BLOCK).expect("a writer");
    writer.write(0, &[[1; RECORD], [0; RECORD]].concat()).expect("a write");
    writer.write(5 * BLOCK, &[2; RECORD]).expect("a write");
    writer.finish().expect("a layer");
    fs::read(dir.file(id)).expect("the layer's file")
}

pub fn seeds() -> Vec<Vec<u8>> {
    let ours = sealed();
    // As upstream writes it, with no checksums, and with one entry of padding.
    let mut trailer = ours[ours.len() - RECORD..].to_vec();
    let mut bare = ours[..field(&trailer, INDEX_OFFSET) + 4 * ENTRY].to_vec();
    trailer[INDEX_ENTRIES..][..8].copy_from_slice(&4u64.to_le_bytes());
    (bare[USER_TAG], trailer[USER_TAG]) = (0, 0);
    bare.extend(trailer);

    let (lz4, zstd) = (compress(&bare, Codec::Lz4), compress(&ours, Codec::Zstd));
    // ZFiles with no digests, whose layout is in the header (flag 8) or only in the trailer.
    let undigested = |header_flags: u8| {
        let (mut blob, trailer) = (lz4.clone(), lz4.len() - 512);
        (blob[32], blob[trailer + 32]) = (header_flags, 6);
        blob
    };
    let pax = [tars::pax(&[("size", &zstd.len().to_string())]), tars::file("layer", &zstd)];
    vec![
        undigested(3 | 8),
        undigested(3),
        tars::file("layer", &lz4),
        pax.concat(),
        zstd,
        ours,
        bare,
    ]
}
