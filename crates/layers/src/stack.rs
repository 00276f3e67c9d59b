use std::{fmt, ops::Range, sync::Arc};

use crate::{Error, Layer, Result, lsmt::Segment, to_usize};

/// The most layers that upstream stacks.
pub const MAX_LAYERS: usize = 255;

/// A range of the device that some layer maps, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    /// The range reads as zeros and has no stored data.
    pub zeroed: bool,
}

/// Sealed layers read as one device, through one merged index.
#[derive(Clone, Default)]
pub struct Stack {
    layers: Vec<Arc<Layer>>,
    index: Vec<Segment>,
    size: u64,
}

impl Stack {
    /// Stacks `layers`, bottom first.
    pub fn new(layers: Vec<Arc<Layer>>) -> Result<Self> {
        Self::default().under(layers)
    }

    /// This stack with `above` on top, which costs one pass over the merged index.
    pub fn under(&self, above: Vec<Arc<Layer>>) -> Result<Self> {
        let depth = self.layers.len() + above.len();
        if depth > MAX_LAYERS {
            let reason = format!("a stack of {depth} layers is over the limit of {MAX_LAYERS}");
            return Err(Error::Invalid(reason));
        }
        let size = above.iter().map(|layer| layer.virtual_size()).rfind(|&size| size != 0);
        let size = size.unwrap_or(self.size);
        let mut index = merge(&above, self.layers.len());
        if !self.index.is_empty() {
            index = overlay(&self.index, &index);
        }
        index.truncate(index.partition_point(|segment| segment.offset < size));
        if let Some(last) = index.last_mut() {
            *last = last.clip(0, size);
        }
        index.shrink_to_fit();
        Ok(Self { layers: self.layers.iter().cloned().chain(above).collect(), index, size })
    }

    /// The size of the device: that of the highest layer that gives one.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// Fills `buf` from any offset. What no layer maps reads as zeros, past the end too.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        self.read_with(buf, offset, |_, _, _| false)
    }

    /// Like [`Self::read_at`], but `copy` is asked first for each run of stored data. It gets the
    /// number of the layer, the buffer and its offset in the device, and says if it filled that.
    pub fn read_with(
        &self,
        buf: &mut [u8],
        offset: u64,
        copy: impl Fn(usize, &mut [u8], u64) -> bool,
    ) -> Result<()> {
        let end = offset.saturating_add(buf.len() as u64);
        let first = self.index.partition_point(|segment| segment.end() <= offset);
        let mut filled = 0;
        for segment in self.index[first..].iter().take_while(|segment| segment.offset < end) {
            let part = segment.clip(offset, end);
            if let Some(position) = part.position() {
                let start = to_usize(part.offset - offset);
                buf[filled..start].fill(0);
                filled = start + to_usize(part.len);
                if !copy(part.layer(), &mut buf[start..filled], part.offset) {
                    self.layers[part.layer()].read_stored(&mut buf[start..filled], position)?;
                }
            }
        }
        buf[filled..].fill(0);
        Ok(())
    }

    /// The parts of `range` that have stored data, in ascending order.
    pub(crate) fn stored_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        let first = self.index.partition_point(|segment| segment.end() <= range.start);
        let within = self.index[first..].iter().take_while(move |it| it.offset < range.end);
        let stored = within.filter(|segment| segment.position().is_some());
        stored.map(move |it| it.offset.max(range.start)..it.end().min(range.end))
    }

    /// What the stack maps, in ascending order. Neighbours of the same kind are joined.
    pub fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        let joins = |a: &Segment, b: &Segment| {
            a.end() == b.offset && a.position().is_none() == b.position().is_none()
        };
        self.index.chunk_by(joins).map(|run| Extent {
            offset: run[0].offset,
            len: run[run.len() - 1].end() - run[0].offset,
            zeroed: run[0].position().is_none(),
        })
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stack").field(&self.layers).finish()
    }
}

/// The merged index of `layers`, of which the lowest is number `first` in its stack.
fn merge(layers: &[Arc<Layer>], first: usize) -> Vec<Segment> {
    match layers {
        [] => Vec::new(),
        [layer] => layer.index().iter().map(|segment| segment.in_layer(first)).collect(),
        _ => {
            let (lower, upper) = layers.split_at(layers.len() / 2);
            overlay(&merge(lower, first), &merge(upper, first + lower.len()))
        }
    }
}

/// All of `upper`, and what shows of `lower` in its gaps.
fn overlay(mut lower: &[Segment], upper: &[Segment]) -> Vec<Segment> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut gap_start = 0;
    for cover in upper.iter().map(Some).chain([None]) {
        let gap_end = cover.map_or(u64::MAX, |cover| cover.offset);
        while let [below, rest @ ..] = lower {
            if below.offset.max(gap_start) < below.end().min(gap_end) {
                merged.push(below.clip(gap_start, gap_end));
            }
            if below.end() > gap_end {
                break;
            }
            lower = rest;
        }
        if let Some(cover) = cover {
            merged.push(*cover);
            gap_start = cover.end();
        }
    }
    merged
}
