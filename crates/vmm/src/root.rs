//! A VMM's working folder, which is the root of its jail.
//!
//! The VMM can write there, so the node never follows a link in it or trusts a file's type.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

pub(crate) const API: &str = "api.sock";
pub(crate) const CONSOLE: &str = "console";
pub(crate) const DIRTY: &str = "dirty";
pub(crate) const DISK: &str = "disk";

pub(crate) const INITRAMFS: &str = "initramfs";
pub(crate) const KERNEL: &str = "kernel";
pub(crate) const MEMORY: &str = "memory";
/// Like [`DIRTY`], but a file on the host's disk that has no other name.
pub(crate) const SPILL: &str = "spill";
pub(crate) const STATE: &str = "state";
/// Names the node and the VM that a jail belongs to. The VMM can neither read nor replace it.
pub(crate) const LABEL: &str = "label";

/// Device state is tens of KiB.
const MAX_READ: u64 = 16 << 20;

#[derive(Debug)]
pub struct Root(OwnedFd);

impl Root {
    /// A tmpfs that is mounted nowhere yet, and so goes away by itself.
    pub(crate) fn tmpfs(bytes: u64) -> io::Result<Self> {
        let context = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        rustix::mount::fsconfig_set_string(&context, "size", bytes.to_string())?;
        rustix::mount::fsconfig_set_string(&context, "nr_inodes", "256")?;
        rustix::mount::fsconfig_create(&context)?;
        let flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        Ok(Self(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?))
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(rustix::fs::open(path, flags, Mode::empty())?))
    }

    /// Opens an entry that must be of the given type, without blocking.
    pub(crate) fn entry(&self, name: &str, kind: FileType, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let fd = rustix::fs::openat(&self.0, name, flags, Mode::RUSR)?;
        if FileType::from_raw_mode(rustix::fs::fstat(&fd)?.st_mode) != kind {
            return Err(io::Error::other(format!("`{name}` in the jail is not a {kind:?}")));
        }
        Ok(fd.into())
    }

    pub(crate) fn file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        self.entry(name, FileType::RegularFile, flags)
    }

    pub(crate) fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(name, OFlags::RDONLY)?.take(MAX_READ).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn write(&self, name: &str, bytes: &[u8], mode: u32) -> io::Result<()> {
        let mut file = self.file(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        rustix::fs::fchmod(&file, Mode::from_raw_mode(mode))?;
        file.write_all(bytes)
    }

    /// Makes a node that anyone may use. Only for a root where no guest has run yet.
    pub(crate) fn mknod(&self, name: &Path, kind: FileType, device: u64) -> io::Result<()> {
        rustix::fs::mknodat(&self.0, name, kind, Mode::empty(), device)?;
        Ok(rustix::fs::chmodat(&self.0, name, Mode::from_raw_mode(0o666), AtFlags::empty())?)
    }

    /// Makes a folder and its parents. Only for a root where no guest has run yet.
    pub(crate) fn mkdirs(&self, path: &Path) -> io::Result<()> {
        let folders: Vec<_> = path.ancestors().filter(|p| !p.as_os_str().is_empty()).collect();
        for folder in folders.into_iter().rev() {
            match rustix::fs::mkdirat(&self.0, folder, Mode::empty()) {
                Err(rustix::io::Errno::EXIST) => continue,
                result => result?,
            }
            rustix::fs::chmodat(&self.0, folder, Mode::from_raw_mode(0o755), AtFlags::empty())?;
        }
        Ok(())
    }

    pub(crate) fn remove(&self, name: &str) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.0, name, AtFlags::empty()) {
            Err(rustix::io::Errno::NOENT) => Ok(()),
            result => Ok(result?),
        }
    }

    pub(crate) async fn connect(&self, name: &str) -> io::Result<tokio::net::UnixStream> {
        let socket = self.entry(name, FileType::Socket, OFlags::PATH)?;
        tokio::net::UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
