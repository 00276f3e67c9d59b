//! Loads the drivers and mounts the kernel's file systems, while there is no root disk yet.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode, makedev};
use rustix::mount::{self, MountFlags};

use crate::{Result, Step, warn};

/// The folder of the initramfs where the image's `/proc`, `/sys` and `/dev` wait for it.
pub const STAGE: &str = "stage";
pub const DISK: &str = "/dev/vda";
pub const NO_DEVICES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const NO_PROGRAMS: MountFlags = NO_DEVICES.union(MountFlags::NOEXEC);

pub fn prepare() -> Result<()> {
    load_modules();
    let _ = fs::remove_dir_all("/modules");
    mount_kernel_file_systems()?;
    fill_dev().step("fill /dev")?;
    mount_own()?;
    link_disk().step("find the root disk")?;
    link_applets().step("install the guest tools")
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

fn mount_kernel_file_systems() -> Result<()> {
    let stage =
        |path, kind, flags, options| mount_at(&format!("{STAGE}{path}"), kind, flags, options);
    stage("/proc", "proc", NO_PROGRAMS, c"")?;
    stage("/sys", "sysfs", NO_PROGRAMS, c"")?;
    stage("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    stage("/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    stage("/dev/shm", "tmpfs", NO_DEVICES, c"mode=1777")?;
    // Without `favordynmods` each command would wait out an RCU grace period to join its cgroup.
    let cgroups = |options| stage("/sys/fs/cgroup", "cgroup2", NO_PROGRAMS, options);
    warn(cgroups(c"favordynmods").or_else(|_| cgroups(c"")));
    warn(stage("/dev/mqueue", "mqueue", NO_PROGRAMS, c""));
    Ok(())
}

fn fill_dev() -> io::Result<()> {
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("{STAGE}/dev/{name}"))?;
    }
    symlink("/proc/kcore", format!("{STAGE}/dev/core"))?;
    // The kernel makes these nodes when their modules load, and loads those when a node is opened.
    for (name, minor, mode) in [
        ("fuse", 229, 0o666),
        ("net/tun", 200, 0o666),
        ("loop-control", 237, 0o660),
        ("btrfs-control", 234, 0o660),
        ("mapper/control", 236, 0o600),
    ] {
        make_device(&format!("{STAGE}/dev/{name}"), FileType::CharacterDevice, (10, minor), mode)?;
    }
    (0..8).try_for_each(|n| {
        make_device(&format!("{STAGE}/dev/loop{n}"), FileType::BlockDevice, (7, n), 0o660)
    })
}

/// Gives envd, under its working directory, what it needs of `/proc`, `/sys` and `/dev`.
///
/// The kernel lets a user namespace mount `proc` only while some mount of it has nothing bound
/// over its files. The boot ID is bound over the one at `/proc`, so rootless containers and the
/// sandboxes of browsers depend on this one too.
fn mount_own() -> Result<()> {
    mount_at("proc", "proc", NO_PROGRAMS, c"")?;
    mount_at("sys", "sysfs", NO_PROGRAMS, c"")?;
    let bind = |path: &str| {
        let bound = make_directory(path)
            .and_then(|()| Ok(mount::mount_bind(format!("{STAGE}/{path}"), path)?));
        bound.step(format_args!("bind /{path} for envd"))
    };
    warn(bind("sys/fs/cgroup"));
    bind("dev/pts")?;
    let make = |path, minor| make_device(path, FileType::CharacterDevice, (1, minor), 0o666);
    make("dev/null", 3).and_then(|()| make("dev/urandom", 9)).step("make envd's devices")
}

/// Gives the root disk its usual name in the initramfs too, since the table of mounts shows that.
fn link_disk() -> io::Result<()> {
    let device = format!("/{STAGE}{DISK}");
    for _ in 0..400 {
        if Path::new(&device).exists() {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    symlink(device, DISK)
}

fn link_applets() -> io::Result<()> {
    let applets = Command::new("tools/bin/busybox").arg("--list").output()?;
    let applets = String::from_utf8_lossy(&applets.stdout);
    let mut links = applets.lines().filter(|applet| !matches!(*applet, "bash" | "busybox"));
    links.try_for_each(|applet| symlink("busybox", format!("tools/bin/{applet}")))
}

fn make_device(
    path: &str,
    kind: FileType,
    (major, minor): (u32, u32),
    mode: u32,
) -> io::Result<()> {
    let path = Path::new(path);
    if !path.exists() {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        rustix::fs::mknodat(CWD, path, kind, Mode::empty(), makedev(major, minor))?;
    }
    fs::set_permissions(path, Permissions::from_mode(mode))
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
