//! What is asked of the file system that holds the layers.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
};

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
