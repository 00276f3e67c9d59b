//! The part of the kernel's FUSE protocol that is used here, in the host's byte order.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR: u32 = 7;
pub const MINOR: u32 = 31;
pub const ROOT: u64 = 1;

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const INIT: u32 = 26;
pub const OPENDIR: u32 = 27;
pub const READDIR: u32 = 28;
pub const RELEASEDIR: u32 = 29;
pub const DESTROY: u32 = 38;
pub const BATCH_FORGET: u32 = 42;
pub const FALLOCATE: u32 = 43;

pub const INIT_ASYNC_READ: u32 = 1;
pub const INIT_BIG_WRITES: u32 = 1 << 5;
pub const INIT_PARALLEL_DIROPS: u32 = 1 << 18;
pub const INIT_MAX_PAGES: u32 = 1 << 22;

pub const OPEN_DIRECT_IO: u32 = 1;
pub const OPEN_KEEP_CACHE: u32 = 1 << 1;
pub const OPEN_NO_FLUSH: u32 = 1 << 5;

pub const NOTIFY_INVAL_ENTRY: i32 = 3;
pub const NOTIFY_RESEND: i32 = 7;

pub const IOCTL_CLONE: rustix::ioctl::Opcode = rustix::ioctl::opcode::read::<u32>(229, 0);

#[derive(FromBytes)]
#[repr(C)]
pub struct InHeader {
    _len: u32,
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    _caller: [u32; 4],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct OutHeader {
    pub len: u32,
    /// A negated errno, or the code of a notification.
    pub error: i32,
    /// 0 in a notification.
    pub unique: u64,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct InitIn {
    pub major: u32,
    _minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct InitOut {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
    pub max_background: u16,
    pub congestion_threshold: u16,
    pub max_write: u32,
    pub time_granularity: u32,
    pub max_pages: u16,
    pub unused: [u16; 17],
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Attr {
    pub inode: u64,
    pub size: u64,
    pub sectors: u64,
    pub times: [u32; 9],
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    pub block_size: u32,
    pub flags: u32,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct EntryOut {
    pub node: u64,
    pub generation: u64,
    pub entry_seconds: u64,
    pub attr_seconds: u64,
    pub nanoseconds: [u32; 2],
    pub attr: Attr,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct AttrOut {
    pub seconds: u64,
    pub unused: [u32; 2],
    pub attr: Attr,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct OpenOut {
    pub handle: u64,
    pub flags: u32,
    pub unused: u32,
}

/// The argument of both a read and a write.
#[derive(FromBytes)]
#[repr(C)]
pub struct Transfer {
    _handle: u64,
    pub offset: u64,
    pub size: u32,
    _rest: [u32; 5],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct FallocateIn {
    _handle: u64,
    pub offset: u64,
    pub len: u64,
    pub mode: i32,
    _padding: u32,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct StatfsOut {
    pub counts: [u64; 5],
    pub block_size: u32,
    pub name_len: u32,
    pub unused: [u32; 8],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct InvalEntry {
    pub parent: u64,
    pub name_len: u32,
    pub flags: u32,
}
