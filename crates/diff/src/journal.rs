//! Reads the transactions that were committed and not yet written to their places. A disk that was
//! captured while it was mounted has its latest metadata only there.

use std::collections::BTreeMap;

use coppice_protocol::diff::JOURNAL_MAGIC;

use crate::disks::BLOCK_LEN;
use crate::extents::Extent;
use crate::filesystem::Filesystem;
use crate::{Result, field, join};

const HEADER: usize = 12;
const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const REVOKE: u32 = 5;
const WIDE: u32 = 0x2;
const CHECKSUM_2: u32 = 0x8;
const CHECKSUM_3: u32 = 0x10;
const KNOWN: u32 = 0x1 | WIDE | 0x4 | CHECKSUM_2 | CHECKSUM_3;
const ESCAPED: u16 = 0x1;
const SAME_UUID: u16 = 0x2;
const LAST_TAG: u16 = 0x8;
/// `mke2fs` makes none larger than 1 GiB.
const MAX_BLOCKS: u32 = 1 << 18;

/// The journal's copy of a block.
pub struct Logged {
    pub block: u64,
    /// The block begins as those of the journal do, and the copy has zeros there.
    pub is_escaped: bool,
}

fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(field(bytes, at))
}

pub fn replay(fs: &Filesystem, extents: &[Extent]) -> Result<BTreeMap<u64, Logged>> {
    let damaged = || fs.damaged("its journal");
    let place = |index: u64| {
        let extent = extents.get(extents.partition_point(|it| it.end() <= index));
        let place = extent.and_then(|it| Some(it.blocks.start + index.checked_sub(it.logical)?));
        place.ok_or_else(damaged)
    };
    let superblock = fs.block(place(0)?)?;
    let [length, first, mut sequence, start, features] =
        [0x10, 0x14, 0x18, 0x1c, 0x28].map(|at| be32(&superblock, at));
    let mut logged = BTreeMap::new();
    if start == 0 {
        return Ok(logged);
    } else if !(first..length).contains(&start) || length > MAX_BLOCKS || features & !KNOWN != 0 {
        return Err(damaged());
    }
    let (is_wide, has) = (features & WIDE != 0, |feature| usize::from(features & feature != 0));
    let tag_bytes = if has(CHECKSUM_3) == 1 { 16 } else { 8 + 4 * has(WIDE) + 2 * has(CHECKSUM_2) };
    let tags_end = BLOCK_LEN - 4 * has(CHECKSUM_2 | CHECKSUM_3);

    // It is a ring.
    let mut ring = (start..length).chain(first..start).map(|index| place(index.into()));
    let (mut copies, mut revoked, mut commits) = (Vec::new(), Vec::new(), 0);
    while let Some(number) = ring.next().transpose()? {
        // Many transactions are small ones, so reading on saves exchanges with the host.
        if !fs.disks.has(fs.side, number) {
            fs.prefetch(number..number + (2 + commits / 2).min(256))?;
        }
        let block = fs.block(number)?;
        if field(&block, 0) != JOURNAL_MAGIC || be32(&block, 8) != sequence {
            break;
        }
        match be32(&block, 4) {
            DESCRIPTOR => {
                let mut at = HEADER;
                while at + tag_bytes <= tags_end {
                    let flags = u16::from_be_bytes(field(&block, at + 6));
                    let target =
                        join(be32(&block, at), if is_wide { be32(&block, at + 8) } else { 0 });
                    let block = ring.next().ok_or_else(damaged)??;
                    copies.push((target, Logged { block, is_escaped: flags & ESCAPED != 0 }));
                    at += tag_bytes + if flags & SAME_UUID == 0 { 16 } else { 0 };
                    if flags & LAST_TAG != 0 {
                        break;
                    }
                }
            }
            REVOKE => {
                let records = block.get(HEADER + 4..be32(&block, HEADER) as usize);
                let number = |bytes: &[u8]| bytes.iter().fold(0, |n, &it| n << 8 | u64::from(it));
                revoked.extend(records.ok_or_else(damaged)?.chunks(4 << has(WIDE)).map(number));
            }
            COMMIT => {
                logged.extend(copies.drain(..).filter(|(target, _)| *target < 1 << 48));
                for block in revoked.drain(..) {
                    logged.remove(&block);
                }
                (sequence, commits) = (sequence.wrapping_add(1), commits + 1);
            }
            _ => break,
        }
    }
    Ok(logged)
}
