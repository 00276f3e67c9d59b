//! Gives a target its first inputs.

use std::fs;
use std::path::Path;

/// Writes the seeds where `cargo fuzz` keeps the target's corpus, before libFuzzer reads that.
pub fn write(target: &str, seeds: &[Vec<u8>]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&folder).expect("a folder for the corpus");
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(folder.join(format!("seed-{number}")), seed).expect("a writable corpus");
    }
}
