//! The VMs that compare disks.
//!
//! One that has done its work waits a while for more of the same key, since graders come in groups.
//! It keeps nothing of a disk, and its parser has no unsafe code.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Instance, Mode, Source, Start, WarmSpec};
use coppice_model::{Chain, Egress, Manifest, Result};
use coppice_vmm::Machine;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::generic::generic_identity;
use crate::library::Library;

const IDLE_TIME: Duration = Duration::from_secs(20);

struct Idle {
    owner: String,
    until: Instant,
    vm: Box<dyn Instance>,
}

#[derive(Default)]
pub(crate) struct Helpers(Mutex<Vec<Idle>>);

impl Helpers {
    /// The latest that is wanted, so that the others can end.
    fn take(&self, is_wanted: impl Fn(&Idle) -> bool) -> Option<Idle> {
        let mut all = self.0.lock();
        all.iter().rposition(is_wanted).map(|index| all.remove(index))
    }
}

impl Library {
    pub(super) fn keep_helper(self: &Arc<Self>, owner: &str, vm: Box<dyn Instance>) {
        let (this, until) = (self.clone(), Instant::now() + IDLE_TIME);
        self.helpers.0.lock().push(Idle { owner: owner.to_owned(), until, vm });
        self.tasks.spawn(Box::pin(async move {
            let _ = this.tasks.until_closing(sleep_until(until).map(Ok)).await;
            while let Some(idle) = this.helpers.take(|it| it.until <= until) {
                idle.vm.end().await;
            }
        }));
    }

    /// A generic guest of the usual size, which has run nothing but Coppice's own code.
    pub(super) async fn take_helper(self: &Arc<Self>, owner: &str) -> Result<Box<dyn Instance>> {
        let is_fit = |it: &Idle| it.owner == owner && it.vm.lost().now_or_never().is_none();
        if let Some(idle) = self.helpers.take(is_fit) {
            return Ok(idle.vm);
        }
        let size = self.config.size;
        let shape = Manifest {
            machine: Machine::new(size.cpus, size.memory_mib),
            disk: Chain::default(),
            disk_bytes: size.disk_mib << 20,
            drives: Vec::new(),
            memory: None,
            defaults: Arc::default(),
            image_digest: None,
            origin: Vec::new(),
        };
        let snapshot = self.booter.generic_guest_for(owner, &shape).await?;
        let spec = WarmSpec::new(snapshot.clone(), Source::GenericGuest);
        let offline = Egress { internet: Some(false), ..Egress::default() }.policy()?;
        let start = Start::new(
            &snapshot,
            Mode::Shared,
            generic_identity(&snapshot, "helper"),
            Some(offline),
        );
        let hypervisor = &self.booter.hypervisor;
        hypervisor.start(Start { warm: hypervisor.take_warm(&spec), ..start }).await
    }
}
