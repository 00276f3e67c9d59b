//! Finds the folders that name some inodes.
//!
//! ext4 has no way from a file to its name. But both the image converter and the kernel tend to give
//! a file a number soon after that of its folder, so the folders with the nearest lower numbers are
//! read first. The search widens until it has every name, and at worst reads every folder.

use std::collections::{BTreeMap, BTreeSet};

use crate::Result;
use crate::filesystem::{Filesystem, ROOT};

/// For so many rounds, which is about the depth of a tree, only the nearest folder is read.
const NARROW_ROUNDS: u32 = 8;
const BATCH: usize = 1024;

/// `inodes`, and every folder above any of their names.
pub fn with_ancestors(fs: &Filesystem, inodes: BTreeSet<u32>) -> Result<BTreeSet<u32>> {
    // How many names each still lacks.
    let mut missing = BTreeMap::new();
    for &number in inodes.iter().filter(|&&it| it != ROOT) {
        let inode = fs.inode(number)?;
        missing.insert(number, if inode.is_directory() { 1 } else { inode.links() });
    }
    let (mut parents, mut holders) = (BTreeMap::from([(ROOT, ROOT)]), BTreeSet::new());
    let (mut unread, mut round) = (BTreeSet::from([ROOT]), 0u32);
    while !missing.is_empty() && !unread.is_empty() {
        let width = 1 << round.saturating_sub(NARROW_ROUNDS).min(12);
        // A folder that has changed is likely to hold others that have.
        let mut chosen: BTreeSet<u32> = unread.intersection(&inodes).copied().collect();
        let mut previous = None;
        for &number in missing.keys() {
            let nearest = unread.range(..number).rev().chain(unread.range(number..));
            let first = nearest.clone().next();
            if std::mem::replace(&mut previous, first) != first {
                chosen.extend(nearest.take(width));
            }
        }
        for batch in Vec::from_iter(chosen).chunks(BATCH) {
            fs.disks.prefetch(batch.iter().filter_map(|&folder| fs.inode_place(folder)))?;
            let mut blocks = Vec::new();
            for &folder in batch {
                unread.remove(&folder);
                let own = fs.directory_blocks(&fs.inode(folder)?)?;
                blocks.extend(own.into_iter().map(|block| (folder, block)));
            }
            for (index, &(folder, block)) in blocks.iter().enumerate() {
                if index % BATCH == 0 {
                    fs.prefetch(blocks[index..].iter().take(BATCH).map(|(_, block)| *block))?;
                }
                fs.read_entries(block, |entry| {
                    if entry.is_directory && !parents.contains_key(&entry.inode) {
                        parents.insert(entry.inode, folder);
                        unread.insert(entry.inode);
                    }
                    if let Some(names) = missing.get_mut(&entry.inode) {
                        *names = names.saturating_sub(1);
                        holders.insert(folder);
                    }
                })?;
            }
        }
        missing.retain(|_, names| *names > 0);
        round += 1;
    }
    let mut all = BTreeSet::new();
    for mut folder in holders {
        while all.insert(folder) {
            folder = parents.get(&folder).copied().unwrap_or(ROOT);
        }
    }
    all.extend(inodes);
    Ok(all)
}
