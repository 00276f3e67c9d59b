//! Sets of blocks.

use std::ops::Range;

/// Ascending, and apart from each other.
pub struct Ranges(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|it| !it.is_empty()).collect();
        ranges.sort_unstable_by_key(|it| it.start);
        ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        Self(ranges)
    }
}

impl Ranges {
    pub fn all(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    /// The parts of `range` that are in the set.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.partition_point(|it| it.end <= range.start);
        let touching = self.0[first..].iter().take_while(move |it| it.start < range.end);
        touching.map(move |it| it.start.max(range.start)..it.end.min(range.end))
    }

    /// The parts of `range` that are not.
    pub fn gaps(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (mut from, end) = (range.start, range.end);
        let covered = self.within(range).chain(std::iter::once(end..end));
        covered
            .map(move |it| std::mem::replace(&mut from, it.end)..it.start)
            .filter(|it| !it.is_empty())
    }

    pub fn touches(&self, range: Range<u64>) -> bool {
        self.within(range).next().is_some()
    }
}
