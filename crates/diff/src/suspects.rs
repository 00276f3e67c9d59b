//! From the blocks that differ to the inodes of the old file system that may differ.
//!
//! A new inode needs no such search: it has a name only if a folder has changed.

use std::collections::BTreeSet;

use crate::disks::BLOCK_LEN;
use crate::filesystem::{Filesystem, Geometry, ROOT};
use crate::ranges::Ranges;
use crate::{Result, le16};

/// The lower numbers are the file system's own, and but for the root have no name.
const FIRST_INODE: u32 = 11;
const BATCH: usize = 1024;

/// `None` if any inode may differ.
pub fn find(old: &Filesystem, new: &Filesystem) -> Result<Option<BTreeSet<u32>>> {
    let is_alike = old.geometry == new.geometry
        && old.groups.len() <= new.groups.len()
        && old.groups.iter().zip(&new.groups).all(|(a, b)| a.table == b.table);
    // Without a layer in common, reading the tables in full would cost more than walking the trees.
    if !is_alike || old.disks.differing.gaps(0..1 << 48).next().is_none() {
        return Ok(None);
    }
    let logged = old.logged.keys().chain(new.logged.keys()).map(|&block| block..block + 1);
    let dirty: Ranges = old.disks.differing.all().chain(logged).collect();
    let suspects = changed_inodes(old, new, &dirty)?;
    Ok(is_explained(old, new, &dirty, &suspects)?.then_some(suspects))
}

fn prefetch_both(
    old: &Filesystem,
    new: &Filesystem,
    blocks: impl Iterator<Item = u64>,
) -> Result<()> {
    Ok(old.disks.prefetch(blocks.flat_map(|block| [old.place(block), new.place(block)]))?)
}

fn changed_inodes(old: &Filesystem, new: &Filesystem, dirty: &Ranges) -> Result<BTreeSet<u32>> {
    let Geometry { group_inodes, inode_bytes, .. } = old.geometry;
    // Each block, with the number of its first inode.
    let mut blocks = Vec::new();
    for (group, index) in old.groups.iter().zip(0..) {
        let per_block = (BLOCK_LEN / usize::from(inode_bytes)) as u64;
        let first =
            |block| 1 + index * u64::from(group_inodes) + (block - group.table.start) * per_block;
        blocks.extend(dirty.within(group.table.clone()).flatten().map(|it| (it, first(it))));
    }
    let mut suspects = BTreeSet::new();
    for batch in blocks.chunks(BATCH) {
        prefetch_both(old, new, batch.iter().map(|(block, _)| *block))?;
        for &(block, first) in batch {
            let (before, after) = (old.block(block)?, new.block(block)?);
            let pairs = before.chunks(inode_bytes.into()).zip(after.chunks(inode_bytes.into()));
            let changed = pairs.zip(first..).filter(|((a, b), _)| le16(a, 26) > 0 && a != b);
            suspects.extend(changed.filter_map(|(_, number)| u32::try_from(number).ok()));
        }
    }
    suspects.retain(|&number| number == ROOT || number >= FIRST_INODE);
    Ok(suspects)
}

/// Whether each changed block that was in use belongs to a suspect, or to no file at all.
fn is_explained(
    old: &Filesystem,
    new: &Filesystem,
    dirty: &Ranges,
    suspects: &BTreeSet<u32>,
) -> Result<bool> {
    let one = |block| block..block + 1;
    let mut owned = [&old.journal[..], std::slice::from_ref(&old.header)].concat();
    for group in &old.groups {
        owned.extend(group.bitmaps.map(one).into_iter().chain([group.table.clone()]));
    }
    for &number in suspects {
        let inode = old.inode(number)?;
        let map = old.map(&inode)?;
        owned.extend(map.nodes.into_iter().chain(old.own_xattr_block(&inode)?).map(one));
        owned.extend(map.extents.into_iter().map(|it| it.blocks));
    }
    let (owned, size): (Ranges, _) = (owned.into_iter().collect(), old.geometry.group_blocks);
    let others: Ranges = dirty.all().flat_map(|range| owned.gaps(range)).collect();
    let groups = old.groups.iter().zip((0..).map(|index| index * size));
    let groups: Vec<_> = groups
        .filter(|(group, start)| !group.is_unused && others.touches(*start..start + size))
        .collect();
    old.prefetch(groups.iter().map(|(group, _)| group.bitmaps[0]))?;
    for (group, start) in groups {
        let bitmap = old.block(group.bitmaps[0])?;
        let was_used = |block: &u64| {
            let bit = usize::try_from(block - start).unwrap_or(0);
            bitmap[bit / 8] >> (bit % 8) & 1 == 1
        };
        let used: Vec<_> = others.within(start..start + size).flatten().filter(was_used).collect();
        for batch in used.chunks(BATCH) {
            prefetch_both(old, new, batch.iter().copied())?;
            for &block in batch {
                if old.block(block)? != new.block(block)? {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}
