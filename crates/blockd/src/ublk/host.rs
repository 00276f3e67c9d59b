//! What ublk needs from the host, and what the host must not do to a guest's disk.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::fd::AsRawFd,
    path::Path,
    process::Command,
};

use rustix::io::Errno;

use super::{
    REQUIRED_FEATURES, abi,
    control::{self, Control},
    queue,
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
        // If the module does not load, opening its device below fails and gives the reason.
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

/// These have a change to the driver without the one that it depends on, so their first `ADD_DEV`
/// follows a null pointer.
fn crashes_on_ublk(release: &str) -> bool {
    let version = release.split(|c: char| !c.is_ascii_digit() && c != '.').next();
    // Ubuntu's releases are VERSION-BUILD-FLAVOUR, and each flavour counts its own builds.
    let mut parts = release.split('-').skip(1);
    let ubuntu = parts.next().and_then(|build| build.parse::<u32>().ok()).zip(parts.next());
    match (version, ubuntu) {
        (Some("6.18.4" | "6.18.5"), _) => true,
        (Some("6.17.0"), Some((build, "generic"))) => build < 41,
        (Some("6.17.0"), Some((build, "aws"))) => build < 1020,
        // No build of these is known to be mended.
        (Some("6.17.0" | "6.18.0"), Some(_)) => true,
        _ => false,
    }
}

/// Whether this kernel survives making a device, for bad kernels that [`usable`] does not know.
/// With `may_try`, one that the file `marker` does not name is tried. The marker is written first,
/// so a host that crashes is not crashed again each time that it starts its node.
pub fn trial(marker: &Path, may_try: bool) -> Result<(), String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    trial_of(&release, marker, may_try.then_some(answers_add_dev))
}

fn trial_of(
    release: &str,
    marker: &Path,
    answers: Option<impl FnOnce() -> bool>,
) -> Result<(), String> {
    let (started, passed) = (format!("{release} started\n"), format!("{release} passed\n"));
    let failed = Err(format!(
        "Linux {release} crashed or hung on its first ublk device; to try again, remove {}",
        marker.display()
    ));
    let known = fs::read_to_string(marker).unwrap_or_default();
    if known == started {
        return failed;
    }
    let Some(answers) = answers.filter(|_| known != passed) else { return Ok(()) };
    let write = |line: &str| {
        fs::write(marker, line)?;
        marker.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all())
    };
    // A node must start on a full disk too, so it does without a marker that it cannot write.
    let _ = write(&started);
    if !answers() {
        return failed;
    }
    let _ = write(&passed);
    Ok(())
}

/// Adds a device and deletes it. A refusal is an answer too, and is left to each disk to report.
fn answers_add_dev() -> bool {
    let Ok(mut control) = Control::open() else { return true };
    // The kernel chooses the number. The device is never started, so it gets no block device.
    let mut info = abi::DeviceInfo {
        queues: 1,
        depth: queue::DEPTH,
        max_transfer: queue::MAX_TRANSFER,
        id: u32::MAX,
        flags: REQUIRED_FEATURES,
        ..Default::default()
    };
    let added = control.exchange(abi::ADD_DEV, u32::MAX, &mut info);
    if added.is_ok() {
        let _ = control.order(abi::DEL_DEV, info.id);
    }
    added != Err(Errno::TIMEDOUT)
}

/// Before Linux 6.15, the limit of 64 devices counts root's too. Says whether it was raised.
pub fn raise_device_limit() -> bool {
    const LIMIT: &str = "/sys/module/ublk_drv/parameters/ublks_max";
    let limit = fs::read_to_string(LIMIT).ok().and_then(|text| text.trim().parse().ok());
    limit.is_some_and(|limit: usize| limit < IDS.len())
        && fs::write(LIMIT, IDS.len().to_string()).is_ok()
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
    fn only_the_bad_kernels_are_refused() {
        let bad = "6.18.4 6.18.5-arch1-1 6.18.5+deb14 6.17.0-29-generic 6.17.0-40-generic-64k \
                   6.17.0-1019-aws 6.17.0-1015-azure 6.17.0-1030-gcp 6.18.0-5-generic";
        let good = "6.18.40 6.18.6-1 6.1.84 16.18.4 6.17.0-41-generic 6.17.0-1020-aws 6.17.0 \
                    6.8.0-1052-azure 7.0.0-30-generic 6.17.0-63.fc43.x86_64 6.17.0-arch1-1";
        for (releases, expected) in [(bad, true), (good, false)] {
            for release in releases.split_whitespace() {
                assert_eq!(crashes_on_ublk(release), expected, "{release}");
            }
        }
    }

    #[test]
    fn a_kernel_is_tried_once() {
        let folder = tempfile::tempdir().unwrap();
        let marker = folder.path().join("marker");
        let not_again = Some(|| panic!("it was tried again"));
        let crash = || trial_of("1.0", &marker, Some(|| panic!("the host crashes")));
        std::panic::catch_unwind(crash).unwrap_err();
        assert!(trial_of("1.0", &marker, not_again).unwrap_err().contains("1.0 crashed or hung"));
        assert!(trial_of("1.1", &marker, Some(|| false)).unwrap_err().contains("1.1 crashed"));
        assert_eq!(trial_of("1.2", &marker, Some(|| true)), Ok(()));
        assert_eq!(trial_of("1.2", &marker, not_again), Ok(()));
    }
}
