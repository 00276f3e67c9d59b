//! From the initramfs to a system that can run commands.

mod image;
pub mod network;
pub mod reserve;
mod root;
#[cfg(target_arch = "x86_64")]
mod timer;

use std::fs::File;

pub use coppice_protocol::control::TOOLS;
use rustix::fs::Mode;

pub use self::image::add_user;
use crate::hosts::Hosts;
use crate::swap::Swap;
use crate::{Result, Step, warn};

/// What the daemon needs to know of the booted system.
pub struct Guest {
    /// Absent if the disk was too full to hold a mount point for it.
    pub hosts: Option<Hosts>,
    /// Whether the image lacks a userland, so that [`TOOLS`] belongs on `PATH`.
    pub needs_tools: bool,
    /// No identity has been taken since the boot.
    pub is_new: std::cell::Cell<bool>,
    /// The `cgroup.procs` that commands join, if the kernel has the controllers.
    pub cgroup: Option<File>,
    pub swap: Option<std::sync::Arc<Swap>>,
}

pub fn boot() -> Result<Guest> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let hidden = root::enter()?;
    image::complete();
    warn(reserve::raise_limits());
    warn(reserve::prefer_this_thread());
    reserve::tune();
    #[cfg(target_arch = "x86_64")]
    timer::stop_unused();
    Ok(Guest {
        hosts: optional(Hosts::mount()),
        is_new: true.into(),
        needs_tools: image::lacks_userland(),
        cgroup: optional(reserve::make_cgroup()),
        swap: optional(Swap::new(hidden).step("remove old swap files")).map(Into::into),
    })
}

fn optional<T>(result: Result<T>) -> Option<T> {
    result.map_err(|error| warn(Err(error))).ok()
}
