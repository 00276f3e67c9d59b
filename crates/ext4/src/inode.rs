//! The inode, and the attributes that it stores.

use std::collections::BTreeMap;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::{Error, Result};
use crate::layout::{BLOCK_BYTES, get, put};

/// The bytes of fixed fields past the first 128.
pub const EXTRA_SIZE: u16 = 32;
pub const MAX_LINKS: u16 = 65000;
pub const INDEXED: u32 = 0x1000;
pub const EXTENTS: u32 = 0x8_0000;

/// A moment, counted from 1970. Stored clamped to the years 1901 to 2310.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Attributes {
    /// The permission, set-ID and sticky bits. Others are ignored.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Serves as all four of the inode's times.
    pub mtime: Time,
    /// Values as `setxattr` takes them. Names in a namespace that ext4 lacks are left out.
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// A file's type, numbered as in directory entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File = 1,
    Directory = 2,
    CharDevice = 3,
    BlockDevice = 4,
    Fifo = 5,
    Symlink = 7,
}

impl Kind {
    pub fn from_code(code: u8) -> Option<Self> {
        use Kind::{BlockDevice, CharDevice, Directory, Fifo, File, Symlink};
        let all = [File, Directory, CharDevice, BlockDevice, Fifo, Symlink];
        all.into_iter().find(|&kind| kind as u8 == code)
    }

    fn mode(self) -> u16 {
        match self {
            Self::File => 0o100_000,
            Self::Directory => 0o040_000,
            Self::CharDevice => 0o020_000,
            Self::BlockDevice => 0o060_000,
            Self::Fifo => 0o010_000,
            Self::Symlink => 0o120_000,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Inode {
    mode: U16,
    uid: [u8; 2],
    size: [u8; 4],
    /// Access, change and modification.
    times: [[u8; 4]; 3],
    deleted: U32,
    gid: [u8; 2],
    pub links: U16,
    sectors: [u8; 4],
    pub flags: U32,
    version: U32,
    /// The root of the extent tree, a short symlink's target, or a device number.
    pub map: [u8; 60],
    generation: U32,
    pub xattr_block: U32,
    size_high: [u8; 4],
    fragment: U32,
    sectors_high: [u8; 2],
    xattr_block_high: U16,
    uid_high: [u8; 2],
    gid_high: [u8; 2],
    checksum: U32,
    extra_size: U16,
    checksum_high: U16,
    times_extra: [U32; 3],
    created: [u8; 4],
    created_extra: U32,
    version_high: U32,
    project: U32,
    pub xattrs: [u8; 96],
}

impl Inode {
    pub fn new(kind: Kind) -> Self {
        let (mode, extra_size) = (kind.mode().into(), EXTRA_SIZE.into());
        Self { mode, extra_size, links: 1.into(), ..Self::new_zeroed() }
    }

    pub fn size(&self) -> u64 {
        join(&self.size, &self.size_high)
    }

    pub fn set_size(&mut self, size: u64) {
        let bytes = size.to_le_bytes();
        (self.size, self.size_high) = (get(&bytes, 0), get(&bytes, 4));
    }

    /// Adds to the count of blocks that the inode owns, or takes from it.
    pub fn count_blocks(&mut self, change: i64) {
        let change = change * (BLOCK_BYTES / 512).cast_signed();
        let sectors = join(&self.sectors, &self.sectors_high).saturating_add_signed(change);
        let bytes = sectors.to_le_bytes();
        (self.sectors, self.sectors_high) = (get(&bytes, 0), get(&bytes, 4));
    }

    /// Sets all but the extended attributes.
    pub fn set_attributes(&mut self, kind: Kind, attributes: &Attributes) {
        let permissions = if kind == Kind::Symlink { 0o777 } else { attributes.mode };
        self.mode = (kind.mode() | (permissions & 0o7777) as u16).into();
        let (uid, gid) = (attributes.uid.to_le_bytes(), attributes.gid.to_le_bytes());
        (self.uid, self.uid_high) = (get(&uid, 0), get(&uid, 2));
        (self.gid, self.gid_high) = (get(&gid, 0), get(&gid, 2));

        // Signed 32-bit seconds, plus two bits that count steps of 2^32. Old kernels misused the
        // first half of the last step, so e2fsck objects to it.
        let seconds = attributes.mtime.seconds.clamp(-(1 << 31), (5 << 31) - 1);
        let epoch = u32::from((seconds + (1 << 31)).to_le_bytes()[4]);
        self.created = get(&seconds.to_le_bytes(), 0);
        self.created_extra = (attributes.mtime.nanoseconds.min(999_999_999) << 2 | epoch).into();
        (self.times, self.times_extra) = ([self.created; 3], [self.created_extra; 3]);
    }

    pub fn set_device(&mut self, major: u32, minor: u32) -> Result<()> {
        if major >= 1 << 12 || minor >= 1 << 20 {
            return Err(Error::Invalid("the device number is out of range"));
        }
        let number = (minor & 0xff) | major << 8 | (minor & !0xff) << 12;
        put(&mut self.map, if number <= 0xffff { 0 } else { 4 }, number.to_le_bytes());
        Ok(())
    }
}

fn join(low: &[u8; 4], high: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    put(&mut bytes, 0, low);
    put(&mut bytes, 4, high);
    u64::from_le_bytes(bytes)
}
