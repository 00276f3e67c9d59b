//! CRC-32C of blocks, by whichever way is faster on this CPU.
//!
//! QEMU emulates x86's CRC instruction a bit at a time. There a block takes 34 µs with it and 8 µs
//! with tables, where real hardware takes 0.2 µs and 3.8 µs.

use std::sync::LazyLock;

use crate::BLOCK_LEN;

/// Blocks that are summed side by side. Each CRC instruction waits three cycles for the last one on
/// its block, and some CPUs can start several in a cycle.
const LANES: usize = 8;

/// Entry `[n][byte]` is the register after `byte` and then `n` zero bytes.
static TABLES: LazyLock<Option<Box<[[u32; 256]; 8]>>> =
    LazyLock::new(|| is_emulated().then(tables));

pub fn of_block(block: &[u8]) -> u32 {
    match (&*TABLES, block.as_chunks()) {
        (Some(tables), (words, [])) => by_tables(tables, words),
        _ => crc32c::crc32c(block),
    }
}

/// The checksum of each block. It is faster than taking them one by one.
pub fn of_blocks(blocks: &[[u8; BLOCK_LEN]]) -> impl Iterator<Item = u32> {
    let (groups, rest) = blocks.as_chunks();
    groups.iter().flat_map(of_group).chain(rest.iter().map(|block| of_block(block)))
}

fn of_group(blocks: &[[u8; BLOCK_LEN]; LANES]) -> [u32; LANES] {
    #[cfg(target_arch = "x86_64")]
    if TABLES.is_none() && is_x86_feature_detected!("sse4.2") {
        // SAFETY: the CPU has the one feature that the function needs.
        return unsafe { interleaved(blocks) };
    }
    blocks.each_ref().map(|block| of_block(block))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
#[expect(clippy::cast_possible_truncation, reason = "the instruction clears the upper half")]
fn interleaved(blocks: &[[u8; BLOCK_LEN]; LANES]) -> [u32; LANES] {
    let mut crcs = [u64::from(u32::MAX); LANES];
    for word in 0..BLOCK_LEN / 8 {
        for (crc, block) in crcs.iter_mut().zip(blocks) {
            let word = u64::from_le_bytes(block.as_chunks().0[word]);
            *crc = std::arch::x86_64::_mm_crc32_u64(*crc, word);
        }
    }
    crcs.map(|crc| !(crc as u32))
}

#[cfg(target_arch = "x86_64")]
fn is_emulated() -> bool {
    let hypervisor = std::arch::x86_64::__cpuid(0x4000_0000);
    [hypervisor.ebx, hypervisor.ecx, hypervisor.edx].map(u32::to_le_bytes).as_flattened()
        == b"TCGTCGTCGTCG"
}

#[cfg(not(target_arch = "x86_64"))]
fn is_emulated() -> bool {
    false
}

fn tables() -> Box<[[u32; 256]; 8]> {
    let mut tables = Box::new([[0; 256]; 8]);
    for (zeros, table) in tables.iter_mut().enumerate() {
        for (byte, entry) in (0..=u8::MAX).zip(table) {
            *entry = !crc32c::crc32c_append(!0, &u64::from(byte).to_le_bytes()[..=zeros]);
        }
    }
    tables
}

fn by_tables(tables: &[[u32; 256]; 8], words: &[[u8; 8]]) -> u32 {
    !words.iter().fold(!0, |crc, word| {
        let bytes = (u64::from_le_bytes(*word) ^ u64::from(crc)).to_le_bytes();
        (0..8).fold(0, |crc, at| crc ^ tables[7 - at][usize::from(bytes[at])])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_have_the_same_checksums_together_as_alone() {
        let data: Vec<u8> = (0..20 * 4096u64).map(|n| (n * n * n).to_le_bytes()[2]).collect();
        for count in 0..=20 {
            let blocks = &data.as_chunks().0[..count];
            assert!(of_blocks(blocks).eq(blocks.iter().map(|block| crc32c::crc32c(block))));
        }
    }

    #[test]
    fn tables_agree_with_the_instruction() {
        let block: Vec<u8> = (0..4096u32).map(|n| (n * n).to_le_bytes()[1]).collect();
        assert_eq!(by_tables(&tables(), block.as_chunks().0), crc32c::crc32c(&block));
    }
}
