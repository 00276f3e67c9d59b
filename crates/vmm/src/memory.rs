//! Guest memory inside a VMM process, and the file of pages that a capture leaves.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use coppice_layers::Stack;
use rustix::fs::SeekFrom;
use rustix::process::Pid;

use crate::PAGE;
use crate::process::Process;
use crate::root::MEMORY;

/// Memory is moved in pieces of at most this size. There are then never more pieces in one call
/// than the kernel's limit of 1024.
const CHUNK: usize = 256 << 10;

fn pieces(range: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let len = move |start| usize::try_from(range.end - start).map_or(CHUNK, |len| len.min(CHUNK));
    (range.start..range.end).step_by(CHUNK).map(move |start| (start, len(start)))
}

/// Takes a run of whole pages and its offset in the guest's memory.
pub trait Visit: FnMut(u64, &[u8]) -> io::Result<()> {}

impl<F: FnMut(u64, &[u8]) -> io::Result<()>> Visit for F {}

/// Where a VMM has mapped its memory file.
pub struct Mapping {
    pid: Pid,
    /// Ranges of the file, and the address of each.
    regions: Vec<(Range<u64>, u64)>,
}

impl Mapping {
    pub(crate) fn of(process: &Process) -> io::Result<Self> {
        let file = rustix::fs::statat(&*process.root, MEMORY, rustix::fs::AtFlags::empty())?;
        let (major, minor) = (rustix::fs::major(file.st_dev), rustix::fs::minor(file.st_dev));
        let ours = (format!("{major:02x}:{minor:02x}"), file.st_ino.to_string());
        let maps = std::fs::read_to_string(process.proc_path("maps"))?;
        let parse = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let &[addresses, "rw-p", offset, device, inode, ref path @ ..] = fields.as_slice()
            else {
                return None;
            };
            // A booted QEMU maps the zero device, which makes plain anonymous memory.
            ((device, inode) == (&ours.0, &ours.1) || path == ["/dev/zero"]).then_some(())?;
            let hex = |text| u64::from_str_radix(text, 16).ok();
            let (start, end) = addresses.split_once('-')?;
            let (start, end, offset) = (hex(start)?, hex(end)?, hex(offset)?);
            Some((offset..offset.checked_add(end.checked_sub(start)?)?, start))
        };
        let regions: Vec<_> = maps.lines().filter_map(parse).collect();
        if regions.is_empty() {
            return Err(io::Error::other("the VMM has not mapped its memory"));
        }
        Ok(Self { pid: process.pid, regions })
    }

    /// Adds the parts that no longer name the file, because the VMM has mapped anonymous memory over
    /// pages that its guest freed. It first mapped `size` bytes, in one piece between any two `gaps`.
    /// `None` if what is left of the file does not show where each piece is.
    pub(crate) fn with_freed_parts(self, size: u64, gaps: &[u64]) -> Option<Self> {
        let inner = gaps.iter().copied().filter(|&gap| gap < size);
        let pieces = std::iter::once(0).chain(inner.clone()).zip(inner.chain([size]));
        let locate = |(start, end)| {
            let parts = self.regions.iter().filter(|(part, _)| (start..end).contains(&part.start));
            let mut bases = parts.map(|(part, address)| address.checked_sub(part.start - start));
            let base = bases.next()??;
            bases.all(|other| other == Some(base)).then_some((start..end, base))
        };
        Some(Self { regions: pieces.map(locate).collect::<Option<_>>()?, pid: self.pid })
    }

    /// Writes all that `delta` maps into the process, except the range `keep`.
    pub(crate) fn write(&self, delta: &Stack, keep: Range<u64>) -> io::Result<()> {
        let mut buffer = vec![0; 2 * CHUNK];
        let (mut filled, mut targets) = (0, Vec::new());
        for extent in delta.extents() {
            let end = extent.offset + extent.len;
            for part in [extent.offset..end.min(keep.start), extent.offset.max(keep.end)..end] {
                for (region, base) in &self.regions {
                    let overlap = part.start.max(region.start)..part.end.min(region.end);
                    for (offset, len) in pieces(overlap) {
                        delta.read_at(&mut buffer[filled..filled + len], offset)?;
                        targets.push(remote(base + offset - region.start, len));
                        filled += len;
                        if filled >= CHUNK {
                            self.transfer(
                                libc::process_vm_writev,
                                &mut buffer[..filled],
                                &targets,
                            )?;
                            (filled, targets) = (0, Vec::new());
                        }
                    }
                }
            }
        }
        self.transfer(libc::process_vm_writev, &mut buffer[..filled], &targets)
    }

    /// Visits the pages that the process has written, which are the mapping's anonymous ones.
    pub(crate) fn for_each_written(&self, size: u64, mut visit: impl Visit) -> io::Result<()> {
        const PRESENT: u64 = 1 << 63;
        const SWAPPED: u64 = 1 << 62;
        const FILE_BACKED: u64 = 1 << 61;
        const PAGE_BYTES: u64 = PAGE as u64;
        let pagemap = File::open(format!("/proc/{}/pagemap", self.pid.as_raw_pid()))?;
        let (mut entries, mut buffer) = (vec![0; CHUNK], vec![0; CHUNK]);
        for (region, base) in &self.regions {
            let pages = region.end.min(size).saturating_sub(region.start) / PAGE_BYTES;
            for (position, len) in pieces(0..pages * 8) {
                pagemap.read_exact_at(&mut entries[..len], base / PAGE_BYTES * 8 + position)?;
                let written = |entry: &[u8; 8]| {
                    let entry = u64::from_ne_bytes(*entry);
                    entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0
                };
                let mut start = position / 8 * PAGE_BYTES;
                for run in entries[..len].as_chunks().0.chunk_by(|a, b| written(a) == written(b)) {
                    let end = start + run.len() as u64 * PAGE_BYTES;
                    for (offset, len) in pieces(start..if written(&run[0]) { end } else { start }) {
                        let source = [remote(base + offset, len)];
                        self.transfer(libc::process_vm_readv, &mut buffer[..len], &source)?;
                        visit(region.start + offset, &buffer[..len])?;
                    }
                    start = end;
                }
            }
        }
        Ok(())
    }

    fn transfer(&self, call: Transfer, local: &mut [u8], remote: &[libc::iovec]) -> io::Result<()> {
        let iovec = libc::iovec { iov_base: local.as_mut_ptr().cast(), iov_len: local.len() };
        let count = remote.len() as libc::c_ulong;
        // SAFETY: the only memory of ours that the kernel touches is `local`, which is borrowed
        // mutably, and the two lists. It checks the other process's addresses itself.
        let moved = unsafe { call(self.pid.as_raw_pid(), &iovec, 1, remote.as_ptr(), count, 0) };
        match usize::try_from(moved) {
            Ok(moved) if moved == local.len() => Ok(()),
            Ok(_) => Err(io::Error::other("part of the guest's memory is unreadable")),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}

/// `process_vm_readv` or `process_vm_writev`.
type Transfer = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

fn remote(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut libc::c_void, iov_len: len }
}

/// Whether a folder is on a disk whose files tell, page by page, what was written to them. On any
/// other, zeros next to a dirty page would pass for dirty too.
pub fn keeps_holes(folder: &std::path::Path) -> bool {
    const KINDS: [rustix::fs::FsWord; 3] =
        [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC];
    let disk = rustix::fs::statfs(folder);
    disk.is_ok_and(|disk| KINDS.contains(&disk.f_type) && usize::try_from(disk.f_bsize) == Ok(PAGE))
}

/// The pages that captures have saved since [`crate::Vm::forget_dirty`]. Some may be unchanged.
pub struct Dirty {
    pub(crate) pages: Pages,
    pub(crate) size: u64,
}

pub(crate) enum Pages {
    /// The data of a sparse file.
    Copied(File),
    /// Still in the VMM, whose guest must not run until they have been read.
    InPlace(Mapping),
}

impl Dirty {
    /// Visits every page once. It blocks.
    pub fn for_each(&self, mut visit: impl Visit) -> io::Result<()> {
        let file = match &self.pages {
            Pages::Copied(file) => file,
            Pages::InPlace(mapping) => return mapping.for_each_written(self.size, visit),
        };
        // Turn read-ahead off: a hole that was read ahead may count as data, and so as dirty.
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random)?;
        let mut buffer = vec![0; CHUNK];
        let mut position = 0;
        while position < self.size {
            let start = match rustix::fs::seek(file, SeekFrom::Data(position)) {
                Err(rustix::io::Errno::NXIO) => break,
                start => start?,
            };
            let end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
            position = end.next_multiple_of(PAGE as u64);
            for (offset, len) in pieces(start..position.min(self.size)) {
                file.read_exact_at(&mut buffer[..len], offset)?;
                visit(offset, &buffer[..len])?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_parts_are_added_only_where_every_piece_can_be_placed() {
        let whole = |parts: &[(Range<u64>, u64)], size| {
            let mapping = Mapping { pid: Pid::INIT, regions: parts.into() };
            mapping.with_freed_parts(size, &[30, 90]).map(|it| it.regions)
        };
        let (low, high) = ([(2..5, 1002), (9..12, 1009)], [(35..40, 505)]);
        assert_eq!(whole(&low, 30), Some(vec![(0..30, 1000)]));
        assert_eq!(
            whole(&[&low[..], &high].concat(), 50),
            Some(vec![(0..30, 1000), (30..50, 500)])
        );
        assert_eq!(whole(&low, 50), None);
        assert_eq!(whole(&[(2..5, 1002), (9..12, 2009)], 30), None);
    }
}
