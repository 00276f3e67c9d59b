//! Makes the tars that seeds consist of, and mends those that a fuzzer has changed.

use tar::{EntryType, Header};

const RECORD: usize = 512;

/// Gives every header its right checksum, so that a change reaches the code behind that check.
pub fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for record in bytes.as_chunks_mut::<RECORD>().0 {
        if record[257..].starts_with(b"ustar") {
            let mut header = Header::from_byte_slice(record).clone();
            header.set_cksum();
            *record = *header.as_bytes();
        }
    }
    bytes
}

fn header(mut header: Header, kind: EntryType, path: &str) -> Header {
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_uid(1000);
    header.set_gid(100);
    header.set_mtime(1_700_000_000);
    header
}

fn with_data(mut header: Header, data: &[u8]) -> Vec<u8> {
    header.set_size(data.len() as u64);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), data].concat();
    bytes.resize(bytes.len().next_multiple_of(RECORD), 0);
    bytes
}

fn entry(kind: EntryType, path: &str, data: &[u8]) -> Vec<u8> {
    with_data(header(Header::new_ustar(), kind, path), data)
}

pub fn file(path: &str, data: &[u8]) -> Vec<u8> {
    entry(EntryType::Regular, path, data)
}

fn link(kind: EntryType, path: &str, target: &str) -> Vec<u8> {
    let mut header = header(Header::new_ustar(), kind, path);
    header.set_link_name(target).expect("a short target");
    with_data(header, b"")
}

/// An extension header for the next entry.
pub fn pax(records: &[(&str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    let records = records.iter().map(|(key, value)| (*key, value.as_bytes()));
    tar.append_pax_extensions(records).expect("a write to memory");
    tar.get_ref().clone()
}

/// A small tree with both kinds of link.
pub fn tree() -> Vec<u8> {
    [
        entry(EntryType::Directory, "./a/", b""),
        file("a/f", b"one"),
        file("a/b/g.txt", b"two"),
        link(EntryType::Symlink, "l", "a/b/../b"),
        link(EntryType::Link, "h", "a/f"),
    ]
    .concat()
}

/// Tars that every reader takes.
pub fn plain() -> Vec<Vec<u8>> {
    let long = "name/".repeat(30) + "end";
    let gnu = |kind| with_data(header(Header::new_gnu(), kind, "././@LongLink"), long.as_bytes());
    let symlink = link(EntryType::Symlink, "s", "t");
    let mut device = header(Header::new_ustar(), EntryType::Char, "dev/null");
    device.set_device_major(1).and_then(|()| device.set_device_minor(3)).expect("a ustar header");
    let large = "v".repeat(200);
    let attributes = pax(&[
        ("path", "a/p"),
        ("mtime", "-1.25"),
        ("uid", "70000"),
        ("SCHILY.xattr.user.small", "1"),
        ("SCHILY.xattr.trusted.large", &large),
    ]);
    vec![
        tree(),
        [gnu(EntryType::GNULongName), gnu(EntryType::GNULongLink), symlink].concat(),
        [attributes, file("p", b"three")].concat(),
        [with_data(device, b""), entry(EntryType::Fifo, "a/f", b"")].concat(),
    ]
}

/// Those, and what only an image's layer may hold: whiteouts, and sparse files in each format.
pub fn layers() -> Vec<Vec<u8>> {
    let mut old = header(Header::new_gnu(), EntryType::GNUSparse, "holes");
    let gnu = old.as_gnu_mut().expect("a GNU header");
    gnu.set_real_size(20_000);
    gnu.sparse[0].set_offset(8192);
    gnu.sparse[0].set_length(4);
    let listed = pax(&[("GNU.sparse.size", "9000"), ("GNU.sparse.map", "0,2,8998,2")]);
    let in_data = pax(&[("GNU.sparse.major", "1"), ("GNU.sparse.realsize", "9000")]);
    let mut map = b"2\n0\n2\n5000\n2\n".to_vec();
    map.resize(RECORD, 0);
    map.extend(b"data");
    let mut seeds = plain();
    seeds.extend([
        [file("l/new", b"x"), file("a/.wh..wh..opq", b""), file(".wh.h", b"")].concat(),
        with_data(old, b"data"),
        [listed, file("holes", b"data")].concat(),
        [in_data, file("holes", &map)].concat(),
    ]);
    seeds
}
