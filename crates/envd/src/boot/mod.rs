//! From the initramfs to a system that can run commands, in two steps.
//!
//! [`boot`] does all that needs no image, and leaves a generic guest, which the node can capture
//! and restore for any image. [`Guest::enter_image`] does the rest.

mod free_pages;
mod image;
mod mounts;
mod netlink;
pub mod network;
pub mod reserve;
mod root;
#[cfg(target_arch = "x86_64")]
mod timer;

use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;

pub use coppice_protocol::control::TOOLS;
use rustix::fs::Mode;

pub use self::image::{add_container_files, add_user};
pub use self::root::restore_tools;
use crate::accounts::Accounts;
use crate::names::Names;
use crate::swap::Swap;
use crate::{Result, Step, warn};

/// What the daemon needs to know of the booted system.
pub struct Guest {
    /// Absent while it is generic.
    pub image: OnceCell<Image>,
    /// Of the latest identity, if one has been taken since the boot.
    pub sandbox_id: RefCell<Option<String>>,
    /// As they were when the first identity was taken.
    pub first_accounts: OnceCell<Rc<Accounts>>,
    /// The `cgroup.procs` that commands join, if the kernel has the controllers.
    pub cgroup: Option<File>,
}

/// What depends on the root disk.
pub struct Image {
    pub names: Names,
    /// Whether it lacks a userland, so that [`TOOLS`] belongs on `PATH`.
    pub needs_tools: bool,
    pub swap: Option<Arc<Swap>>,
    /// The folder of the root disk that the guest tools are mounted over.
    hidden: File,
}

impl Image {
    /// A path to a folder of the root disk that no program sees.
    pub fn hidden_folder(&self) -> String {
        hidden_folder(&self.hidden)
    }
}

fn hidden_folder(folder: &File) -> String {
    format!("proc/self/fd/{}", folder.as_raw_fd())
}

pub fn boot() -> Result<Guest> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    mounts::prepare()?;
    warn(reserve::raise_limits());
    warn(reserve::prefer_this_thread());
    reserve::tune();
    warn(free_pages::sort().step("sort the free pages"));
    #[cfg(target_arch = "x86_64")]
    timer::stop_unused();
    Ok(Guest {
        image: OnceCell::new(),
        sandbox_id: RefCell::default(),
        first_accounts: OnceCell::new(),
        cgroup: optional(reserve::make_cgroup()),
    })
}

impl Guest {
    /// Makes the root disk the root, unless it is that already.
    pub fn enter_image(&self) -> Result<&Image> {
        if let Some(image) = self.image.get() {
            return Ok(image);
        }
        let hidden = root::enter()?;
        image::complete();
        Ok(self.image.get_or_init(|| Image {
            names: Names::mount(),
            needs_tools: image::lacks_userland(),
            swap: optional(Swap::new(hidden_folder(&hidden)).step("remove old swap files"))
                .map(Into::into),
            hidden,
        }))
    }
}

/// Reports a failure on the console, and goes on without what failed.
pub fn optional<T>(result: Result<T>) -> Option<T> {
    result.map_err(|error| warn(Err(error))).ok()
}
