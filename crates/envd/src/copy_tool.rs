//! `envd copy`: what a build's `COPY` needs in the guest, and BusyBox cannot do.
//!
//! A boot adds files that the image lacks to the disk, such as `/bin/bash` and `/etc/hosts`. They
//! are not the stage's own, and must not replace those of a stage that copies from it. So `mark`
//! gives them a certain date, which any write changes, and `list` and `pack` leave those out.

use std::fs::{self, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

use crate::files::pack::Packer;

/// The first second of 2000. Some programs refuse dates before 1980.
const ADDED: i64 = 946_684_801;
/// Where a boot adds files. `/bin` may be a link to `/usr/bin`.
const FOLDERS: [&str; 5] = ["/", "/bin", "/usr/bin", "/etc", "/etc/profile.d"];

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
            let mut packer = Packer::new(&mut out, is_added);
            for path in matches(root, pattern)? {
                let real = path.canonicalize().ok().filter(|_| links == "follow");
                let name = Path::new(".").join(path.strip_prefix("/").unwrap_or(&path));
                packer.add(real.as_ref().unwrap_or(&path), &name)?;
            }
            packer.finish()?;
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
