//! Writing sealed layers, their folder, and damage to them.

use std::{fs, sync::Arc};

use crate::common::{BLOCK, Store, overwrite, pattern, read};
use coppice_layers::{Error, Extent, Layer, LayerId, MAX_LAYERS, Stack};

const SIZE: u64 = 1 << 20;

#[test]
fn an_empty_stack_reads_as_zeros() {
    let stack = Store::new().stack(&[]);
    assert_eq!((stack.size(), stack.extents().count()), (0, 0));
    assert_eq!(read(9, |buf| stack.read_at(buf, u64::MAX - 1)), [0; 9]);
}

#[test]
fn zeros_store_nothing_and_survive_a_merge() {
    let store = Store::new();
    let base = store.layer(SIZE, &pattern(1, 3 * BLOCK));
    let old = store.layer(SIZE, &pattern(2, BLOCK));
    let new = store.layer(2 * SIZE, &[pattern(3, BLOCK), vec![0; BLOCK]].concat());
    let merged = store.dir.merge(&[old, new]).unwrap()[0];

    assert_eq!(store.dir.layer(merged).unwrap().data_bytes(), 4096);
    let stack = store.stack(&[base, merged]);
    let extent = |block: u64, zeroed| Extent { offset: block * 4096, len: 4096, zeroed };
    assert!(stack.extents().eq([extent(0, false), extent(1, true), extent(2, false)]));
    assert_eq!(stack.size(), 2 * SIZE);
}

#[test]
fn long_ranges_are_split_into_entries() {
    let store = Store::new();
    let data = pattern(1, 20 << 20);
    let mut writer = store.dir.writer(LayerId::random(), 1 << 40).unwrap();
    writer.zero(1 << 30, 1 << 35).unwrap();
    writer.write(0, &data).unwrap();
    let stack = store.stack(&writer.finish().unwrap());
    assert!(read(data.len(), |buf| stack.read_at(buf, 0)) == data);
    assert_eq!(stack.extents().map(|extent| extent.len).collect::<Vec<_>>(), [20 << 20, 1 << 35]);
}

#[test]
fn entries_past_the_limit_go_to_another_layer() {
    let store = Store::new();
    let id = LayerId::random();
    let mut writer = store.dir.writer(id, 1 << 40).unwrap();
    (0..1_000_100).try_for_each(|n| writer.zero(n * 8192, 4096)).unwrap();
    writer.write(4096, &pattern(1, BLOCK)).unwrap();
    let ids = writer.finish().unwrap();

    assert_eq!((ids.len(), ids[0]), (2, id));
    let stack = store.stack(&ids);
    assert_eq!(stack.extents().count(), 1_000_101);
    assert_eq!(read(BLOCK, |buf| stack.read_at(buf, 4096)), pattern(1, BLOCK));
}

#[test]
fn bad_requests_are_refused_and_leave_nothing() {
    let store = Store::new();
    let refusal = |error: Option<Error>| std::io::Error::from(error.unwrap()).kind();
    let invalid = std::io::ErrorKind::InvalidInput;
    for size in [SIZE + 512, u64::MAX - 4095] {
        assert_eq!(refusal(store.dir.writer(LayerId::random(), size).err()), invalid);
    }
    let mut writer = store.dir.writer(LayerId::random(), SIZE).unwrap();
    for (offset, len) in [(1, BLOCK), (0, 512), (SIZE, BLOCK), (u64::MAX - 4095, BLOCK)] {
        assert_eq!(refusal(writer.write(offset, &pattern(1, len)).err()), invalid);
    }
    assert!(writer.is_empty());
    writer.write(0, &pattern(1, BLOCK)).unwrap();
    writer.zero(0, 4096).unwrap();
    assert_eq!(refusal(writer.finish().err()), invalid);
    assert_eq!(store.dir.path().read_dir().unwrap().count(), 0);

    let id = store.layer(SIZE, &pattern(1, BLOCK));
    assert_eq!(store.stack(&[id; MAX_LAYERS]).extents().count(), 1);
    assert_eq!(refusal(store.dir.stack(&[id; MAX_LAYERS + 1]).err()), invalid);
    assert_eq!(refusal("+123".parse::<LayerId>().err()), invalid);
}

#[test]
fn writing_a_layer_again_gives_the_same_bytes_and_repairs_it() {
    let store = Store::new();
    let id = LayerId::from_bytes([7; 16]);
    let write = || {
        let mut writer = store.dir.writer(id, SIZE).unwrap();
        writer.write(8192, &pattern(1, 2 * BLOCK)).unwrap();
        assert_eq!(writer.finish().unwrap(), [id]);
        fs::read(store.dir.file(id)).unwrap()
    };
    let first = write();
    assert!(fs::metadata(store.dir.file(id)).unwrap().permissions().readonly());
    assert!(write() == first);
    overwrite(&store.dir.file(id), b"torn");
    assert!(write() == first);
    assert_eq!(store.dir.path().read_dir().unwrap().count(), 1);
}

#[test]
fn the_folder_lists_syncs_and_removes() {
    let store = Store::new();
    let id = store.layer(SIZE, &pattern(1, BLOCK));
    let leftover = store.dir.file(LayerId::random()).with_extension("unfinished");
    fs::write(&leftover, "x").unwrap();
    assert_eq!(store.dir.list().unwrap(), [id]);
    store.dir.remove_unfinished().unwrap();
    assert!(!leftover.exists() && store.dir.contains(id));
    store.dir.sync(&[id]).unwrap();
    assert!(store.dir.stored_bytes(id).unwrap() >= 4096);
    let open = store.dir.layer(id).unwrap();
    assert!(Arc::ptr_eq(&open, &store.dir.layer(id).unwrap()));

    store.dir.remove(id).unwrap();
    store.dir.remove(id).unwrap();
    for error in [store.dir.layer(id).unwrap_err(), store.dir.sync(&[id]).unwrap_err()] {
        assert_eq!(error.to_string(), format!("layer {id} is missing"));
    }
    open.verify().unwrap();
}

#[test]
fn no_changed_byte_goes_unnoticed() {
    let store = Store::new();
    let id = store.layer(SIZE, &pattern(1, 2 * BLOCK));
    let intact = fs::read(store.dir.file(id)).unwrap();
    // Header, two blocks and the index, then two checksums, filler, and the footer.
    let filler = 4 * BLOCK + 8..5 * BLOCK - 16;
    for at in (0..intact.len()).filter(|at| !filler.contains(at)) {
        let mut bytes = intact.clone();
        bytes[at] ^= 1 << (at % 8);
        let error = Layer::open("L", bytes).and_then(|layer| layer.verify()).unwrap_err();
        assert!(error.to_string().starts_with("layer L is damaged: "), "byte {at}: {error}");
    }
}

#[test]
fn damage_names_the_layer_even_while_it_is_open() {
    let store = Store::new();
    let id = store.layer(SIZE, &pattern(1, 2 * BLOCK));
    let other = fs::read(store.dir.file(store.layer(SIZE, &[]))).unwrap();
    let (_open, intact) = (store.stack(&[id]), fs::read(store.dir.file(id)).unwrap());
    let without_table = [&intact[..4 * BLOCK], &intact[5 * BLOCK..]].concat();
    for (bytes, reason) in [
        (&without_table[..], "its checksum table is lost"),
        (&intact[..5 * BLOCK], "it has no LSMT trailer"),
        (&[], "it is cut short"),
        (&other, "its file holds another layer"),
    ] {
        overwrite(&store.dir.file(id), bytes);
        let error = store.dir.stack(&[id]).unwrap_err();
        assert_eq!(error.to_string(), format!("layer {id} is damaged: {reason}"));
    }
}

#[test]
fn a_damaged_block_fails_only_the_reads_that_touch_it() {
    let store = Store::new();
    let data = pattern(1, 2 * BLOCK);
    let mut bytes = fs::read(store.dir.file(store.layer(SIZE, &data))).unwrap();
    bytes[2 * BLOCK + 100] ^= 1;
    let stack = Stack::new(vec![Arc::new(Layer::open("L", bytes).unwrap())]).unwrap();
    assert_eq!(read(BLOCK, |buf| stack.read_at(buf, 0)), data[..BLOCK]);
    let error = stack.read_at(&mut [0], 8000).unwrap_err();
    assert_eq!(error.to_string(), "layer L is damaged: its stored block 1 fails its checksum");
}
