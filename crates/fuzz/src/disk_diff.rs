//! Whatever is written to a disk's blocks, the quick comparison lists the paths that a walk of both
//! whole trees does. So a guest cannot hide a change by going around its file system.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::LazyLock;

use coppice_diff::{Host, compare};
use coppice_protocol::diff::{Detail, Difference, Job, Piece, Scope, Side};

use crate::image_layer::{Changes, apply};
use crate::tars;

const BLOCK: usize = 4096;
/// Longer contents are not read, and count as changed.
const LONGEST: u64 = 1 << 16;

/// A disk, and the one after another layer.
static DISKS: LazyLock<[Changes; 2]> = LazyLock::new(|| {
    let old = apply(&[], &tars::plain().concat()).expect("a base");
    let layer = [tars::file("a/b/new", b"x"), tars::file(".wh.l", b"")].concat();
    let new = apply(&[&old], &layer).expect("a layer");
    [old.clone(), old.into_iter().chain(new).collect()]
});

struct Disks {
    sides: [Changes; 2],
    found: RefCell<BTreeSet<Vec<u8>>>,
}

impl Disks {
    fn byte(&self, side: Side, offset: u64) -> u8 {
        let within = offset % BLOCK as u64;
        let block = self.sides[side as usize].get(&(offset - within)).and_then(Option::as_ref);
        block.map_or(0, |block| block[usize::try_from(within).expect("a small number")])
    }

    fn content(&self, side: Side, pieces: &[Piece]) -> Option<Vec<u8>> {
        let bytes = |piece: &Piece| match piece {
            _ if piece.bytes() > LONGEST => None,
            Piece::Stored(range) => Some(range.clone().map(|at| self.byte(side, at)).collect()),
            _ => Some((0..piece.bytes()).map(|_| 0).collect()),
        };
        Some(pieces.iter().map(bytes).collect::<Option<Vec<Vec<_>>>>()?.concat())
    }

    fn paths(&self, differing: Vec<Range<u64>>) -> Option<BTreeSet<Vec<u8>>> {
        let compared =
            compare(self, Job { differing, scope: Scope::everything(), detail: Detail::File });
        Some(self.found.take()).filter(|_| compared.is_ok())
    }
}

impl Host for Disks {
    fn read(&self, blocks: Vec<(Side, Range<u64>)>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for (side, block) in
            blocks.into_iter().flat_map(|(side, all)| all.map(move |it| (side, it)))
        {
            let stored = self.sides[side as usize].get(&(block * BLOCK as u64));
            bytes.extend(stored.and_then(Option::as_deref).unwrap_or(&[0; BLOCK]));
        }
        Ok(bytes)
    }

    fn found(&self, Difference { path, unless_equal, .. }: Difference) -> io::Result<()> {
        let is_equal = unless_equal.is_some_and(|[old, new]| {
            self.content(Side::Old, &old)
                .is_some_and(|old| Some(old) == self.content(Side::New, &new))
        });
        self.found.borrow_mut().extend((!is_equal).then_some(path));
        Ok(())
    }
}

/// The input is the content of the new disk's stored blocks, one after another.
pub fn run(input: &[u8]) -> bool {
    let [old, mut new] = DISKS.clone();
    for (block, bytes) in new.values_mut().flatten().zip(input.chunks(BLOCK)) {
        block[..bytes.len()].copy_from_slice(bytes);
    }
    let written = new.iter().filter(|&(offset, block)| old.get(offset) != Some(block));
    let differing = written.map(|(offset, _)| offset / BLOCK as u64).map(|it| it..it + 1).collect();
    let disks = Disks { sides: [old, new], found: RefCell::default() };
    let (Some(quick), Some(whole)) =
        (disks.paths(differing), disks.paths(std::iter::once(0..u64::MAX).collect()))
    else {
        return false;
    };
    assert_eq!(quick, whole);
    assert!(*input != *seeds()[0] || quick.iter().eq([&b"/a/b/new"[..], b"/l"]), "{quick:?}");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![DISKS[1].values().flatten().flatten().copied().collect()]
}
