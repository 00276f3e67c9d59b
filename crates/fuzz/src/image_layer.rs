//! A tar applied to an ext4 file system writes no block twice, and leaves one that the editor can
//! take apart again.

use std::collections::BTreeMap;
use std::io;
use std::sync::LazyLock;

use coppice_ext4::{Disk, Editor};
use coppice_image::fuzzing::{Budget, MAX_UNPACKED, unpack};
use coppice_image::{Error, ErrorKind};

use crate::tars;

const BLOCK: usize = 4096;
/// Holes cost time, so the budget for them is small.
const BUDGET: u64 = 1 << 20;

/// The blocks that one edit wrote, by offset. `None` is a block of zeros.
pub(crate) type Changes = BTreeMap<u64, Option<Vec<u8>>>;

static BASE: LazyLock<Changes> = LazyLock::new(|| apply(&[], &tars::tree()).expect("a base"));

pub fn run(input: &[u8]) -> bool {
    match apply(&[&BASE], &tars::with_checksums(input)) {
        Ok(changes) => {
            // This reads every directory, and frees every inode and block.
            apply(&[&BASE, &changes], &tars::file(".wh..wh..opq", b"")).expect("an emptied root");
            true
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Invalid, "{error:?}");
            false
        }
    }
}

pub(crate) fn apply(below: &[&Changes], tar: &[u8]) -> Result<Changes, Error> {
    let mut disk = Memory { below, changes: Changes::new() };
    let mut editor = match below {
        [] => Editor::format(&mut disk, [1; 16])?,
        _ => Editor::open(&mut disk)?,
    };
    unpack(tar, &mut editor, &Budget::after(MAX_UNPACKED - BUDGET))?;
    let size = editor.finish(0)?;
    assert!(disk.changes.keys().all(|&offset| offset < size), "a block lies past the end");
    Ok(disk.changes)
}

struct Memory<'a> {
    below: &'a [&'a Changes],
    changes: Changes,
}

impl Memory<'_> {
    fn put(&mut self, offset: u64, block: Option<Vec<u8>>) {
        assert!(offset.is_multiple_of(BLOCK as u64));
        assert!(self.changes.insert(offset, block).is_none(), "{offset} is written twice");
    }
}

impl Disk for Memory<'_> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        for (offset, block) in (offset..).step_by(BLOCK).zip(buffer.chunks_mut(BLOCK)) {
            match self.below.iter().rev().find_map(|changes| changes.get(&offset)) {
                Some(Some(stored)) => block.copy_from_slice(stored),
                _ => block.fill(0),
            }
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        for (offset, block) in (offset..).step_by(BLOCK).zip(data.chunks(BLOCK)) {
            self.put(offset, Some(block.into()));
        }
        Ok(())
    }

    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()> {
        (offset..offset + length).step_by(BLOCK).for_each(|offset| self.put(offset, None));
        Ok(())
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    tars::layers()
}
