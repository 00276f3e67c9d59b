//! Unpacks a tar as Docker does: over what is there, and through the links that are there.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use coppice_protocol::diff::{DELETED_RECORD, XATTR_RECORD};
use coppice_protocol::paths::normalise;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps, XattrFlags,
};
use rustix::io::Errno;
use tar::{Entry, EntryType};

use super::pack::xattr_names;

#[derive(Clone, Copy, Default)]
pub struct Unpack {
    /// In place of the owners that the tar names.
    pub owner: Option<(u32, u32)>,
    /// A folder may not take the place of a file, nor a file that of a folder.
    pub keeps_kinds: bool,
    /// A file that is there is written again and not replaced, so that its mounts show the change.
    pub in_place: bool,
    /// No link is followed, entries may be deletions, and a file has only the attributes of its entry.
    pub is_replica: bool,
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

impl Unpack {
    /// The tar may be gzipped.
    pub fn run(self, mut tar: impl BufRead, to: &Path) -> io::Result<()> {
        let tar: Box<dyn Read> = match tar.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(tar)),
            _ => Box::new(tar),
        };
        let (mut tar, mut folders) = (tar::Archive::new(tar), Vec::<(PathBuf, _)>::new());
        for entry in tar.entries()? {
            let not_tar = |_| invalid("it is not a whole tar file, plain or gzipped".into());
            let mut entry = entry.map_err(not_tar)?;
            let (name, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
            if kind.is_pax_global_extensions() {
                continue;
            }
            let (path, time) = (below(to, &name)?, time_of(&mut entry));
            let named = |e: io::Error| io::Error::new(e.kind(), format!("{}: {e}", name.display()));
            if self.is_replica {
                // Its entries come folder by folder, so those that it has left are done.
                while let Some((done, time)) =
                    folders.pop_if(|(folder, _)| !path.starts_with(folder))
                {
                    set_time(&done, time)?;
                }
                refuse_links_above(&path).map_err(named)?;
                if record(&mut entry, DELETED_RECORD).is_some() {
                    remove(&path).map_err(named)?;
                    continue;
                }
            }
            self.add(&mut entry, to, &path).map_err(named)?;
            // Its entries would change a folder's time again.
            if kind.is_dir() { folders.push((path, time)) } else { set_time(&path, time)? }
        }
        folders.iter().try_for_each(|(path, time)| set_time(path, *time))?;
        io::copy(&mut tar.into_inner(), &mut io::sink()).map(drop)
    }

    fn add(self, entry: &mut Entry<impl Read>, root: &Path, path: &Path) -> io::Result<()> {
        let header = entry.header().clone();
        let kind = header.entry_type();
        match path.symlink_metadata() {
            Ok(old) if old.is_dir() && kind.is_dir() => {}
            Ok(old) if old.is_file() && kind.is_file() && self.in_place => {}
            Ok(old) if path == root || self.keeps_kinds && old.is_dir() != kind.is_dir() => {
                return Err(invalid("a folder and a file cannot take each other's place".into()));
            }
            Ok(old) if old.is_dir() => fs::remove_dir_all(path)?,
            Ok(_) => fs::remove_file(path)?,
            Err(_) => path.parent().map_or(Ok(()), fs::create_dir_all)?,
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let node = |kind| {
            let number = |it: io::Result<Option<u32>>| it.ok().flatten().unwrap_or(0);
            let device =
                rustix::fs::makedev(number(header.device_major()), number(header.device_minor()));
            rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)
        };
        match kind {
            EntryType::Link => return fs::hard_link(below(root, &target)?, path),
            EntryType::Directory => fs::create_dir_all(path)?,
            EntryType::Symlink => symlink(target, path)?,
            EntryType::Fifo => node(FileType::Fifo)?,
            EntryType::Char => node(FileType::CharacterDevice)?,
            EntryType::Block => node(FileType::BlockDevice)?,
            _ if io::copy(entry, &mut File::create(path)?)? == entry.size() => {}
            _ => return Err(invalid("the tar is cut short".into())),
        }
        let id = |id: io::Result<u64>| id.ok().and_then(|id| id.try_into().ok()).unwrap_or(0);
        let (uid, gid) = self.owner.unwrap_or((id(header.uid()), id(header.gid())));
        lchown(path, Some(uid), Some(gid))?;
        if self.is_replica {
            // A folder may have had some, and a new file inherits its folder's default ACL.
            xattr_names(path)?
                .iter()
                .try_for_each(|name| rustix::fs::lremovexattr(path, &**name))?;
        }
        if !kind.is_symlink() {
            fs::set_permissions(path, Permissions::from_mode(header.mode()? & 0o7777))?;
        }
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if let Some(name) = record.key_bytes().strip_prefix(b"SCHILY.xattr.") {
                // As in Docker, an attribute that this file system cannot have is left out.
                let _ =
                    rustix::fs::lsetxattr(path, name, record.value_bytes(), XattrFlags::empty());
            } else if let Some(name) = record.key_bytes().strip_prefix(XATTR_RECORD.as_bytes()) {
                let decode = |text| hex::decode(text).map_err(io::Error::other);
                let (name, value) = (decode(name)?, decode(record.value_bytes())?);
                rustix::fs::lsetxattr(path, &*name, &value, XattrFlags::empty())?;
            }
        }
        Ok(())
    }
}

fn below(root: &Path, name: &Path) -> io::Result<PathBuf> {
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(invalid(format!("{} leads out of the folder", name.display())));
    }
    Ok(root.join(normalise(name)))
}

fn refuse_links_above(path: &Path) -> io::Result<()> {
    let (folder, flags) = (path.parent().unwrap_or(path), OFlags::PATH | OFlags::DIRECTORY);
    match rustix::fs::openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        // A missing folder is made.
        Ok(_) | Err(Errno::NOENT) => Ok(()),
        Err(error) => {
            Err(invalid(format!("a link or a file is in place of a folder above it: {error}")))
        }
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

fn record(entry: &mut Entry<impl Read>, key: &str) -> Option<String> {
    let found = entry.pax_extensions().ok()??.flatten().find(|it| it.key() == Ok(key))?;
    found.value().ok().map(str::to_owned)
}

/// A PAX record has the fraction of a second, by which `make` tells what is newer.
fn time_of(entry: &mut Entry<impl Read>) -> Timespec {
    let exact = record(entry, "mtime").and_then(|text| {
        let (seconds, fraction) = text.split_once('.')?;
        let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
        Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanoseconds.into() })
    });
    let seconds = entry.header().mtime().ok().and_then(|it| it.try_into().ok());
    exact.unwrap_or(Timespec { tv_sec: seconds.unwrap_or(0), tv_nsec: 0 })
}

fn set_time(path: &Path, time: Timespec) -> io::Result<()> {
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
