//! Describes a path, and keeps its metadata in extended attributes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use coppice_protocol::envd::filesystem::{Entry, FileType};
use jiff::Timestamp;
use rustix::buffer::{SpareCapacity, spare_capacity};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::accounts::Accounts;

const PREFIX: &str = "user.e2b.";

pub type Metadata = BTreeMap<String, String>;

pub fn describe(path: &Path, accounts: &Accounts) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path)?;
    let is_symlink = own.is_symlink();
    let target = if is_symlink { fs::metadata(path).ok() } else { Some(own.clone()) };
    let resolve = || path.canonicalize().or_else(|_| fs::read_link(path));
    let modified = own.modified().ok().and_then(|time| Timestamp::try_from(time).ok());
    Ok(Entry {
        name: super::base_name(path),
        kind: match &target {
            Some(target) if target.is_file() => FileType::File,
            Some(target) if target.is_dir() => FileType::Directory,
            Some(_) => FileType::Unspecified,
            None => FileType::Symlink,
        },
        path: path.to_string_lossy().into(),
        size: own.len(),
        mode: target.as_ref().unwrap_or(&own).mode() & 0o777,
        permissions: permissions(own.mode()),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        // Protobuf has no time before the year 1.
        modified_time: modified
            .filter(|time| time.as_second() >= -62_135_596_800)
            .unwrap_or_default(),
        symlink_target: is_symlink.then(resolve).transpose()?.map(|to| to.to_string_lossy().into()),
        metadata: read_metadata(path),
        is_symlink,
    })
}

fn permissions(mode: u32) -> String {
    let kind = match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'L',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 'S',
        libc::S_IFBLK | libc::S_IFCHR => 'D',
        _ => '-',
    };
    let bits = "rwxrwxrwx".chars().enumerate();
    let bits = bits.map(|(index, letter)| if mode & (0o400 >> index) == 0 { '-' } else { letter });
    std::iter::once(kind).chain(bits).collect()
}

/// Calls `get` with room for the largest attribute, or list of names, that Linux allows.
fn fetch(get: impl Fn(SpareCapacity<'_, u8>) -> rustix::io::Result<usize>) -> Vec<u8> {
    // The kernel allocates as much as it is offered, so a little is tried first.
    let mut value = Vec::with_capacity(256);
    if get(spare_capacity(&mut value)) == Err(Errno::RANGE) {
        value.reserve(64 << 10);
        let _ = get(spare_capacity(&mut value));
    }
    value
}

fn keys(list: &[u8]) -> impl Iterator<Item = &str> {
    list.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok()?.strip_prefix(PREFIX))
}

fn read_metadata(path: &Path) -> Metadata {
    let value = |key| fetch(|buffer| rustix::fs::getxattr(path, format!("{PREFIX}{key}"), buffer));
    let list = fetch(|buffer| rustix::fs::listxattr(path, buffer));
    keys(&list).map(|key| (key.into(), String::from_utf8_lossy(&value(key)).into())).collect()
}

pub fn replace_metadata(file: &File, metadata: &Metadata) -> io::Result<()> {
    for key in keys(&fetch(|buffer| rustix::fs::flistxattr(file, buffer))) {
        rustix::fs::fremovexattr(file, format!("{PREFIX}{key}"))?;
    }
    for (key, value) in metadata {
        rustix::fs::fsetxattr(
            file,
            format!("{PREFIX}{key}"),
            value.as_bytes(),
            XattrFlags::empty(),
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_replaced_as_a_whole() {
        let file = tempfile::NamedTempFile::new().unwrap();
        if rustix::fs::fsetxattr(&file, "user.other", b"", XattrFlags::empty())
            == Err(Errno::NOTSUP)
        {
            return eprintln!("skipped: the temporary directory has no extended attributes");
        }
        for (key, length) in [("long", 1000), ("short", 1)] {
            let metadata = Metadata::from([(key.into(), "x".repeat(length))]);
            replace_metadata(file.as_file(), &metadata).unwrap();
            assert_eq!(read_metadata(file.path()), metadata);
        }
    }

    #[test]
    fn a_link_has_the_type_of_its_target() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        for (name, target, kind) in [("a", ".", FileType::Directory), ("b", "x", FileType::Symlink)]
        {
            std::os::unix::fs::symlink(target, root.join(name)).unwrap();
            let entry = describe(&root.join(name), &Accounts::load()).unwrap();
            assert_eq!((entry.kind, entry.is_symlink), (kind, true));
            assert_eq!(entry.permissions, "Lrwxrwxrwx");
        }
        assert_eq!(permissions(libc::S_IFREG | 0o640), "-rw-r-----");
    }
}
