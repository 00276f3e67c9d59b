//! What good images become.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use coppice_image::{Config, ErrorKind, LocalImage, grow};
use coppice_layers::LayerId;
use serde_json::json;
use tar::EntryType;
use tempfile::TempDir;

use crate::build::{ARCHITECTURE, Image, Tar, digest, gzip};
use crate::inspect::{Disk, check_against_umoci};
use crate::{Random, Store, assert_fails, export, sh};

fn tar() -> Tar {
    Tar::default()
}

#[test]
fn every_kind_of_entry_and_attribute() {
    let acl: [(u16, u16, u32); 5] =
        [(1, 7, !0), (2, 6, 10), (4, 5, !0), (0x10, 5, !0), (0x20, 1, !0)];
    let acl = acl.map(|(tag, bits, id)| {
        [tag.to_le_bytes(), bits.to_le_bytes()].concat().into_iter().chain(id.to_le_bytes())
    });
    let acl: Vec<u8> = [2, 0, 0, 0].into_iter().chain(acl.into_iter().flatten()).collect();
    let capability = [0x0200_0001_u32, 0x2000, 0, 0, 0].map(u32::to_le_bytes);
    let long = format!("{0}/{0}/{0}", "n".repeat(255));

    let mut layer = tar().mode(0o750).xattr("user.root", "yes").dir("./").mode(0o1777).dir("tmp/");
    for size in [0, 1, 4095, 4096, 4097, 128 << 10, (128 << 10) + 1, 1 << 20] {
        layer = layer.file(&format!("sizes/{size}"), Random(1).bytes(size));
    }
    for length in [1, 59, 60, 4000] {
        layer = layer.symlink(&format!("links/{length}"), &"t".repeat(length));
    }
    for time in
        ["0", "1.5", "-1.25", "-2000000000", "4000000000.000000001", "9000000000.1234567891"]
    {
        layer = layer.pax("mtime", time).file(&format!("times/{time}"), "");
    }
    let layer = layer
        .mode(0o6755)
        .pax("uid", "2000000000")
        .pax("gid", "70000")
        .file("/bin/su", "su")
        .xattr("security.capability", capability.as_flattened())
        .file("bin/ping", "ping")
        .xattr("system.posix_acl_access", &acl)
        .file("acl/file", "")
        .xattr("system.posix_acl_default", &acl)
        .dir("acl/dir")
        .xattr("user.b", "a\nb\0c")
        .xattr("user.aa", Random(2).bytes(3000))
        .xattr("user.z", [7; 200])
        .xattr("trusted.c", [8; 101])
        .file("xattrs", "")
        .xattr("trusted.big", [9; 500])
        .symlink("links/labelled", "x")
        .node(EntryType::Char, "dev/null", 1, 3)
        .node(EntryType::Char, "dev/wide", 4095, 1_048_575)
        .node(EntryType::Block, "dev/disk", 8, 256)
        .node(EntryType::Fifo, "dev/pipe", 0, 0)
        .file("zeros", [vec![0; 300_000], vec![1], vec![0; 300_000]].concat())
        .file(&long, "long")
        .file("a b/../ü ñ", "odd")
        .link("bin/ping6", "bin/ping")
        .link("links/hard", "./links/60");
    check_against_umoci(&[layer.finish()]);
}

#[test]
fn upper_layers_hide_replace_and_link() {
    let mut base = tar();
    for dir in ["gone", "early", "late", "both", "to-file", "usr/lib"] {
        base = base.dir(dir).file(&format!("{dir}/old"), dir).file(&format!("{dir}/sub/old"), dir);
    }
    let base = base
        .file("to-dir", "x")
        .file("one", "shared")
        .link("two", "one")
        .link("three", "one")
        .xattr("user.old", [1; 900])
        .dir("relabelled")
        .file("relabelled/kept", "kept")
        .symlink("lib", "usr/lib")
        .symlink("usr/up", "../../../usr")
        .symlink("usr/abs", "/new/place")
        .symlink("was-link", "usr")
        .symlink("far", &format!("{}usr", "./".repeat(50)));
    let upper = tar()
        .file(".wh.gone", "")
        .file(".wh.absent", "")
        .file("absent/.wh.x", "")
        .file("early/.wh..wh..opq", "")
        .file("early/sub/new", "1")
        .file("late/sub/new", "2")
        .file("late/.wh..wh..opq", "")
        .file("both/new", "3")
        .file(".wh.both", "")
        .file("to-file", "now a file")
        .dir("to-dir")
        .file("to-dir/x", "4")
        .file("one", "replaced")
        .file(".wh.three", "")
        .link("four", "two")
        .mode(0o700)
        .xattr("user.new", "1")
        .dir("relabelled")
        .file("lib/through", "5")
        .file("lib/.wh.old", "")
        .link("five", "lib/through")
        .file("usr/up/clamped", "6")
        .file("usr/abs/made", "7")
        .file("far/away", "8")
        .dir("was-link")
        .file("twice", "first")
        .file("twice", "second");
    let top = tar().file("gone/back", "9");
    let disk = check_against_umoci(&[base.finish(), upper.finish(), tar().finish(), top.finish()]);
    assert_eq!(
        [disk.cat("one"), disk.cat("four"), disk.cat("usr/clamped")],
        ["replaced", "shared", "6"]
    );
}

#[test]
fn an_opaque_root_leaves_only_its_own_layer() {
    let upper = tar().file("a/new", "").file(".wh..wh..opq", "");
    let disk =
        check_against_umoci(&[tar().file("a/old", "").file("b", "").finish(), upper.finish()]);
    assert_eq!(disk.paths().into_keys().collect::<Vec<_>>(), ["", "/a", "/a/new"]);
}

#[test]
fn big_directories_grow_and_shrink() {
    let name = |index: usize| format!("big/{index}é{}", "x".repeat(240 - index % 40));
    // Enough for two levels of index, and for a second group of inodes.
    let base = (0..9000).fold(tar(), |tar, index| tar.node(EntryType::Fifo, &name(index), 0, 0));
    let middle = (0..300)
        .fold(tar().file(&name(9000), "new"), |tar, index| tar.dir(&format!("small/{index:020}")));
    let top = tar().file("small/.wh..wh..opq", "").file(&name(5).replace('/', "/.wh."), "");
    check_against_umoci(&[base.finish(), middle.finish(), top.finish()]);
}

#[test]
fn random_images_match_umoci() {
    for seed in 0..12 {
        println!("seed {seed}");
        let mut random = Random(seed);
        // Paths that are sure to exist, and whether each is a directory.
        let mut known = BTreeMap::from([(".".to_owned(), true)]);
        let mut layer = || (0..80).fold(tar(), |tar, _| random_entry(tar, &mut random, &mut known));
        check_against_umoci(&[(); 5].map(|()| layer().finish()));
    }
}

fn random_entry(tar: Tar, random: &mut Random, known: &mut BTreeMap<String, bool>) -> Tar {
    let mut pick = |known: &BTreeMap<String, bool>, directory| {
        let paths: Vec<_> = known.iter().filter(|(_, is)| **is == directory).collect();
        paths.get(random.below(paths.len().max(1))).map(|(path, _)| path.to_string())
    };
    let (mut parent, target) = (pick(known, true).unwrap(), pick(known, false));
    if random.below(10) == 0 {
        parent = format!("{parent}/implicit{}", random.next());
    }
    let name = random.below(7).to_string().repeat(1 + 100 * random.below(2));
    let (path, action) = (format!("{parent}/{name}"), random.below(40));
    let inside = |other: &str, dir: &str| other.starts_with(&format!("{dir}/"));
    if action >= 10 {
        known.retain(|other, _| *other != path && !inside(other, &path));
    }
    match action {
        10 if parent != "." => {
            known.retain(|other, _| !inside(other, &parent));
            return tar.file(&format!("{parent}/.wh..wh..opq"), "");
        }
        10..16 => return tar.file(&format!("{parent}/.wh.{name}"), ""),
        _ => {}
    }
    let target = target.filter(|target| known.contains_key(target));
    known.insert(path.clone(), action < 10);
    let mut tar = tar
        .mode(u32::try_from(random.below(0o2000)).unwrap())
        .pax("uid", random.below(100_000).to_string())
        .pax("mtime", format!("{}.{}", random.below(1 << 30), random.below(1000)));
    for index in 0..random.below(8).saturating_sub(4) {
        let size = 1 << random.below(10);
        tar = tar.xattr(&format!("trusted.{index}"), random.bytes(size));
    }
    let size = 1 << random.below(19);
    let size = random.below(size);
    match (action, target) {
        (..10, _) => tar.dir(&path),
        (16..21, Some(target)) => tar.link(&path, &target),
        (21..24, _) => tar.symlink(&path, &"s".repeat(1 + size % 120)),
        (24, _) => tar.node(EntryType::Char, &path, 5, size.try_into().unwrap()),
        _ => tar.file(&path, random.bytes(size)),
    }
}

fn convert_tar(path: &std::path::Path) -> Disk {
    let store = Store::new();
    let image = LocalImage::from_rootfs_tar(path, Config::default()).unwrap();
    Disk::checked(&store, &store.import_stream(&export(&image)).unwrap().layers)
}

#[test]
fn gnu_tar_formats_and_sparse_files() {
    let dir = TempDir::new().unwrap();
    let script = r#"cd "$1"; mkdir -p "root/$2"; ln -s "$2" root/link; touch root/sparse"#;
    sh(script, &[&dir.path(), &"long".repeat(50)]);
    let sparse = File::options().write(true).open(dir.path().join("root/sparse")).unwrap();
    (1..60).for_each(|index| sparse.write_all_at(b"data", index * 300_001).unwrap());
    sparse.set_len(20 << 20).unwrap();
    sh(r#"find "$1" -exec touch -hd @-86400 {} +"#, &[&dir.path()]);
    for format in ["gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax"] {
        sh(r#"cd "$1"; tar --sparse --format=$2 -C root -cf layer ."#, &[&dir.path(), &format]);
        assert!(dir.path().join("layer").metadata().unwrap().len() < 10 << 20);
        convert_tar(&dir.path().join("layer")).assert_matches(&dir.path().join("root"));
    }
}

#[test]
fn a_file_over_4_gib_with_a_deep_extent_tree() {
    const PARTS: u64 = 1500;
    const STRIDE: u64 = 3 << 20;
    let map: Vec<_> = (0..PARTS).map(|part| format!("{},8", part * STRIDE)).collect();
    let data: String = (0..PARTS).map(|part| format!("{part:08}")).collect();
    let size = (PARTS * STRIDE).to_string();
    let base =
        tar().pax("GNU.sparse.size", &size).pax("GNU.sparse.map", map.join(",")).file("f", data);
    let (store, mut image) =
        (Store::new(), Image::new(&[base.finish(), tar().file(".wh.f", "").finish()]));
    let layers = store.import(&image.source()).unwrap().layers;

    let disk = Disk::checked(&store, &layers[..1]);
    let answers =
        disk.debugfs(["stat f".into(), format!("bmap f {}", (PARTS - 1) * STRIDE / 4096)]);
    assert!(answers[0].contains(&format!("Size: {size}")) && answers[0].contains("(ETB1)"));
    let (mut last, block) = ([0; 8], answers[1].trim().parse::<u64>().unwrap());
    File::open(&disk.path).unwrap().read_exact_at(&mut last, block * 4096).unwrap();
    assert_eq!(&last, b"00001499");

    // A deleted file cannot be read from the raw disk either.
    let disk = Disk::checked(&store, &layers);
    File::open(&disk.path).unwrap().read_exact_at(&mut last, block * 4096).unwrap();
    assert_eq!(last, [0; 8]);
}

fn two_layers(top: &str) -> [Vec<u8>; 2] {
    let base =
        (0..200).fold(tar(), |tar, n| tar.file(&format!("{}/{n}", n % 9), Random(n).bytes(9000)));
    [base.finish(), tar().file("3/top", top).finish()]
}

#[test]
fn a_common_base_is_stored_once() {
    let store = Store::new();
    let [a, b] =
        ["a", "b"].map(|top| store.import(&Image::new(&two_layers(top)).source()).unwrap().layers);
    assert_eq!((a[0], store.files()), (b[0], 3));
    assert_eq!(*store.log.claims.lock().unwrap(), [&a[..], &b].concat());
    assert!(store.bytes(&b)[1].len() <= 64 << 10);
    assert_eq!([&a, &b].map(|layers| Disk::checked(&store, layers).cat("3/top")), ["a", "b"]);
    let (step, done, total) = store.log.progress.lock().unwrap().pop().unwrap();
    assert_eq!((&*step, done), ("layer 2 of 2", total));
}

#[test]
fn the_bytes_do_not_depend_on_compression() {
    let zstd = |tar: &[u8]| zstd::encode_all(tar, 1).unwrap();
    type Pack<'a> = &'a dyn Fn(&[u8]) -> Vec<u8>;
    let packs: [Pack; 5] = [
        &|tar| tar.into(),
        &gzip,
        &|tar| tar.chunks(1001).flat_map(gzip).collect(),
        &zstd,
        &|tar| [b"\x50\x2a\x4d\x18\x01\0\0\0x".into(), zstd(&tar[..7]), zstd(&tar[7..])].concat(),
    ];
    let outcomes = packs.map(|pack| {
        let store = Store::new();
        store.bytes(&store.import(&Image::packed(&two_layers(""), pack).source()).unwrap().layers)
    });
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
}

/// Stored layers stand on the exact blocks of their parents. If this fails, raise the converter's or
/// the editor's `VERSION`, and only then record the new digest.
#[test]
fn the_output_of_this_version_is_fixed() {
    let (mut random, mut known) = (Random(99), BTreeMap::from([(".".to_owned(), true)]));
    let wide = (0..400).fold(tar(), |tar, index| tar.dir(&format!("wide/{index:09}")));
    let mut layer = |tar| (0..200).fold(tar, |tar, _| random_entry(tar, &mut random, &mut known));
    let (store, mut image) =
        (Store::new(), Image::new(&[wide, tar()].map(|it| layer(it).finish())));
    let layers = store.import(&image.source()).unwrap().layers;
    assert_eq!(
        digest(&fs::read(&Disk::checked(&store, &layers).path).unwrap()),
        "sha256:bf12576146b26557b19884ea0ecba4a4dda0cd3ad54e086a1c2cb7598e054c14"
    );
}

#[test]
fn concurrent_conversions_agree_and_damage_is_repaired() {
    let (store, mut image) = (Store::new(), Image::new(&two_layers("top")));
    let source = image.source();
    let convert = || store.import(&source).unwrap().layers;
    let all = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(convert)).map(|it| it.join().unwrap())
    });
    assert!(all.iter().all(|layers| *layers == all[0]));
    assert_eq!(store.files(), 2);

    // What a power cut can leave: the name and the length, but not all of the data.
    let intact = store.bytes(&all[0]);
    let mut torn = intact[0].clone();
    torn[100_000..200_000].fill(0);
    store.dir.remove(all[0][0]).unwrap();
    fs::write(store.dir.file(all[0][0]), torn).unwrap();
    assert!(store.bytes(&convert()) == intact);
}

#[test]
fn growth_gives_the_space_for_few_bytes() {
    let store = Store::new();
    let mut layers = store.import(&Image::new(&two_layers("top")).source()).unwrap().layers;
    for (free, cost) in [(0, 16 << 10), (20 << 30, 64 << 10), (1 << 40, 320 << 10)] {
        let id = LayerId::random();
        let size = grow(&store.dir, &layers, free, id).unwrap();
        layers.push(id);
        assert_eq!(store.dir.stack(&layers).unwrap().size(), size);
        assert!(size <= free + free / 50 + (256 << 20));
        assert!(store.bytes(&[id])[0].len() <= cost);
        let disk = Disk::checked(&store, &layers);
        let blocks = sh(r#"dumpe2fs -h "$1" | sed -n 's/^Free blocks: *//p'"#, &[&disk.path]);
        assert!(blocks.trim().parse::<u64>().unwrap() * 4096 > free);
        assert_eq!(disk.cat("3/top"), "top");
    }
    for free in [4 << 40, u64::MAX] {
        assert_fails(
            grow(&store.dir, &layers, free, LayerId::random()),
            ErrorKind::Invalid,
            "4 TiB",
        );
    }

    let stack = store.dir.stack(&layers).unwrap();
    let mut superblock = [0; 4096];
    stack.read_at(&mut superblock, 0).unwrap();
    superblock[1024 + 0x34] = 1; // s_mnt_count
    let mut writer = store.dir.writer(LayerId::random(), stack.size()).unwrap();
    writer.write(0, &superblock).unwrap();
    layers.extend(writer.finish().unwrap());
    assert_eq!(store.files(), layers.len());
    // A disk that has been mounted keeps its size.
    let top = LayerId::random();
    assert_eq!(grow(&store.dir, &layers, 1 << 40, top).unwrap(), stack.size());
    assert_eq!(store.dir.layer(top).unwrap().data_bytes(), 0);
}

#[test]
fn every_local_source_keeps_the_configuration() {
    let [base, top] = two_layers("top");
    // A repeated layer is stored once in a Docker archive.
    let (store, mut image) = (Store::new(), Image::new(&[base.clone(), top.clone(), top]));
    image.config["config"] = json!({
        "Env": ["A=1", "B=x=y", "A=2"], "User": "app:app", "WorkingDir": "/srv",
        "Entrypoint": ["run"], "Cmd": null,
    });
    let config = Config {
        env: [("A".into(), "2".into()), ("B".into(), "x=y".into())].into(),
        user: Some("app:app".into()),
        workdir: Some("/srv".into()),
        entrypoint: vec!["run".into()],
        cmd: vec![],
        ..Config::default()
    };
    let (source, dir) = (image.source(), image.dir.path().display().to_string());
    let id = LocalImage::parse(&source).unwrap().unwrap().id();
    assert_eq!(id, digest(image.config.to_string().as_bytes()));
    let archive = format!("docker-archive:{dir}/saved.tar");
    sh(r#"skopeo --insecure-policy copy "$1" "$2""#, &[&source, &archive]);
    let layers = store.import(&source).unwrap().layers;
    for source in [source, format!("oci:{dir}"), archive] {
        let converted = store.import(&source).unwrap();
        let expected = Config { id: Some(id.to_string()), ..config.clone() };
        assert_eq!((&converted.layers, &converted.config), (&layers, &expected));
    }

    fs::write(format!("{dir}/rootfs.tgz"), gzip(&base)).unwrap();
    let rootfs = LocalImage::from_rootfs_tar(format!("{dir}/rootfs.tgz"), config.clone()).unwrap();
    let converted = store.import_stream(&export(&rootfs)).unwrap();
    let expected = Config { id: Some(rootfs.id().to_string()), ..config };
    assert_eq!((&converted.layers[..], converted.config), (&layers[..1], expected));

    let index = image.index(&["s390x", ARCHITECTURE, "unknown"]);
    assert_eq!(store.import(&image.tag("all", index)).unwrap().config.env["ARCH"], ARCHITECTURE);
    assert!(LocalImage::parse("python:3").is_none());
}
