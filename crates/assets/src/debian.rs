//! Builds the `base` root file system with mmdebstrap, and gets the kernel and guest tools in the
//! same run.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::arch::HOST;
use crate::error::Context;
use crate::{Digest, Error, Progress, Result};

const MIRROR: &str = "http://deb.debian.org/debian";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
const HOOK: &str = concat!(include_str!("base.sh"), include_str!("toolkit.sh"));
const OPTIONS: &[&str] = &[
    "--variant=apt",
    "--include=ca-certificates,curl,git,iproute2,mount,netbase,passwd,procps,sudo",
    "--include=python3,python-is-python3,python3-pip,python3-venv",
    "--aptopt=Acquire::Retries \"3\"",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-exclude=/usr/share/info/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-include=/usr/share/man/man[1-9]",
];

/// How mmdebstrap announces its stages, and what we call them.
const STAGES: [(&str, &str); 6] = [
    ("I: running apt-get update", "Reading Debian's package index"),
    ("I: downloading packages", "Downloading Debian's essential packages"),
    ("I: installing essential", "Installing Debian's essential packages"),
    ("I: installing remaining", "Installing Python, git and other tools"),
    ("I: running --customize-hook", "Downloading the guest kernel and tools"),
    ("I: creating tarball", "Packing the base image"),
];
const LINES_IN_AN_ERROR: usize = 20;

/// The files of a finished run.
pub struct Built {
    pub rootfs: PathBuf,
    pub kernel_package: PathBuf,
    pub bash: PathBuf,
    pub busybox: PathBuf,
    pub toolkit: PathBuf,
}

/// Changes whenever a release builds a different image, which makes setup build it again.
pub fn recipe() -> Digest {
    Digest::of([&OPTIONS.join("\n"), HOOK].concat().as_bytes())
}

pub async fn build(work: &Path, mirror: Option<&str>, progress: &dyn Progress) -> Result<Built> {
    let mirror = mirror.unwrap_or(MIRROR).trim_end_matches('/');
    let is_http = mirror.starts_with("http://") || mirror.starts_with("https://");
    if !is_http || mirror.contains(char::is_whitespace) {
        return Err(Error::BadMirror(mirror.into()));
    }
    check_host()?;
    let (hook, rootfs) = (work.join("base.sh"), work.join("rootfs.tar"));
    fs::write(&hook, HOOK).cannot("write", &hook)?;
    let proxies = std::env::vars_os()
        .filter(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy"));

    // In namespaces of their own, its mounts and processes end when it does, and it ends when we
    // do, however abruptly.
    let mut child = Command::new("setpriv")
        .args(["--pdeathsig=KILL", "unshare", "--pid", "--kill-child", "--mount-proc"])
        .args(["mmdebstrap", "--mode=root", "--format=tar"])
        .args(OPTIONS)
        .arg(r#"--customize-hook=sh "$WORK/base.sh" "$1""#)
        .arg("bookworm")
        .arg(&rootfs)
        .arg(format!("deb [signed-by={KEYRING}] {mirror} bookworm main"))
        .arg(format!("deb [signed-by={KEYRING}] {mirror}-security bookworm-security main"))
        .env_clear()
        .envs(proxies)
        .env("PATH", PATH)
        .env("TMPDIR", work)
        .env("WORK", work)
        .env("KERNEL_PACKAGE", format!("linux-image-6.12-cloud-{}", HOST.debian))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .cannot("run", "setpriv")?;

    let mut tail = VecDeque::new();
    if let Some(stderr) = child.stderr.take() {
        let mut lines = BufReader::new(stderr).split(b'\n');
        while let Some(line) = lines.next_segment().await.cannot("follow", "mmdebstrap")? {
            let line = String::from_utf8_lossy(&line).into_owned();
            if let Some((_, step)) = STAGES.iter().find(|(start, _)| line.starts_with(start)) {
                progress.progress(step, 0, 0);
                tail.clear();
            }
            if tail.len() == LINES_IN_AN_ERROR {
                tail.pop_front();
            }
            tail.push_back(line);
        }
    }
    if !child.wait().await.cannot("wait for", "mmdebstrap")?.success() {
        return Err(Error::Failed { program: "mmdebstrap", output: Vec::from(tail).join("\n") });
    }
    let [kernel_package, bash, busybox, toolkit] =
        ["kernel.deb", "bash", "busybox", "toolkit.tar"].map(|f| work.join(f));
    Ok(Built { rootfs, kernel_package, bash, busybox, toolkit })
}

fn check_host() -> Result<()> {
    let programs =
        [("mmdebstrap", "mmdebstrap"), ("setpriv", "util-linux"), ("unshare", "util-linux")];
    for (what, package) in programs {
        if !PATH.split(':').any(|dir| Path::new(dir).join(what).exists()) {
            return Err(Error::MissingPackage { what, package });
        }
    }
    if !Path::new(KEYRING).exists() {
        return Err(Error::MissingPackage { what: KEYRING, package: "debian-archive-keyring" });
    }
    if !rustix::process::geteuid().is_root() {
        return Err(Error::NeedsRoot);
    }
    Ok(())
}

/// Unpacks a kernel package into `dir`, and returns the path of its kernel.
pub fn unpack_kernel(package: &Path, dir: &Path) -> Result<PathBuf> {
    let mut command = std::process::Command::new("dpkg-deb");
    let output = command.arg("-x").args([package, dir]).output().cannot("run", "dpkg-deb")?;
    if !output.status.success() {
        let output = String::from_utf8_lossy(&output.stderr).trim().into();
        return Err(Error::Failed { program: "dpkg-deb", output });
    }
    let boot = dir.join("boot");
    let mut files = fs::read_dir(&boot).cannot("list", &boot)?.flatten();
    let kernel = files.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz"));
    let kernel = kernel.ok_or_else(|| std::io::ErrorKind::NotFound.into());
    Ok(kernel.cannot("find a vmlinuz in", package)?.path())
}
