//! CRC-32C of blocks, by whichever way is faster on this CPU.
//!
//! QEMU emulates x86's CRC instruction a bit at a time. There a block takes 34 µs with it and 8 µs
//! with tables, where real hardware takes 0.2 µs and 3.8 µs.

use std::sync::LazyLock;

/// Entry `[n][byte]` is the register after `byte` and then `n` zero bytes.
static TABLES: LazyLock<Option<Box<[[u32; 256]; 8]>>> =
    LazyLock::new(|| is_emulated().then(tables));

pub fn of_block(block: &[u8]) -> u32 {
    match (&*TABLES, block.as_chunks()) {
        (Some(tables), (words, [])) => by_tables(tables, words),
        _ => crc32c::crc32c(block),
    }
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
    fn tables_agree_with_the_instruction() {
        let block: Vec<u8> = (0..4096u32).map(|n| (n * n).to_le_bytes()[1]).collect();
        assert_eq!(by_tables(&tables(), block.as_chunks().0), crc32c::crc32c(&block));
    }
}
