//! The writable layer: its use of space, crashes, and concurrent users.

use std::{fs, os::unix::fs::MetadataExt, panic, thread};

use crate::common::{BLOCK, Store, overwrite, pattern, read, skip};
use coppice_layers::{LayerDir, LayerId, Usage, Writable};

const SIZE: u64 = 1 << 20;

fn setup() -> (Store, LayerId, Writable) {
    let store = Store::new();
    let base = store.layer(SIZE, &pattern(1, 8 * BLOCK));
    let disk = store.writable(&[base]);
    (store, base, disk)
}

#[test]
fn an_untouched_layer_has_no_files() {
    let (store, base, disk) = setup();
    disk.uncache().unwrap();
    assert_eq!(disk.seal(&store.dir, |_, _| panic!("nothing to commit")).unwrap(), []);
    assert_eq!(store.scratch.path().read_dir().unwrap().count(), 1);
    assert_eq!(store.dir.list().unwrap(), [base]);
}

#[test]
fn rewriting_takes_no_more_space_and_sealing_copies_nothing() {
    let (store, _, disk) = setup();
    let (id, data) = (disk.id(), pattern(2, 64 * BLOCK));
    for _ in 0..50 {
        disk.write_at(&vec![0; data.len()], 0).unwrap();
        disk.write_at(&data, 0).unwrap();
    }
    let file = fs::metadata(store.file(id, "data")).unwrap();
    assert_eq!(file.len(), 65 * 4096);
    assert_eq!(fs::metadata(store.file(id, "log")).unwrap().len(), 3 * 16);

    disk.write_at(&[0; 60 * BLOCK], 0).unwrap();
    assert_eq!(disk.seal(&store.dir, |_, _| Ok(())).unwrap(), [id]);
    assert_eq!(fs::metadata(store.dir.file(id)).unwrap().ino(), file.ino());
    assert!(store.dir.stored_bytes(id).unwrap() < 16 * 4096);
}

#[test]
fn zeroing_a_whole_device_frees_its_blocks_and_maps_only_what_was_stored() {
    let (store, size) = (Store::new(), 1 << 42);
    let disk = store.writable(&[store.layer(size, &pattern(1, 8 * BLOCK))]);
    disk.zero(SIZE, size - SIZE).unwrap();
    assert!(!store.file(disk.id(), "data").exists());

    disk.write_at(&pattern(2, 64 * BLOCK), 1 << 41).unwrap();
    assert_eq!(disk.usage(), Usage { stored: 64 * 4096, hidden: 0 });
    assert!(disk.stores(1 << 41, 64 * BLOCK) && !disk.stores(1 << 41, 65 * BLOCK));
    disk.zero(0, size).unwrap();
    assert_eq!(disk.usage(), Usage { stored: 0, hidden: 8 * 4096 });
    assert!(!disk.stores(1 << 41, BLOCK));
    assert!(fs::metadata(store.file(disk.id(), "data")).unwrap().blocks() * 512 <= 2 * 4096);

    disk.write_at(&pattern(3, BLOCK), 1 << 41).unwrap();
    let sealed = store.stack(&disk.seal(&store.dir, |_, _| Ok(())).unwrap());
    assert_eq!(sealed.extents().map(|extent| extent.len / 4096).collect::<Vec<_>>(), [8, 1, 63]);
    assert_eq!(disk.usage(), Usage { stored: 4096, hidden: 0 });
}

#[test]
fn a_new_layer_stops_at_the_space_that_is_kept_free() {
    let store = Store::new();
    store.dir.keep_free(u64::MAX);
    let mut writer = store.dir.writer(LayerId::random(), 8 * SIZE).unwrap();
    assert!(writer.write(0, &vec![1; 5 << 20]).unwrap_err().is_out_of_space());
}

#[test]
fn a_crash_before_the_commit_undoes_the_seal() {
    let (store, base, disk) = setup();
    disk.write_at(&pattern(2, BLOCK), 0).unwrap();
    let seal = || disk.seal(&store.dir, |_, _| panic::resume_unwind(Box::new("crash")));
    panic::catch_unwind(panic::AssertUnwindSafe(seal)).unwrap_err();
    assert!(store.dir.contains(disk.id()));

    let disk = store.reopen(disk.id(), &[base]).unwrap();
    assert_eq!(store.dir.list().unwrap(), [base]);
    disk.write_at(&pattern(3, BLOCK), 4096).unwrap();
    let stack = store.stack(&disk.seal(&store.dir, |_, _| Ok(())).unwrap());
    let expected = [pattern(2, BLOCK), pattern(3, BLOCK)].concat();
    assert_eq!(read(2 * BLOCK, |buf| stack.read_at(buf, 0)), expected);
}

#[test]
fn damage_is_found_in_data_and_log() {
    let (store, base, disk) = setup();
    let id = disk.id();
    disk.write_at(&pattern(2, BLOCK), 0).unwrap();
    for (extension, at) in [("data", 5000), ("log", 17)] {
        let mut bytes = fs::read(store.file(id, extension)).unwrap();
        bytes[at] ^= 1;
        overwrite(&store.file(id, extension), &bytes);
    }
    let reopened = store.reopen(id, &[base]);
    for error in [disk.read_at(&mut [0; 512], 0).err(), reopened.err()] {
        assert!(error.unwrap().to_string().starts_with(&format!("layer {id} is damaged")));
    }
}

#[test]
fn requests_outside_the_device_or_after_a_discard_fail() {
    let (store, _, disk) = setup();
    let error = disk.write_at(&[1; 512], SIZE - 1).unwrap_err();
    assert!(error.to_string().contains("lie outside a device"), "{error}");
    disk.restack(store.stack(&[store.layer(SIZE / 2, &[])])).unwrap();
    let error = disk.write_at(&[1], SIZE / 2).unwrap_err();
    assert!(error.to_string().contains("lie outside a device"), "{error}");

    disk.write_at(&[1], 0).unwrap();
    let error = disk.restack(store.stack(&[store.layer(SIZE, &[])])).unwrap_err();
    assert!(error.to_string().contains("cannot replace"), "{error}");
    disk.discard().unwrap();
    assert!(disk.write_at(&[1; BLOCK], 0).unwrap_err().to_string().ends_with("is missing"));
    assert_eq!(store.scratch.path().read_dir().unwrap().count(), 1);
}

#[test]
fn writes_too_scattered_for_one_index_are_sealed_into_two_layers() {
    let store = Store::new();
    let disk = store.writable(&[store.layer(1 << 40, &[])]);
    (0..1_000_000).try_for_each(|n| disk.write_at(&[0; BLOCK], n * 8192)).unwrap();
    disk.write_at(&pattern(2, BLOCK), 1 << 39).unwrap();
    let ids = disk.seal(&store.dir, |_, _| Ok(())).unwrap();
    assert_eq!((ids.len(), store.stack(&ids).extents().count()), (2, 1_000_001));
    assert_eq!(read(BLOCK, |buf| disk.read_at(buf, 1 << 39)), pattern(2, BLOCK));
}

#[test]
fn a_folder_on_another_file_system_gets_a_copy() {
    let (store, _, disk) = setup();
    let device = |path: &std::path::Path| fs::metadata(path).unwrap().dev();
    let far = tempfile::tempdir_in("/dev/shm").ok();
    let Some(far) = far.filter(|far| device(far.path()) != device(store.dir.path())) else {
        return skip("/dev/shm is not a second file system");
    };
    let dir = LayerDir::open(far.path()).unwrap();
    disk.write_at(&pattern(2, BLOCK), 0).unwrap();
    let stack = dir.stack(&disk.seal(&dir, |_, _| Ok(())).unwrap()).unwrap();
    assert_eq!(read(BLOCK, |buf| stack.read_at(buf, 0)), pattern(2, BLOCK));
}

#[test]
fn threads_that_share_blocks_lose_no_sector_across_seals() {
    let (store, _, disk) = setup();
    thread::scope(|scope| {
        for sector in 0..4 {
            let disk = &disk;
            scope.spawn(move || {
                for round in 2..=255 {
                    let offset = u64::from(round % 4) * 4096 + sector * 512;
                    if round >= 6 {
                        assert_eq!(read(512, |buf| disk.read_at(buf, offset)), [round - 4; 512]);
                    }
                    disk.write_at(&[round; 512], offset).unwrap();
                    match (sector, round % 16) {
                        (0, 0) => disk.uncache().unwrap(),
                        _ => thread::yield_now(),
                    }
                }
            });
        }
        for _ in 0..100 {
            disk.seal(&store.dir, |_, _| Ok(())).unwrap();
        }
    });
}
