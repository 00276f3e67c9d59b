//! A writable layer that recovers from its log keeps its content through another crash and a seal.
//! The input is one byte that says whether checksums are corrected, and then the log.

use std::fs;
use std::sync::{Arc, LazyLock};

use coppice_layers::{Error, Layer, LayerDir, LayerId, Stack, Writable};

const ID: LayerId = LayerId::from_bytes([2; 16]);
const BLOCK: usize = 4096;

static BASE: LazyLock<Arc<Stack>> = LazyLock::new(|| {
    let layer = Layer::open("base", crate::layer::sealed()).expect("a layer");
    Arc::new(Stack::new(vec![layer.into()]).expect("a stack"))
});

pub fn run(input: &[u8]) -> bool {
    let Some((kind, log)) = input.split_first() else { return false };
    let mut log = log.to_vec();
    if kind & 1 == 0 {
        // Changes get past the records' checksums.
        for record in log.as_chunks_mut::<16>().0.iter_mut().skip(1) {
            let crc = crc32c::crc32c(&record[..12]);
            record[12..].copy_from_slice(&crc.to_le_bytes());
        }
    }
    let scratch = tempfile::tempdir().expect("a temporary folder");
    let folder = scratch.path();
    let dir = LayerDir::open(folder.join("layers")).expect("a folder");
    // The data file, as a write of eight different blocks leaves it.
    let blocks: Vec<_> = (1..=8).map(|byte| [byte; BLOCK]).collect();
    let first = Writable::new(folder, ID, BASE.clone()).expect("a writable layer");
    first.write_at(blocks.as_flattened(), 0).expect("a write");
    drop(first);
    fs::write(folder.join(format!("{ID}.log")), log).expect("a write");

    let reopen = || Writable::reopen(folder, ID, BASE.clone(), &dir);
    let layer = match reopen() {
        Ok(layer) => layer,
        Err(Error::Damaged { .. }) => return false,
        Err(error) => panic!("{error:?}"),
    };
    let mut expected = content(&layer);
    expected[6000..9000].fill(0xee);
    layer.write_at(&expected[6000..9000], 6000).expect("a write");
    drop(layer);
    let layer = reopen().expect("a second recovery");
    assert!(content(&layer) == expected, "a second recovery changes the content");
    layer.seal(&dir, |_, _| Ok(())).expect("a seal");
    assert!(content(&layer) == expected, "the seal changes the content");
    true
}

fn content(layer: &Writable) -> Vec<u8> {
    let mut content = vec![0; 16 * BLOCK];
    layer.read_at(&mut content, 0).expect("a read");
    content
}

pub fn seeds() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let layer = Writable::new(folder.path(), ID, BASE.clone()).expect("a writable layer");
    for (byte, offset) in [(1, 0), (0, 20_480), (3, 24_576)] {
        layer.write_at(&[byte; 2 * BLOCK], offset).expect("a write");
    }
    let log = fs::read(folder.path().join(format!("{ID}.log"))).expect("the log");
    (0..2).map(|kind| [&[kind], &log[..]].concat()).collect()
}
