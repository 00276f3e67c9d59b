//! `envd copy`: what a build's `COPY` needs in the guest, and BusyBox cannot do.
//!
//! A boot adds files that the image lacks to the disk, such as `/bin/bash` and `/etc/hosts`. They
//! are not the stage's own, and must not replace those of a stage that copies from it. So `mark`
//! gives them a certain date, which any write changes, and `list` and `pack` leave those out.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use tar::{EntryType, Header};

/// The first second of 2000. Some programs refuse dates before 1980.
const ADDED: i64 = 946_684_801;
/// Where a boot adds files. `/bin` may be a link to `/usr/bin`.
const FOLDERS: [&str; 5] = ["/", "/bin", "/usr/bin", "/etc", "/etc/profile.d"];
/// Linux's limit for a value, and for the list of names.
const MAX_XATTR: usize = 64 << 10;

pub fn run(args: impl Iterator<Item = std::ffi::OsString>) -> io::Result<()> {
    // The `sudo` of builds is a set-user-ID copy of this program.
    if !rustix::process::getuid().is_root() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let args: Vec<_> = args.map(|arg| arg.to_string_lossy().into_owned()).collect();
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["mark", root, before] => mark(root, before)?,
        ["list", root, pattern] => {
            for path in matches(root, pattern)? {
                out.write_all(&[path.as_os_str().as_bytes(), b"\0"].concat())?;
            }
        }
        ["pack", root, pattern, links] => {
            let mut packer = Packer { tar: tar::Builder::new(&mut out), names: HashMap::new() };
            for path in matches(root, pattern)? {
                let real = path.canonicalize().ok().filter(|_| links == "follow");
                packer.add(real.as_ref().unwrap_or(&path), &path)?;
            }
            packer.tar.finish()?;
        }
        ["set-xattrs", folder] => set_xattrs(folder.as_ref())?,
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    }
    out.flush()
}

/// Marks what the disk at `root` has, and the same disk at `before` did not have before its boot.
fn mark(root: &str, before: &str) -> io::Result<()> {
    let time = Timespec { tv_sec: ADDED, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    for folder in FOLDERS {
        for entry in fs::read_dir(format!("{root}{folder}")).into_iter().flatten() {
            let entry = entry?;
            let earlier = Path::new(&format!("{before}{folder}")).join(entry.file_name());
            // A boot writes the resolver's file even if the image has one.
            if earlier.symlink_metadata().is_err() || earlier.ends_with("etc/resolv.conf") {
                rustix::fs::utimensat(CWD, entry.path(), &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
        }
    }
    Ok(())
}

fn is_added(path: &Path, metadata: &Metadata) -> bool {
    let is_in = |folder| path.parent() == Some(Path::new(folder));
    metadata.mtime() == ADDED && FOLDERS.into_iter().any(is_in)
}

/// Makes `root` this process's root, so that links resolve within it, and matches a pattern there.
fn matches(root: &str, pattern: &str) -> io::Result<Vec<PathBuf>> {
    rustix::process::chroot(root)?;
    std::env::set_current_dir("/")?;
    let mut paths = vec![PathBuf::from(pattern)];
    if paths[0].symlink_metadata().is_err() {
        let found = glob::glob(&pattern.replace("[^", "[!")).map_err(io::Error::other)?;
        paths = found.flatten().collect();
    }
    let is_own = |path: &PathBuf| {
        path.symlink_metadata().is_ok_and(|it| it.is_dir() || !is_added(path, &it))
    };
    paths.retain(is_own);
    // A folder brings all that is in it.
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    Ok(paths)
}

struct Packer<W: Write> {
    tar: tar::Builder<W>,
    /// By inode, the first name of each file that has several.
    names: HashMap<u64, PathBuf>,
}

impl<W: Write> Packer<W> {
    /// Adds `path` and all below it, as `name`.
    fn add(&mut self, path: &Path, name: &Path) -> io::Result<()> {
        let metadata = path.symlink_metadata()?;
        if metadata.file_type().is_socket()
            || ["/lost+found", "/.coppice"].map(Path::new).contains(&path)
        {
            return Ok(());
        }
        if !is_added(path, &metadata) {
            self.add_entry(
                path,
                &Path::new(".").join(name.strip_prefix("/").unwrap_or(name)),
                &metadata,
            )?;
        }
        if metadata.is_dir() {
            for entry in fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()? {
                self.add(&entry.path(), &name.join(entry.file_name()))?;
            }
        }
        Ok(())
    }

    fn add_entry(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        if metadata.is_file() && metadata.nlink() > 1 {
            let first = self.names.entry(metadata.ino()).or_insert_with(|| name.into());
            if first != name {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return self.tar.append_link(&mut header, name, first);
            }
        }
        let xattrs = xattrs(path)?;
        self.tar.append_pax_extensions(xattrs.iter().map(|(key, value)| (&**key, &**value)))?;
        header.set_device_major(rustix::fs::major(metadata.rdev()))?;
        header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
        if metadata.is_symlink() {
            self.tar.append_link(&mut header, name, path.read_link()?)
        } else if metadata.is_file() {
            self.tar.append_data(&mut header, name, File::open(path)?)
        } else {
            self.tar.append_data(&mut header, name, io::empty())
        }
    }
}

/// As PAX records.
fn xattrs(path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut names = Vec::with_capacity(MAX_XATTR);
    rustix::fs::llistxattr(path, rustix::buffer::spare_capacity(&mut names))?;
    let record = |name: &[u8]| {
        let mut value = Vec::with_capacity(MAX_XATTR);
        rustix::fs::lgetxattr(path, name, rustix::buffer::spare_capacity(&mut value))?;
        Ok((format!("SCHILY.xattr.{}", String::from_utf8_lossy(name)), value))
    };
    names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(record).collect()
}

/// Reads a path below `folder`, a name and a value at a time, in JSON.
fn set_xattrs(folder: &Path) -> io::Result<()> {
    for record in serde_json::Deserializer::from_reader(io::stdin().lock()).into_iter() {
        let [path, name, value]: [Vec<u8>; 3] = record?;
        let path = folder.join(std::ffi::OsStr::from_bytes(&path));
        match rustix::fs::lsetxattr(path, &*name, &value, XattrFlags::empty()) {
            // As in Docker, an attribute that this kind of file cannot have is left out.
            Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
