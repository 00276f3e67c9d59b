//! Device state as a node keeps it: compressed, since QEMU's is 240 KiB and nearly all zeros.

use std::io;
use std::sync::Arc;

pub(crate) fn pack(state: &[u8]) -> io::Result<Arc<[u8]>> {
    zstd::bulk::compress(state, 1).map(Arc::from)
}

pub(crate) fn unpack(state: &[u8]) -> io::Result<Vec<u8>> {
    zstd::decode_all(state)
}
