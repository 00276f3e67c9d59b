//! Random histories of a disk, held against a plain byte array.

use crate::common::{BLOCK, Store, pattern, read};
use coppice_layers::LayerId;
use proptest::{prelude::*, test_runner::RngSeed};

/// A little over one chunk of the writable layer's map.
const BLOCKS: usize = 272;
const SIZE: usize = BLOCKS * BLOCK;

#[derive(Clone, Debug)]
enum Step {
    /// Seed 0 writes zeros.
    Write {
        at: usize,
        len: usize,
        seed: u8,
    },
    Read {
        at: usize,
        len: usize,
    },
    Zero {
        at: usize,
        len: usize,
    },
    Uncache,
    Seal,
    FailedSeal,
    Reopen,
    Merge {
        from: usize,
        count: usize,
    },
    /// Seals, then adds a layer from a writer: a seed for some blocks, in the order given.
    Import(Vec<(usize, u8)>),
}

fn step() -> impl Strategy<Value = Step> {
    let seed = || prop_oneof![1 => Just(0), 3 => any::<u8>()];
    let range = || {
        let unit = prop_oneof![Just(1), Just(512), Just(BLOCK)];
        (unit, 0..SIZE, 0..40 * BLOCK).prop_map(|(unit, at, len)| {
            let at = at / unit * unit;
            (at, (len / unit * unit).min(SIZE - at))
        })
    };
    prop_oneof![
        12 => (range(), seed()).prop_map(|((at, len), seed)| Step::Write { at, len, seed }),
        4 => range().prop_map(|(at, len)| Step::Read { at, len }),
        4 => range().prop_map(|(at, len)| Step::Zero { at, len }),
        1 => Just(Step::Uncache),
        3 => Just(Step::Seal),
        1 => Just(Step::FailedSeal),
        2 => Just(Step::Reopen),
        1 => (0..8usize, 1..6usize).prop_map(|(from, count)| Step::Merge { from, count }),
        1 => prop::collection::vec((0..BLOCKS, seed()), 0..60).prop_map(Step::Import),
    ]
}

fn bytes(seed: u8, len: usize) -> Vec<u8> {
    if seed == 0 { vec![0; len] } else { pattern(seed, len) }
}

fn run(steps: Vec<Step>) -> coppice_layers::Result<()> {
    let store = Store::new();
    let mut model = pattern(1, SIZE / 2);
    let mut ids = vec![store.layer(SIZE as u64, &model)];
    model.resize(SIZE, 0);
    let mut disk = store.writable(&ids);

    for step in steps.into_iter().chain([Step::Read { at: 0, len: SIZE }, Step::Seal]) {
        match step {
            Step::Write { at, len, seed } => {
                model[at..at + len].copy_from_slice(&bytes(seed, len));
                disk.write_at(&model[at..at + len], at as u64)?;
            }
            Step::Read { at, len } => {
                assert!(read(len, |buf| disk.read_at(buf, at as u64)) == model[at..at + len]);
            }
            Step::Zero { at, len } => {
                model[at..at + len].fill(0);
                disk.zero(at as u64, len as u64)?;
            }
            Step::Uncache => disk.uncache()?,
            Step::Seal => ids.extend(disk.seal(&store.dir, |_, _| Ok(()))?),
            Step::FailedSeal => {
                let sealed = disk.seal(&store.dir, |_, _| Err(std::io::Error::other("no")));
                assert_eq!(sealed.unwrap_or_default(), []);
            }
            Step::Reopen => disk = store.reopen(disk.id(), &ids)?,
            Step::Merge { from, count } => {
                let run = from % ids.len()..ids.len().min(from % ids.len() + count);
                let merged = store.dir.merge(&ids[run.clone()])?;
                ids.splice(run, merged).try_for_each(|old| store.dir.remove(old))?;
                disk.restack(store.stack(&ids))?;
            }
            Step::Import(blocks) => {
                ids.extend(disk.seal(&store.dir, |_, _| Ok(()))?);
                let mut writer = store.dir.writer(LayerId::random(), SIZE as u64)?;
                let mut seen = std::collections::HashSet::new();
                for (block, seed) in blocks.into_iter().filter(|&(block, _)| seen.insert(block)) {
                    model[block * BLOCK..][..BLOCK].copy_from_slice(&bytes(seed, BLOCK));
                    writer.write((block * BLOCK) as u64, &bytes(seed, BLOCK))?;
                }
                ids.extend(writer.finish()?);
                disk = store.writable(&ids);
            }
        }
    }

    let stack = store.stack(&ids);
    assert!(read(SIZE - 3, |buf| stack.read_at(buf, 3)) == model[3..]);
    let stored: Vec<_> = stack.extents().filter(|extent| !extent.zeroed).collect();
    for (at, block) in (0..).step_by(BLOCK).zip(model.chunks(BLOCK)) {
        let is_stored = stored.iter().any(|e| (e.offset..e.offset + e.len).contains(&at));
        assert_eq!(is_stored, block != [0; BLOCK], "the block at {at}");
    }
    ids.iter().try_for_each(|&id| store.dir.verify(id))?;
    ids.sort();
    assert_eq!(store.dir.list()?, ids);
    assert_eq!(store.scratch.path().read_dir().map(Iterator::count).ok(), Some(1));
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_disk_matches_a_byte_array(steps in prop::collection::vec(step(), 1..60)) {
        run(steps)?;
    }
}
