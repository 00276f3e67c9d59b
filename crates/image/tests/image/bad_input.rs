//! Each bad image gets an error that names the cause, and leaves no layer behind.

use std::fs;

use coppice_image::ErrorKind::{Invalid, NotFound};
use coppice_image::LocalImage;
use serde_json::json;
use tar::EntryType;

use crate::build::{Image, Tar, digest, gzip};
use crate::inspect::Disk;
use crate::{Random, Store, assert_fails, export, sh};

fn tar() -> Tar {
    Tar::default()
}

fn good() -> Vec<u8> {
    tar().file("file", Random(0).bytes(50_000)).finish()
}

#[track_caller]
fn refused(mut image: Image, cause: &str) {
    let store = Store::new();
    assert_fails(store.import(&image.source()), Invalid, cause);
    assert_eq!(store.files(), 0);
}

#[test]
fn bad_entries() {
    let sparse = |size: &str, map| tar().pax("GNU.sparse.size", size).pax("GNU.sparse.map", map);
    let huge = |kind| tar().entry(kind, "a", b"", |header| header.set_size(u64::MAX));
    for (tar, cause) in [
        (tar().file("../evil", ""), r#"entry "../evil": the path escapes the root"#),
        (tar().file("/a/../../evil", ""), "escapes the root"),
        (tar().file("../.wh.a", ""), "escapes the root"),
        (tar().link("a", "../../etc/passwd"), r#"entry "a": the path escapes"#),
        (tar().link("a", "missing"), "target does not exist"),
        (tar().dir("d").link("a", "d"), "target is a directory"),
        (tar().file("a", "").file("a/b", ""), "not a directory"),
        (tar().symlink("a", "b").symlink("b", "a").file("a/c", ""), "levels of symlinks"),
        (tar().symlink("a", &"n".repeat(256)).file("a/c", ""), "255 bytes"),
        (tar().symlink("a", ""), "target is empty"),
        (tar().symlink("a", &"t".repeat(4096)), "too long"),
        (tar().symlink(".", "a"), "root must be a directory"),
        (tar().file(&"n".repeat(256), ""), "255 bytes"),
        (tar().file(&"n/".repeat(3000), ""), "4095 bytes"),
        (tar().file("a\0b", ""), "NUL"),
        (tar().file("a/.wh..", ""), "names no file"),
        (tar().node(EntryType::Char, "a", 4096, 0), "device number"),
        (tar().pax("uid", "4294967296").file("a", ""), "owner is out of range"),
        (tar().pax("mtime", "soon").file("a", ""), "malformed time"),
        (tar().pax("size", "-1").file("a", ""), "malformed number"),
        (tar().xattr("user.a", [1; 5000]).file("a", ""), "more than 4 KiB"),
        (tar().xattr("system.posix_acl_access", "rw").file("a", ""), "ACL is malformed"),
        (tar().entry(EntryType::new(b'M'), "a", b"", |_| {}), "type 'M' is unknown"),
        (tar().entry(EntryType::XHeader, "a", b"99 a=b\n", |_| {}), "malformed PAX header"),
        (huge(EntryType::GNULongName), "1 MiB of extension headers"),
        (huge(EntryType::Regular), "more than 256 GiB"),
        (sparse("1000000000000000", "0,0").file("a", ""), "more than 256 GiB"),
        (sparse("9", "4,1,2,1").file("a", "xy"), "sparse map"),
        (sparse("9", "0,5").file("a", "xy"), "sparse map"),
        (tar().file("overlaybd.commit", ""), "only be pulled from a registry"),
    ] {
        refused(Image::new(&[tar.finish()]), cause);
    }
}

#[test]
fn damaged_layers() {
    let flipped = |mut bytes: Vec<u8>| {
        bytes[20_000] ^= 1;
        bytes
    };
    refused(Image::new(&[good()[..30_000].into()]), r#"entry "file": the data is truncated"#);
    refused(Image::new(&[good()[..1024].into()]), "truncated");
    refused(Image::new(&[Random(1).bytes(2000)]), "not a tar archive");
    refused(Image::packed(&[good()], |tar| gzip(tar)[..30_000].into()), "truncated");
    refused(
        Image::packed(&[good()], |tar| zstd::encode_all(tar, 1).unwrap()[..999].into()),
        "truncated",
    );
    refused(Image::packed(&[good()], |tar| flipped(gzip(tar))), "damaged");
    refused(Image::packed(&[good()], |tar| flipped(tar.into())), "the unpacked layer is damaged");
    refused(Image::packed(&[good()], |_| b"\xfd7zXZ\0....".into()), "xz");

    let image = Image::packed(&[good()], |tar| tar.into());
    fs::write(image.path(&image.layers[0]), flipped(good())).unwrap();
    refused(image, &format!("not {}", digest(&good())));
}

#[test]
fn bad_documents() {
    type Edit = fn(&mut Image);
    let edits: [(Edit, &str); 9] = [
        (|it| it.config["architecture"] = json!("s390x"), "is for linux/s390x, but this machine"),
        (|it| it.config["os"] = json!("windows"), "is for windows/"),
        (|it| it.config["rootfs"]["diff_ids"] = json!([]), "1 layers, its configuration 0"),
        (|it| it.config["config"]["Env"] = json!(1), "configuration is malformed"),
        (|it| it.config["comment"] = json!("x".repeat(9 << 20)), "larger than 8 MiB"),
        (|it| it.layers[0]["digest"] = json!("sha256:../../x"), "not a SHA-256 digest"),
        (|it| it.layers[0]["size"] = json!(u64::MAX), "is truncated"),
        (|it| it.layers[0]["mediaType"] = json!("application/wasm"), "not supported"),
        (
            |it| {
                it.layers[0]["annotations"] =
                    json!({"containerd.io/snapshot/overlaybd/version": "0"})
            },
            "an overlaybd image can only be pulled from a registry",
        ),
    ];
    for (edit, cause) in edits {
        let mut image = Image::new(&[good()]);
        edit(&mut image);
        refused(image, cause);
    }
    refused(Image::new(&[]), "0 layers");
    refused(Image::new(&vec![tar().finish(); 128]), "128 layers, and must have 1 to 127");
}

#[test]
fn bad_local_sources() {
    let (store, mut image) = (Store::new(), Image::new(&[good()]));
    let (source, dir) = (image.source(), image.dir.path().display().to_string());
    sh(
        r#"skopeo --insecure-policy copy "$1" "docker-archive:$2/a"; truncate -s 9999 "$2/a""#,
        &[&source, &dir],
    );
    fs::write(format!("{dir}/plain"), good()).unwrap();
    let index = image.index(&["s390x", "riscv64"]);
    for (source, kind, cause) in [
        (image.tag("other", index), Invalid, "is for linux/s390x, linux/riscv64"),
        (format!("oci:{dir}"), Invalid, "name one"),
        (format!("oci:{dir}:v2"), NotFound, r#"no tag "v2""#),
        (format!("oci:{dir}/nowhere"), NotFound, "nowhere/index.json"),
        (format!("docker-archive:{dir}/nothing"), NotFound, "nothing"),
        (format!("docker-archive:{dir}"), Invalid, "not a regular file"),
        (format!("docker-archive:{dir}/index.json"), Invalid, "tar file"),
        (format!("docker-archive:{dir}/plain"), Invalid, "lacks manifest.json"),
        (format!("docker-archive:{dir}/a"), Invalid, "truncated"),
    ] {
        assert_fails(store.import(&source), kind, cause);
    }
}

#[test]
fn a_stream_must_hold_even_the_layers_that_are_cached() {
    let (store, mut image) = (Store::new(), Image::packed(&[good()], |tar| tar.into()));
    let stream = export(&LocalImage::parse(&image.source()).unwrap().unwrap());
    store.import_stream(&stream).unwrap();
    let edited = |at: usize| [&stream[..at], &[!stream[at]], &stream[at + 1..]].concat();
    for (stream, cause) in [
        (edited(0), "not an exported image"),
        (edited(8), "version 254"),
        (edited(15), "larger than"),
        (edited(9000), "is damaged"),
        (stream[..9000].into(), "truncated"),
        (Vec::new(), "truncated"),
        ([&stream[..], b"x"].concat(), "past the image's last layer"),
    ] {
        assert_fails(store.import_stream(&stream), Invalid, cause);
    }
}

#[test]
fn mutated_archives_are_refused_or_give_a_sound_file_system() {
    let original = tar()
        .xattr("user.a", [1; 99])
        .dir("a")
        .symlink("b", "a")
        .pax("mtime", "-1.5")
        .file("b/c", "c")
        .link("d", "a/c")
        .node(EntryType::Block, "e", 1, 2)
        .file("a/.wh.c", "")
        .pax("GNU.sparse.size", "99")
        .pax("GNU.sparse.map", "1,1,7,1")
        .file("f", "xy")
        .finish();
    let filled: Vec<_> = (0..original.len()).filter(|&at| original[at] != 0).collect();
    let (store, mut random, mut accepted) = (Store::new(), Random(7), 0);
    for _ in 0..200 {
        let mut bytes = original.clone();
        for _ in 0..2 {
            bytes[filled[random.below(filled.len())]] = b"\0\xff\x80/.-079 x5"[random.below(12)];
        }
        for record in bytes.chunks_mut(512).filter(|record| record[257..].starts_with(b"ustar")) {
            let mut header = tar::Header::from_byte_slice(record).clone();
            header.set_cksum();
            record.copy_from_slice(header.as_bytes());
        }
        match store.import(&Image::new(&[bytes]).source()) {
            Ok(converted) => {
                Disk::checked(&store, &converted.layers);
                accepted += 1;
            }
            Err(error) => assert_eq!(error.kind(), Invalid),
        }
    }
    assert!((10..190).contains(&accepted), "{accepted}");
}
