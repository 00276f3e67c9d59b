use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use zerocopy::{FromBytes, IntoBytes};

use crate::{error::ensure, to_usize};

/// Immutable bytes that can be read by range.
pub trait Source: Send + Sync {
    fn size(&self) -> u64;

    /// Fills `buf`. A range past the end is `UnexpectedEof`, and damage is `InvalidData`.
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()>;

    /// Has ranges that were found damaged read afresh from another copy. Says if there is one.
    fn repair(&self, _ranges: Vec<Range<u64>>) -> io::Result<bool> {
        Ok(false)
    }
}

/// A local file that no longer changes.
pub struct FileSource {
    file: File,
    size: u64,
}

impl FileSource {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file })
    }
}

impl Source for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buf, offset)
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_bounds(self, buf.len(), offset)?;
        buf.copy_from_slice(&self[to_usize(offset)..][..buf.len()]);
        Ok(())
    }
}

pub(crate) fn check_bounds(source: &dyn Source, len: usize, offset: u64) -> io::Result<()> {
    match offset.checked_add(len as u64) {
        Some(end) if end <= source.size() => Ok(()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

pub(crate) fn read_value<T: FromBytes + IntoBytes>(
    source: &dyn Source,
    offset: u64,
) -> io::Result<T> {
    let mut value = T::new_zeroed();
    source.read_at(value.as_mut_bytes(), offset)?;
    Ok(value)
}

/// Reads `count` values, refusing a count that the source or the host's memory cannot hold.
pub(crate) fn read_values<T: FromBytes + IntoBytes + Clone>(
    source: &dyn Source,
    count: u64,
    offset: u64,
) -> io::Result<Vec<T>> {
    ensure(count <= source.size() / size_of::<T>() as u64, "a table is larger than the file")?;
    let mut values = Vec::new();
    values.try_reserve_exact(to_usize(count))?;
    values.resize(to_usize(count), T::new_zeroed());
    source.read_at(values.as_mut_slice().as_mut_bytes(), offset)?;
    Ok(values)
}
