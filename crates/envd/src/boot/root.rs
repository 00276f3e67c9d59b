//! Loads the drivers, moves to the root disk and mounts the kernel's file systems on it.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::mount::{self, MountFlags, UnmountFlags};

use super::TOOLS;
use crate::{Result, Step, warn};

const DISK: &str = "/dev/vda";
const STAGE: &str = "/disk";
const NO_DEVICES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const NO_PROGRAMS: MountFlags = NO_DEVICES.union(MountFlags::NOEXEC);

/// Returns the folder of the root disk that the guest tools are mounted over, and so hide.
pub fn enter() -> Result<File> {
    load_modules();
    mount_disk()?;
    let tools = open_tools().step("open the guest tools")?;
    for directory in ["/modules", "/tools"] {
        let _ = fs::remove_dir_all(directory);
    }
    switch_root().step("switch to the root disk")?;
    // From here on the image's links resolve within the image.
    mount_kernel_file_systems()?;
    warn(mount_run());
    let hidden = make_directory("/.coppice").and_then(|()| File::open("/.coppice"));
    install_tools(tools)?;
    hidden.step("open /.coppice")
}

/// A module may be for hardware that this engine lacks. If it mattered, a later step says so.
fn load_modules() {
    let entries = fs::read_dir("/modules").into_iter().flatten().flatten();
    let mut modules: Vec<_> = entries.map(|entry| entry.path()).collect();
    modules.sort();
    for path in modules {
        let load = |file| Ok(rustix::system::finit_module(file, c"", 0)?);
        warn(File::open(&path).and_then(load).step(format_args!("load {}", path.display())));
    }
}

fn mount_disk() -> Result<()> {
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    for _ in 0..400 {
        if Path::new(DISK).exists() {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    make_directory(STAGE).step("make a mount point for the root disk")?;
    mount::mount(DISK, STAGE, "ext4", MountFlags::NOATIME, c"noinit_itable")
        .step(format_args!("mount the root disk {DISK} as ext4"))?;
    mount::unmount("/dev", UnmountFlags::DETACH).step("unmount the first /dev")
}

/// Each with the path that it is to have.
fn open_tools() -> io::Result<Vec<(PathBuf, File)>> {
    let entries = ["/tools/bin", "/tools/modules"].into_iter().flat_map(fs::read_dir).flatten();
    let open = |path: PathBuf| {
        Ok((
            Path::new("/.coppice").join(path.iter().skip(2).collect::<PathBuf>()),
            File::open(path)?,
        ))
    };
    entries.map(|entry| open(entry?.path())).collect()
}

fn switch_root() -> io::Result<()> {
    std::env::set_current_dir(STAGE)?;
    mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    std::env::set_current_dir("/")
}

fn mount_kernel_file_systems() -> Result<()> {
    mount_at("/proc", "proc", NO_PROGRAMS, c"")?;
    mount_at("/sys", "sysfs", NO_PROGRAMS, c"")?;
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    mount_at("/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount_at("/dev/shm", "tmpfs", NO_DEVICES, c"mode=1777")?;
    // Without `favordynmods` each command would wait out an RCU grace period to join its cgroup.
    let cgroups = |options| mount_at("/sys/fs/cgroup", "cgroup2", NO_PROGRAMS, options);
    warn(cgroups(c"favordynmods").or_else(|_| cgroups(c"")));
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).step("fill /dev")?;
    }
    for device in ["/dev/fuse", "/dev/net/tun"] {
        let _ = fs::set_permissions(device, Permissions::from_mode(0o666));
    }
    Ok(())
}

/// Packages make their directories in `/run` when they are installed, and count on a service
/// manager to make them again. There is none here, so the image's are carried over.
fn mount_run() -> Result<()> {
    let mut directories = Vec::new();
    find_directories(Path::new("/run"), 3, &mut directories);
    mount_at("/run", "tmpfs", NO_DEVICES, c"mode=755")?;
    let copy = |(path, metadata): &(PathBuf, fs::Metadata)| {
        fs::create_dir(path)?;
        chown(path, Some(metadata.uid()), Some(metadata.gid()))?;
        fs::set_permissions(path, metadata.permissions())
    };
    directories.iter().try_for_each(copy).step("fill /run")
}

fn find_directories(parent: &Path, depth: u8, found: &mut Vec<(PathBuf, fs::Metadata)>) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if let Some(metadata) = entry.metadata().ok().filter(fs::Metadata::is_dir) {
            found.push((entry.path(), metadata));
            if depth > 1 {
                find_directories(&entry.path(), depth - 1, found);
            }
        }
    }
}

fn install_tools(tools: Vec<(PathBuf, File)>) -> Result<()> {
    mount_at("/.coppice", "tmpfs", NO_DEVICES, c"mode=755")?;
    let install = || {
        let directory = Path::new(TOOLS);
        fs::create_dir(directory)?;
        fs::create_dir("/.coppice/modules")?;
        // A kernel without modules has no such setting.
        let _ = fs::write("/proc/sys/kernel/modprobe", "/.coppice/modules/load");
        for (path, mut source) in tools {
            let mut copy = File::create(path)?;
            io::copy(&mut source, &mut copy)?;
            copy.set_permissions(Permissions::from_mode(0o755))?;
        }
        let applets = Command::new(directory.join("busybox")).arg("--list").output()?;
        for applet in String::from_utf8_lossy(&applets.stdout).lines() {
            if !matches!(applet, "bash" | "busybox") {
                symlink("busybox", directory.join(applet))?;
            }
        }
        io::Result::Ok(mount::mount_remount("/.coppice", NO_DEVICES | MountFlags::RDONLY, "")?)
    };
    install().step("install the guest tools")
}

fn mount_at(path: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    make_directory(path)
        .and_then(|()| Ok(mount::mount(kind, path, kind, flags, options)?))
        .step(format_args!("mount {kind} at {path}"))
}

/// Makes sure that `path` leads to a directory, in place of a file or a dangling link.
pub fn make_directory(path: &str) -> io::Result<()> {
    if Path::new(path).is_dir() {
        return Ok(());
    }
    let _ = fs::remove_file(path);
    fs::create_dir_all(path)
}
