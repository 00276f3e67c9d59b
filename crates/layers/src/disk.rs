//! What is asked of the file system that holds the layers.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
};

/// The size of a file system and what is left of it, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub total: u64,
    pub available: u64,
}

impl Space {
    pub fn of(path: &Path) -> io::Result<Self> {
        let status = rustix::fs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(status.f_frsize);
        Ok(Self { total: bytes(status.f_blocks), available: bytes(status.f_bavail) })
    }

    /// What the marks are counted in. The last unit is kept for the catalog, logs and seals.
    pub fn unit(self) -> u64 {
        (self.total / 32).min(512 << 20)
    }

    /// Guests' writes are rationed once less than this is available.
    pub fn low_mark(self, kept_for_pauses: u64) -> u64 {
        kept_for_pauses.saturating_add(3 * self.unit())
    }
}

pub(crate) fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

pub(crate) fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Sends a file's dirty pages to the disk without waiting. The next sync reports any failure.
pub(crate) fn start_writeback(file: &File) {
    // SAFETY: the call takes no pointer, and `file` keeps the descriptor open. rustix lacks it.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// It is only advice, so a failure changes nothing that a reader could see.
pub(crate) fn uncache(file: &File) {
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
}
