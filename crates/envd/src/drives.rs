//! Mounts the disks that the node has put behind the spare drives.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coppice_protocol::control::Mount;
use rustix::mount::MountFlags;

use crate::accounts::read_text;
use crate::files::{archive, blocking};
use crate::{Result, Step};

/// Where each drive is mounted. A clone inherits its source's.
#[derive(Default)]
pub struct Drives(RefCell<Vec<PathBuf>>);

impl Drives {
    /// If it `fills`, a writable drive that is empty gets what it covers, as Docker's volumes do.
    pub async fn mount(&self, mounts: &[Mount], fills: bool) -> Result<()> {
        let mounted = self.0.borrow().len();
        for (Mount { path, read_only }, letter) in mounts.iter().zip('b'..='z').skip(mounted) {
            // The driver learns a drive's new size in the background.
            for _ in 0..2000 {
                if read_text(format!("sys/block/vd{letter}/size")).trim() != "0" {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            let mut flags = MountFlags::NOATIME;
            flags.set(MountFlags::RDONLY, *read_only);
            let device = format!("/dev/vd{letter}");
            fs::create_dir_all(path).step(format_args!("make the mount point {path}"))?;
            let covered = File::open(path).ok().filter(|_| fills && !read_only);
            // With `discard`, each journal commit gives the blocks that it frees back to the host.
            // Without `errors`, the drive's own superblock could ask for a panic.
            rustix::mount::mount(
                device,
                path,
                "ext4",
                flags,
                c"noinit_itable,discard,errors=continue",
            )
            .step(format_args!("mount a drive at {path}"))?;
            self.0.borrow_mut().push(path.into());
            if let Some((covered, drive)) = covered.map(|it| (it, PathBuf::from(path))) {
                let filled =
                    blocking(move || fill(&drive, &covered)).await.map_err(io::Error::other);
                filled.flatten().step(format_args!("fill the volume at {path}"))?;
            }
        }
        Ok(())
    }

    pub fn path(&self, index: usize) -> Option<PathBuf> {
        self.0.borrow().get(index).cloned()
    }
}

fn fill(drive: &Path, covered: &File) -> io::Result<()> {
    // Databases refuse a folder that is not empty.
    let _ = fs::remove_dir(drive.join("lost+found"));
    match fs::read_dir(drive)?.next() {
        Some(_) => Ok(()),
        None => archive::copy(format!("proc/self/fd/{}/", covered.as_raw_fd()).as_ref(), drive),
    }
}
