//! Runs a VMM with no jail, in a folder where links stand for its files.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use coppice_vmm::{Confinement, INHERITED, Invocation, Label, Root, Spawned};
use rustix::process::Pid;

pub struct Unconfined(pub PathBuf);

impl Confinement for Unconfined {
    fn make_root(&self, _: &Label) -> io::Result<Root> {
        Root::open(&self.0)
    }

    fn spawn(&self, _: &Label, _: &Root, invocation: Invocation) -> io::Result<Spawned> {
        let Invocation { program, needs, entries, network, output } = invocation;
        for entry in entries {
            std::os::unix::fs::symlink(entry.source, self.0.join(entry.name))?;
        }
        let mut command = Command::new(program);
        command.args(needs.args).env_clear().current_dir(&self.0);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let prepare = move || {
            rustix::process::setsid()?;
            rustix::thread::move_into_link_name_space(network.as_fd(), None)?;
            // SAFETY: the child is about to run another program, so it needs none of its descriptors.
            let inherit = |fd| unsafe { libc::dup2(fd, INHERITED) };
            if needs.inherited.as_ref().is_some_and(|fd| inherit(fd.as_raw_fd()) < 0) {
                return Err(io::Error::last_os_error());
            }
            Ok(rustix::thread::disable_transparent_huge_pages(true)?)
        };
        // SAFETY: between fork and exec the closure only makes system calls.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Spawned { pid: Pid::from_child(&child), cgroup: None, outcome: Ok(()) })
    }
}
