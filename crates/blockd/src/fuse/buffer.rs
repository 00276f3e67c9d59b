//! Memory for a request and its data.
//!
//! The kernel pins and copies it a page at a time. That is fastest when the data starts on a page
//! boundary, as the other side's does, and lies in one huge page.

use std::{
    io,
    ops::{Deref, DerefMut},
    ptr, slice,
};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const HUGE_PAGE: usize = 2 << 20;
/// Enough to hold an aligned huge page. The rest is never touched, and so takes no memory.
const MAPPED: usize = 2 * HUGE_PAGE;

pub struct Buffer {
    mapping: *mut u8,
    start: usize,
    len: usize,
}

// SAFETY: it alone owns its mapping, which is tied to no thread.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Room for `header` bytes that end on a page boundary, and for `data` bytes after them.
    pub fn new(header: usize, data: usize) -> io::Result<Self> {
        let padding = header.next_multiple_of(rustix::param::page_size()) - header;
        let len = header + data;
        assert!(padding + len <= HUGE_PAGE, "a buffer fits a huge page");
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let mapping =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), MAPPED, protection, MapFlags::PRIVATE)? };
        // SAFETY: this advice changes no content. Without huge pages, small ones do.
        let _ = unsafe { mm::madvise(mapping, MAPPED, Advice::LinuxHugepage) };
        let start = mapping.addr().wrapping_neg() % HUGE_PAGE + padding;
        Ok(Self { mapping: mapping.cast(), start, len })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `new` keeps the range within the mapping, which starts as zeros and lives as long
        // as `self`.
        unsafe { slice::from_raw_parts(self.mapping.add(self.start), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and borrowing `self` rules out any other reference.
        unsafe { slice::from_raw_parts_mut(self.mapping.add(self.start), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `new` made this mapping, and no reference into it outlives `self`.
        let _ = unsafe { mm::munmap(self.mapping.cast(), MAPPED) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_starts_on_a_page() {
        for header in [0, 80] {
            let mut buffer = Buffer::new(header, 1 << 20).unwrap();
            buffer.fill(1);
            assert_eq!(buffer.len(), header + (1 << 20));
            assert_eq!(buffer[header..].as_ptr().addr() % rustix::param::page_size(), 0);
        }
    }
}
