//! What a main process needs of the system before it starts: its mounts, limits and sysctls.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use coppice_protocol::container::{BIND_SOURCE, Main};
use rustix::mount::{self, MountFlags, UnmountFlags};

use super::stats;
use crate::boot::reserve::CGROUP;
use crate::{Result, Step};

const SHM: &str = "/dev/shm";

/// Dropping it unmounts them.
pub struct Mounts {
    paths: Vec<String>,
    /// The device of `/proc` before the start.
    proc: Option<u64>,
}

/// Where the copy of a bind's source is.
pub fn bind_folder(hidden: &str, index: usize) -> String {
    format!("{hidden}/bind.{index}")
}

fn proc_device() -> Option<u64> {
    fs::metadata("/proc").ok().map(|it| it.dev())
}

impl Mounts {
    /// After an earlier run, `/dev/shm` is replaced by an empty one.
    pub fn prepare(main: &Main, hidden: &str, has_run: bool) -> Result<Self> {
        for (name, value) in &main.sysctls {
            let path = format!("proc/sys/{}", name.replace('.', "/"));
            fs::write(path, value).step(format_args!("set the sysctl {name}"))?;
        }
        // What the guest keeps back for envd stays kept back.
        for (name, limit) in [("memory.max", main.memory_bytes), ("pids.max", main.pids)] {
            if let Some(limit) = limit.filter(|&limit| limit < stats::field(name, "")) {
                fs::write(format!("{CGROUP}/{name}"), limit.to_string()).step("set a limit")?;
            }
        }
        for path in &main.folders {
            fs::create_dir_all(path).step(format_args!("make the folder {path}"))?;
        }
        let mut mounts = Self { paths: Vec::new(), proc: proc_device() };
        let shm = (has_run && !main.tmpfs.contains_key(SHM)).then_some((SHM, "exec"));
        let listed = main.tmpfs.iter().map(|(path, options)| (&**path, &**options));
        for (path, options) in shm.into_iter().chain(listed) {
            mount_tmpfs(path, options).step(format_args!("mount a tmpfs at {path}"))?;
            mounts.paths.push(path.into());
        }
        for (index, path) in main.binds.iter().enumerate() {
            let source = format!("{}/{BIND_SOURCE}", bind_folder(hidden, index));
            bind(source.as_ref(), path.as_ref()).step(format_args!("mount a bind at {path}"))?;
            mounts.paths.push(path.clone());
        }
        Ok(mounts)
    }

    /// Takes over the `/proc` that the process has mounted, if it came that far.
    pub fn adopt_proc(&mut self) {
        self.paths.extend((proc_device() != self.proc).then(|| "/proc".into()));
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        for path in self.paths.iter().rev() {
            let _ = mount::unmount(path, UnmountFlags::DETACH);
        }
    }
}

/// With Docker's defaults.
fn mount_tmpfs(path: &str, options: &str) -> io::Result<()> {
    let (mut flags, mut rest) =
        (MountFlags::NOEXEC | MountFlags::NOSUID | MountFlags::NODEV, vec![]);
    for option in options.split_terminator(',') {
        let flag = match option.trim_start_matches("no") {
            "exec" => MountFlags::NOEXEC,
            "suid" => MountFlags::NOSUID,
            "dev" => MountFlags::NODEV,
            "atime" => MountFlags::NOATIME,
            "ro" | "rw" => MountFlags::RDONLY,
            _ => {
                rest.push(option);
                continue;
            }
        };
        flags.set(flag, option.starts_with("no") || option == "ro");
    }
    fs::create_dir_all(path)?;
    Ok(mount::mount("tmpfs", path, "tmpfs", flags, &*std::ffi::CString::new(rest.join(","))?)?)
}

fn bind(source: &Path, target: &Path) -> io::Result<()> {
    if source.is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create(target)?;
    }
    mount::mount_bind(source, target)?;
    Ok(mount::mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?)
}
