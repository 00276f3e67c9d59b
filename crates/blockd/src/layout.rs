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
pub const LOG: &str = "log";
/// The FUSE mount.
pub const MOUNT: &str = "mnt";
/// One record for each disk and each holder of a view.
pub const RECORDS: &str = "attached";
/// The files of writable layers.
pub const WRITABLE: &str = "writable";

/// A path to the socket that fits a socket address however long the folder's own path is.
/// It is good while the returned file is open.
pub fn short_socket_path(dir: &Path) -> io::Result<(File, PathBuf)> {
    let folder = File::open(dir)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd());
    Ok((folder, path.into()))
}
