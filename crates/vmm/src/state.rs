//! Device state as a node keeps it: compressed, since QEMU's is 240 KiB and nearly all zeros.

use std::io;
use std::sync::Arc;

/// Neither engine's own state starts with this, so one that was stored as it is can be told apart.
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

pub(crate) fn pack(state: &[u8]) -> io::Result<Arc<[u8]>> {
    zstd::bulk::compress(state, 1).map(Arc::from)
}

pub(crate) fn unpack(state: &[u8]) -> io::Result<Vec<u8>> {
    if state.starts_with(&ZSTD_MAGIC) { zstd::decode_all(state) } else { Ok(state.to_vec()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_and_plain_state_are_both_read() {
        let state = [&b"QEVM"[..], &[0; 9000]].concat();
        let packed = pack(&state).unwrap();
        assert!(packed.len() < 100);
        assert_eq!((unpack(&packed).unwrap(), unpack(&state).unwrap()), (state.clone(), state));
    }
}
