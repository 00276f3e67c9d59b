//! Random names and secrets.

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel's random generator does not fail");
    bytes
}

/// 100 random bits that fit a DNS label. The first is a letter, so that none looks like a number.
pub(crate) fn id() -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    let mut bytes = random_bytes::<21>();
    bytes[0] %= 16;
    bytes.iter().map(|&byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

pub(crate) fn token() -> String {
    hex::encode(random_bytes::<32>())
}

/// A version 4 UUID.
pub(crate) fn uuid() -> String {
    let mut bytes = random_bytes::<16>();
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}
