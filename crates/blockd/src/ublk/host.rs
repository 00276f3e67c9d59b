//! What ublk needs from the host, and what the host must not do to a guest's disk.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::fd::AsRawFd,
    path::Path,
    process::Command,
};

use super::{
    REQUIRED_FEATURES,
    control::{self, Control},
};

/// Our devices take their numbers from here, so that a udev rule can tell them from others.
pub const IDS: Range<u32> = 700_000..800_000;
const UDEV_RULE_PATH: &str = "/run/udev/rules.d/01-coppice.rules";
const UDEV_RULE: &str = concat!(
    "# The disks of Coppice's guests are untrusted: do not probe them.\n",
    r#"SUBSYSTEM=="block", KERNEL=="ublkb7?????", OPTIONS:="nowatch", "#,
    r#"ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", "#,
    r#"ENV{DM_MULTIPATH_DEVICE_PATH}="1", ENV{UDISKS_IGNORE}="1", ENV{SYSTEMD_READY}="0""#,
    "\n",
);

/// Whether this host can make ublk devices, and if not, why.
pub fn usable() -> Result<(), String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if crashes_on_ublk(&release) {
        return Err(format!("Linux {release} is reported to crash on the first ublk device"));
    }
    if !Path::new(control::PATH).exists() {
        // Whether that worked shows below.
        let _ = Command::new("modprobe").arg("ublk_drv").output();
    }
    if let Err(error) = File::options().read(true).write(true).open(control::PATH) {
        return Err(match error.kind() {
            io::ErrorKind::NotFound => format!("no {}: the kernel lacks ublk_drv", control::PATH),
            _ => format!("cannot open {}: {error}", control::PATH),
        });
    }
    let mut control = Control::open()
        .map_err(|error| format!("io_uring is off (see kernel.io_uring_disabled): {error}"))?;
    match control.features() {
        Ok(features) if features & REQUIRED_FEATURES == REQUIRED_FEATURES => Ok(()),
        _ => Err(format!("ublk in Linux {release} is too old: 6.5 or later is needed")),
    }
}

fn crashes_on_ublk(release: &str) -> bool {
    let version = release.split(|c: char| !c.is_ascii_digit() && c != '.').next();
    matches!(version, Some("6.18.4" | "6.18.5"))
}

/// Keeps udev, where it runs, from reading our devices. The rule lasts until the next boot.
pub fn keep_udev_off() -> io::Result<()> {
    let installed = || fs::read(UDEV_RULE_PATH).is_ok_and(|rule| rule == UDEV_RULE.as_bytes());
    if !Path::new("/run/udev/control").exists() || installed() {
        return Ok(());
    }
    fs::create_dir_all("/run/udev/rules.d")?;
    fs::write(UDEV_RULE_PATH, UDEV_RULE)?;
    // Left alone, udev notices a new rule within seconds.
    let _ = Command::new("udevadm").args(["control", "--reload"]).output();
    Ok(())
}

/// Hands the daemon any writes that still sit in a device's page cache, without a flush.
pub fn drain(device: &Path) -> io::Result<()> {
    let device = File::open(device)?;
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes no pointer, and `device` keeps the descriptor open. rustix lacks it.
    match unsafe { libc::sync_file_range(device.as_raw_fd(), 0, 0, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_bad_kernels_are_refused() {
        assert!(["6.18.4", "6.18.5-arch1-1", "6.18.5+deb14"].into_iter().all(crashes_on_ublk));
        assert!(!["6.18.40", "6.18.6-1", "6.1.84", "16.18.4"].into_iter().any(crashes_on_ublk));
    }
}
