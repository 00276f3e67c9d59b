//! What is where in the daemon's folder.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

/// Locked for as long as either of the daemon's processes lives.
pub const LOCK: &str = "lock";
pub const SOCKET: &str = "socket";
/// Where the server listens for what layers lack.
pub const SUPPLY: &str = "supply";
pub const LOG: &str = "log";
/// The FUSE mount.
pub const MOUNT: &str = "mnt";
/// One record for each disk and each holder of a view.
pub const RECORDS: &str = "attached";
/// The files of writable layers.
pub const WRITABLE: &str = "writable";

/// A path to a socket that fits a socket address however long the folder's own path is.
/// It is good while the returned file is open.
pub fn short_path(dir: &Path, socket: &str) -> io::Result<(File, PathBuf)> {
    let folder = File::open(dir)?;
    let path = format!("/proc/self/fd/{}/{socket}", folder.as_raw_fd());
    Ok((folder, path.into()))
}
