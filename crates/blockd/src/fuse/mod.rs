//! A FUSE server for a flat folder of large files.
//!
//! It speaks to the kernel directly, because a new worker must take over a live connection: it
//! gets no `INIT`, keeps the node IDs of its predecessor and asks for unanswered requests again.
//! FUSE libraries expect to own a session from its first message.

mod abi;
mod buffer;
mod files;
mod server;

use std::{
    ffi::CString,
    fs::File,
    io::{self, IoSlice, Read, Write},
    os::fd::AsRawFd,
    path::Path,
};

use rustix::{
    mount::{MountFlags, UnmountFlags},
    thread::CapabilitySet,
};
use zerocopy::{FromBytes, IntoBytes};

pub use self::{
    files::{Content, Files, Published},
    server::serve,
};
use crate::protocol::Key;

/// The largest read or write.
const MAX_TRANSFER: u32 = 1 << 20;
/// Room for any request.
const BUFFER: usize = MAX_TRANSFER as usize + 4096;

/// Whether this process could mount FUSE, and if not, why.
pub fn usable() -> Result<(), String> {
    open_device().map_err(|error| format!("cannot open /dev/fuse: {error}"))?;
    match rustix::thread::capabilities(None) {
        Ok(sets) if sets.effective.contains(CapabilitySet::SYS_ADMIN) => Ok(()),
        _ => Err("mounting FUSE needs root (CAP_SYS_ADMIN)".into()),
    }
}

fn open_device() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/fuse")
}

/// Mounts a new connection and agrees on the protocol.
pub fn mount(path: &Path) -> io::Result<File> {
    let device = open_device()?;
    let (fd, uid, gid) = (device.as_raw_fd(), rustix::process::getuid(), rustix::process::getgid());
    let options = CString::new(format!(
        "fd={fd},rootmode=40000,user_id={},group_id={},allow_other,default_permissions",
        uid.as_raw(),
        gid.as_raw(),
    ))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOATIME;
    rustix::mount::mount("coppice", path, "fuse.coppice", flags, &*options)?;
    handshake(&device).inspect_err(|_| unmount(path))?;
    Ok(device)
}

fn handshake(mut device: &File) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    let len = device.read(&mut buffer)?;
    let (header, offer) = abi::InHeader::read_from_prefix(&buffer[..len])
        .ok()
        .and_then(|(header, body)| Some((header, abi::InitIn::read_from_prefix(body).ok()?.0)))
        .filter(|(header, offer)| header.opcode == abi::INIT && offer.major == abi::MAJOR)
        .ok_or_else(|| io::Error::other("the kernel speaks an unknown version of FUSE"))?;
    let wanted = abi::INIT_ASYNC_READ
        | abi::INIT_BIG_WRITES
        | abi::INIT_PARALLEL_DIROPS
        | abi::INIT_MAX_PAGES;
    let terms = abi::InitOut {
        major: abi::MAJOR,
        minor: abi::MINOR,
        max_readahead: offer.max_readahead,
        flags: offer.flags & wanted,
        // Read-ahead for all the guests of a node counts against these.
        max_background: 1024,
        congestion_threshold: 768,
        max_write: MAX_TRANSFER,
        max_pages: u16::try_from(MAX_TRANSFER as usize / rustix::param::page_size())
            .map_err(io::Error::other)?,
        ..Default::default()
    };
    send(device, header.unique, 0, terms.as_bytes())
}

/// Detaches whatever is mounted on `path`, live or stale.
pub fn unmount(path: &Path) {
    while rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
}

/// Has the kernel forget a file. Its cached pages go when the last user closes it.
pub fn evict(device: &File, file: Key) {
    let entry = abi::InvalEntry { parent: abi::ROOT, name_len: 16, flags: 0 };
    let message = [entry.as_bytes(), file.to_string().as_bytes(), &[0]].concat();
    // This fails if the kernel has no such entry, and then there is nothing to invalidate.
    let _ = send(device, 0, abi::NOTIFY_INVAL_ENTRY, &message);
}

fn send(mut device: &File, unique: u64, error: i32, body: &[u8]) -> io::Result<()> {
    let len = u32::try_from(size_of::<abi::OutHeader>() + body.len()).map_err(io::Error::other)?;
    let header = abi::OutHeader { len, error, unique };
    device.write_vectored(&[IoSlice::new(header.as_bytes()), IoSlice::new(body)]).map(drop)
}
