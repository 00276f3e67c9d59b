//! Keeps the host from running out of memory or disk space. `docs/memory.md` says how, and what
//! guests notice.

mod disk;
mod gauge;
mod policy;
mod relief;
mod rounds;
mod survey;

pub use policy::Rules;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use coppice_machine::Launcher;
use coppice_model::{Context, Error, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::sandboxes::Sandboxes;

pub struct Governor {
    /// Disks whose writes wait for space.
    pub waiting_disks: AtomicU64,
    /// VMs that were ended for filling the disk, since the node started.
    pub evictions: AtomicU64,
    rules: Mutex<Rules>,
    hibernations: Semaphore,
    sandboxes: Arc<Sandboxes>,
    launcher: Arc<Launcher>,
}

impl Governor {
    pub(crate) fn new(
        sandboxes: Arc<Sandboxes>,
        launcher: Arc<Launcher>,
        rules: Rules,
    ) -> Arc<Self> {
        let ((waiting_disks, evictions), rules) = (Default::default(), rules.into());
        let hibernations = Semaphore::new(launcher.tasks.cores);
        Arc::new(Self { waiting_disks, evictions, rules, hibernations, sandboxes, launcher })
    }

    pub(crate) fn start(self: &Arc<Self>) {
        self.launcher.tasks.start_loop("the memory governor", self, rounds::keep_governing);
        self.launcher.tasks.start_loop("the disk governor", self, disk::keep_governing);
    }

    fn rules(&self) -> Rules {
        *self.rules.lock()
    }

    /// Sets its rules, and the limit on the memory of all VMs together.
    pub fn configure(&self, rules: Rules, limit_mib: Option<u32>) -> Result<()> {
        let bytes = limit_mib.map(|mib| u64::from(mib) << 20);
        match &self.launcher.jailer.cgroups {
            Some(cgroups) => cgroups.limit_memory(bytes).step("limit the VMs' memory")?,
            None if bytes.is_none() => {}
            None => return Err(Error::Invalid("a memory limit needs cgroups".into())),
        }
        *self.rules.lock() = rules;
        self.launcher.capacity.queue.asked.notify_one();
        Ok(())
    }
}
