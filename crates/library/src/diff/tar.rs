//! Writes differences as a tar.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::io::{self, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use coppice_protocol::diff::{DELETED_RECORD, Difference, File, Side, XATTR_RECORD};
use coppice_protocol::paths::normalise;
use tar::{Builder, EntryType, Header};

use super::content::{Disks, length};
use super::{BUFFER, Found};

/// `None` for a socket, which no tar can hold.
fn kind(file: &File) -> Option<EntryType> {
    Some(match file.mode >> 12 {
        0o01 => EntryType::Fifo,
        0o02 => EntryType::Char,
        0o04 => EntryType::Directory,
        0o06 => EntryType::Block,
        0o10 => EntryType::Regular,
        0o12 => EntryType::Symlink,
        _ => return None,
    })
}

/// A tar that `is_for_envd` has the deletions too.
pub(super) fn write(
    differences: Found,
    disks: &Disks,
    to: &mut dyn Write,
    is_for_envd: bool,
) -> io::Result<()> {
    let (mut tar, mut first_names) = (Builder::new(to), HashMap::<u32, PathBuf>::new());
    for difference in differences {
        let (Difference { path, file, .. }, mut header) = (difference?, Header::new_gnu());
        let name = normalise(OsStr::from_bytes(&path).as_ref());
        let name = if path == b"/" { ".".into() } else { name };
        header.set_size(0);
        let Some((kind, file)) = file.and_then(|file| Some((kind(&file)?, file))) else {
            if is_for_envd {
                tar.append_pax_extensions([(DELETED_RECORD, &b"1"[..])])?;
                tar.append_data(&mut header, name, io::empty())?;
            }
            continue;
        };
        header.set_entry_type(kind);
        header.set_mode(file.mode & 0o7777);
        header.set_uid(file.owner.0.into());
        header.set_gid(file.owner.1.into());
        header.set_mtime(file.modified.0.try_into().unwrap_or(0));
        header.set_device_major(file.device.0)?;
        header.set_device_minor(file.device.1)?;
        let records = records(&file, is_for_envd);
        tar.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        let first = (file.links > 1).then(|| first_names.entry(file.inode));
        if let Some(Entry::Occupied(first)) = first {
            header.set_entry_type(EntryType::Link);
            tar.append_link(&mut header, name, first.get())?;
            continue;
        }
        first.map(|it| it.or_insert(name.clone()));
        // The library's own way would tidy a target, as from `a//b` to `a/b`.
        if header.set_link_name_literal(&file.target).is_err() {
            let mut long = Header::new_gnu();
            long.set_entry_type(EntryType::GNULongLink);
            long.set_size(file.target.len() as u64);
            tar.append_data(&mut long, "@LongLink", &file.target[..])?;
        }
        let size = length(&file.content);
        let (buffer, content) = (
            usize::try_from(size).unwrap_or(BUFFER).min(BUFFER),
            disks.content(Side::New, &file.content),
        );
        header.set_size(size);
        tar.append_data(&mut header, name, BufReader::with_capacity(buffer, content))?;
    }
    tar.finish()
}

fn records(file: &File, is_for_envd: bool) -> Vec<(String, Vec<u8>)> {
    let xattr = |(name, value): &(Vec<u8>, Vec<u8>)| match is_for_envd {
        true => (format!("{XATTR_RECORD}{}", hex::encode(name)), hex::encode(value).into()),
        false => (format!("SCHILY.xattr.{}", String::from_utf8_lossy(name)), value.clone()),
    };
    let time = ("mtime".into(), format!("{}.{:09}", file.modified.0, file.modified.1).into());
    file.xattrs.iter().map(xattr).chain([time]).collect()
}
