//! The bytes of the two disks that are compared.

use std::io::{self, Read};
use std::ops::Range;

use coppice_layers::{LayerDir, LayerId, Stack};
use coppice_model::Result;
use coppice_protocol::diff::{BLOCK, JOURNAL_MAGIC, Piece, Side};

const BLOCK_LEN: usize = 4096;
const CHUNK: usize = 64 * BLOCK_LEN;

pub(super) struct Disks([Stack; 2]);

impl Disks {
    /// Also returns the blocks in which they may differ. It blocks.
    pub(super) fn open(
        dir: &LayerDir,
        [old, new]: &[Vec<LayerId>; 2],
    ) -> Result<(Self, Vec<Range<u64>>)> {
        let this = Self([dir.stack(old)?, dir.stack(new)?]);
        let shared = old.iter().zip(new).take_while(|(a, b)| a == b).count();
        if shared == 0 {
            return Ok((this, std::iter::once(0..u64::MAX).collect()));
        }
        let own = dir.stack(&[&old[shared..], &new[shared..]].concat())?;
        let blocks =
            |it: coppice_layers::Extent| it.offset / BLOCK..(it.offset + it.len).div_ceil(BLOCK);
        let mut differing: Vec<_> = own.extents().map(blocks).collect();
        // After a merge both have layers of their own, which hold much the same.
        if shared < old.len() {
            differing = this.unequal(differing)?;
        }
        // The smaller disk's layers may have cut off what only the larger one has.
        let [a, b] = this.0.each_ref().map(|it| it.size() / BLOCK);
        differing.extend((a != b).then(|| a.min(b)..a.max(b)));
        Ok((this, differing))
    }

    fn unequal(&self, ranges: Vec<Range<u64>>) -> Result<Vec<Range<u64>>> {
        let (mut unequal, mut buffers) = (Vec::<Range<u64>>::new(), [[0; BLOCK_LEN]; 2]);
        for block in ranges.into_iter().flatten() {
            for (stack, buffer) in self.0.iter().zip(&mut buffers) {
                stack.read_at(buffer, block * BLOCK)?;
            }
            match unequal.last_mut() {
                _ if buffers[0] == buffers[1] => {}
                Some(last) if last.end == block => last.end += 1,
                _ => unequal.push(block..block + 1),
            }
        }
        Ok(unequal)
    }

    pub(super) fn size(&self, side: Side) -> u64 {
        self.0[side as usize].size()
    }

    pub(super) fn content<'a>(&'a self, side: Side, pieces: &'a [Piece]) -> Content<'a> {
        Content { stack: &self.0[side as usize], pieces, done: 0 }
    }

    /// A file that is larger than its disk is not read, and counts as changed.
    pub(super) fn are_equal(&self, [old, new]: &[Vec<Piece>; 2]) -> io::Result<bool> {
        let (mut old, mut new) = (self.content(Side::Old, old), self.content(Side::New, new));
        let (mut left, mut buffers) = (length(new.pieces), [Vec::new(), Vec::new()]);
        let mut is_equal = left == length(old.pieces) && left <= self.size(Side::New);
        while is_equal && left > 0 {
            let count = usize::try_from(left).unwrap_or(CHUNK).min(CHUNK);
            for (content, buffer) in [&mut old, &mut new].into_iter().zip(&mut buffers) {
                buffer.resize(count, 0);
                content.read_exact(buffer)?;
            }
            (is_equal, left) = (buffers[0] == buffers[1], left - count as u64);
        }
        Ok(is_equal)
    }
}

pub(super) fn length(pieces: &[Piece]) -> u64 {
    pieces.iter().map(Piece::bytes).fold(0, u64::saturating_add)
}

pub(super) struct Content<'a> {
    stack: &'a Stack,
    pieces: &'a [Piece],
    /// Of the first piece.
    done: u64,
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let [piece, later @ ..] = self.pieces {
            let left = usize::try_from(piece.bytes() - self.done).unwrap_or(usize::MAX);
            if left == 0 {
                (self.pieces, self.done) = (later, 0);
                continue;
            }
            let count = left.min(buffer.len());
            let part = &mut buffer[..count];
            match piece {
                Piece::Stored(range) => {
                    self.stack.read_at(part, range.start + self.done).map_err(io::Error::other)?;
                }
                Piece::Zeros(_) => part.fill(0),
                Piece::Magic(bytes) => {
                    part.copy_from_slice(
                        &JOURNAL_MAGIC[usize::from(*bytes).min(4) - left..][..count],
                    );
                }
            }
            self.done += count as u64;
            return Ok(count);
        }
        Ok(0)
    }
}
