//! Random names and secrets.

use sha2::{Digest, Sha256};

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel's random generator does not fail");
    bytes
}

/// 100 random bits that fit a DNS label. The first is a letter, so that none looks like a number.
pub fn id() -> String {
    spell(random_bytes())
}

/// The ID of a named template, which a build must tell before the template exists.
pub fn id_of(owner: &str, name: &str) -> String {
    let hash = Sha256::digest(format!("{owner}/{name}"));
    spell(std::array::from_fn(|index| hash[index]))
}

/// SHA-256, in hexadecimal.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn spell(mut bytes: [u8; 21]) -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    bytes[0] %= 16;
    bytes.iter().map(|&byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

pub fn token() -> String {
    hex::encode(random_bytes::<32>())
}

/// A version 4 UUID.
pub fn uuid() -> String {
    let mut bytes = random_bytes::<16>();
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}

/// An API key, in the form that older SDKs insist on.
pub fn secret() -> String {
    format!("e2b_{}", hex::encode(random_bytes::<20>()))
}
