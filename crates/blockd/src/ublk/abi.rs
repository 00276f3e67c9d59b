//! The part of the kernel's ublk interface that is used here, in the host's byte order.

use rustix::ioctl::opcode::{read, read_write};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const GET_DEV_INFO: u32 = read::<ControlCommand>(b'u', 0x02);
pub const ADD_DEV: u32 = read_write::<ControlCommand>(b'u', 0x04);
pub const DEL_DEV: u32 = read_write::<ControlCommand>(b'u', 0x05);
pub const START_DEV: u32 = read_write::<ControlCommand>(b'u', 0x06);
pub const STOP_DEV: u32 = read_write::<ControlCommand>(b'u', 0x07);
pub const SET_PARAMS: u32 = read_write::<ControlCommand>(b'u', 0x08);
pub const START_USER_RECOVERY: u32 = read_write::<ControlCommand>(b'u', 0x10);
pub const END_USER_RECOVERY: u32 = read_write::<ControlCommand>(b'u', 0x11);
pub const GET_FEATURES: u32 = read::<ControlCommand>(b'u', 0x13);
pub const DEL_DEV_ASYNC: u32 = read::<ControlCommand>(b'u', 0x14);
pub const FETCH: u32 = read_write::<IoCommand>(b'u', 0x20);
pub const COMMIT_AND_FETCH: u32 = read_write::<IoCommand>(b'u', 0x21);

pub const F_USER_RECOVERY: u64 = 1 << 3;
pub const F_USER_RECOVERY_REISSUE: u64 = 1 << 4;
pub const F_USER_COPY: u64 = 1 << 7;
pub const F_NO_AUTO_PART_SCAN: u64 = 1 << 18;

pub const OP_READ: u8 = 0;
pub const OP_WRITE: u8 = 1;
pub const OP_DISCARD: u8 = 3;

pub const PARAMS_BASIC: u32 = 1;
pub const PARAMS_DISCARD: u32 = 1 << 1;

/// Where the data of request `tag` is, in the character device.
pub fn data_position(tag: u16) -> u64 {
    0x8000_0000 + (u64::from(tag) << 25)
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct ControlCommand {
    pub device: u32,
    pub queue: u16,
    pub len: u16,
    pub address: u64,
    pub data: u64,
    pub unused: u64,
}

#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct DeviceInfo {
    pub queues: u16,
    pub depth: u16,
    pub state: u32,
    pub max_transfer: u32,
    pub id: u32,
    pub pid: [u32; 2],
    pub flags: u64,
    /// Kept for the server, which may put anything here.
    pub owner_tag: u64,
    pub unused: [u64; 3],
}

#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Params {
    pub len: u32,
    pub types: u32,
    pub attributes: u32,
    /// Powers of two: the logical and the physical block, the optimal and the minimal request.
    pub shifts: [u8; 4],
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub sectors: u64,
    pub boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_write_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    pub unused: [u16; 3],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct IoCommand {
    pub queue: u16,
    pub tag: u16,
    pub result: i32,
    pub address: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Descriptor {
    /// The operation in the low byte, and flags above it.
    pub operation: u32,
    pub sectors: u32,
    pub start_sector: u64,
    pub address: u64,
}
