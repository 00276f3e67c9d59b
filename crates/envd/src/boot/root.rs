//! Moves from the initramfs to the root disk.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::mount::{self, MountFlags};

use super::TOOLS;
use super::mounts::{DISK, NO_DEVICES, STAGE, make_directory};
use crate::{Result, Step, warn};

const MOUNT_POINT: &str = "/disk";

/// Returns the folder of the root disk that the guest tools are mounted over, and so hide.
pub fn enter() -> Result<File> {
    make_directory(MOUNT_POINT).step("make a mount point for the root disk")?;
    // With `discard`, each journal commit gives the blocks that it frees back to the host.
    // Reading ahead in the inode tables would take Firecracker a request for each block.
    let options = c"noinit_itable,discard,inode_readahead_blks=0";
    mount::mount(DISK, MOUNT_POINT, "ext4", MountFlags::NOATIME, options)
        .step(format_args!("mount the root disk {DISK} as ext4"))?;
    switch_root().step("switch to the root disk")?;
    // From here on the image's links resolve within the image.
    for path in ["/proc", "/sys", "/dev"] {
        make_directory(path)
            .and_then(|()| Ok(mount::mount_move(format!("{STAGE}{path}"), path)?))
            .step(format_args!("mount {path}"))?;
    }
    let hidden = make_directory("/.coppice").and_then(|()| File::open("/.coppice"));
    mount_tools().step("install the guest tools")?;
    // A kernel without modules has no such setting.
    let _ = fs::write("proc/sys/kernel/modprobe", "/.coppice/modules/load");
    hidden.step("open /.coppice")
}

/// Makes the disk the root, and leaves the working directory in the initramfs.
fn switch_root() -> io::Result<()> {
    let initramfs = File::open("/")?;
    std::env::set_current_dir(MOUNT_POINT)?;
    mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    Ok(rustix::process::fchdir(initramfs)?)
}

fn mount_tools() -> io::Result<()> {
    make_directory("/.coppice")?;
    mount::mount_bind("tools", "/.coppice")?;
    let flags = NO_DEVICES | MountFlags::BIND | MountFlags::RDONLY;
    Ok(mount::mount_remount("/.coppice", flags, "")?)
}

/// Mounts the guest tools again if root has unmounted them, since `/bin/bash` may be a link to them.
pub fn restore_tools() {
    if !Path::new(TOOLS).is_dir() {
        warn(mount_tools().step("mount the guest tools again"));
    }
}
