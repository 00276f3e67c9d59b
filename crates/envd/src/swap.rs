//! Swap files on the root disk. There is none until the node asks for memory.
//!
//! They lie under a mount, where no program finds them, and go wherever the disk goes.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use rustix::fs::FallocateFlags;

use crate::accounts::read_text;
use crate::metrics::meminfo;

const PREFIX: &str = "swap.";
const SMALLEST: u64 = 64 << 20;
/// Swap files take at most one part in this many of the disk's free space.
const SHARE: u64 = 4;
/// `SWAP_FLAG_DISCARD | SWAP_FLAG_DISCARD_PAGES`: swap that is no longer used goes back to the host.
const DISCARD_FREED_PAGES: libc::c_int = 0x1_0000 | 0x4_0000;

/// With the path of their folder.
pub struct Swap(String);

impl Swap {
    /// Removes the files that an earlier boot left in `folder`.
    pub fn new(folder: String) -> io::Result<Self> {
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(PREFIX) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Self(folder))
    }

    /// Makes room for `bytes` more, as far as the disk allows.
    pub fn provide(&self, bytes: u64) -> io::Result<()> {
        let memory = read_text("proc/meminfo");
        let (total, free) = (meminfo(&memory, "SwapTotal"), meminfo(&memory, "SwapFree"));
        let disk = rustix::fs::statvfs(&self.0)?;
        let allowed = ((disk.f_bavail * disk.f_frsize + total) / SHARE).saturating_sub(total);
        // Doubling keeps the files few: the kernel takes fewer than thirty.
        let size = bytes.saturating_sub(free).max(total).next_multiple_of(SMALLEST);
        let size = size.min(allowed - allowed % SMALLEST);
        if bytes <= free || size == 0 {
            return Ok(());
        }
        let path = format!("{}/{PREFIX}{total}", self.0);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        activate(&file, &path, size).inspect_err(|_| drop(fs::remove_file(&path)))
    }
}

fn activate(file: &File, path: &str, size: u64) -> io::Result<()> {
    rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size)?;
    let page = rustix::param::page_size() as u64;
    let last_page = u32::try_from(size / page - 1).map_err(io::Error::other)?;
    // The header of format 1, and its signature at the end of the first page.
    file.write_all_at(&[1, last_page].map(u32::to_ne_bytes).concat(), 1024)?;
    file.write_all_at(b"SWAPSPACE2", page - 10)?;
    file.sync_all()?;
    let path = CString::new(path)?;
    // SAFETY: the call only reads `path`, which ends in a NUL.
    match unsafe { libc::swapon(path.as_ptr(), DISCARD_FREED_PAGES) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
