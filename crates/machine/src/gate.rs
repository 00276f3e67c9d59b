//! Whether VMs may start at all. A drain and the node's close shut it, and wait for starts under way.

use tokio::sync::watch;

#[derive(Default)]
pub struct Gate(watch::Sender<Traffic>);

#[derive(Default)]
struct Traffic {
    is_shut: bool,
    inside: u32,
}

/// The right to start a VM. Hold it until the VM has its record.
pub struct Pass(watch::Sender<Traffic>);

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.send_modify(|traffic| traffic.inside -= 1);
    }
}

impl Gate {
    /// It never waits, so a start that holds a pass cannot be held up by one that asks for another.
    pub(crate) fn enter(&self) -> Option<Pass> {
        let enter = |traffic: &mut Traffic| {
            traffic.inside += u32::from(!traffic.is_shut);
            !traffic.is_shut
        };
        self.0.send_if_modified(enter).then(|| Pass(self.0.clone()))
    }

    pub fn is_open(&self) -> bool {
        !self.0.borrow().is_shut
    }

    /// How many starts are under way.
    pub fn inside(&self) -> u32 {
        self.0.borrow().inside
    }

    pub fn open(&self) {
        self.0.send_modify(|traffic| traffic.is_shut = false);
    }

    /// Returns when no start is under way.
    pub async fn shut(&self) {
        self.0.send_modify(|traffic| traffic.is_shut = true);
        let _ = self.0.subscribe().wait_for(|traffic| traffic.inside == 0).await;
    }

    /// Shuts it if no start is under way and `condition` holds, and says whether it did.
    pub fn shut_if(&self, condition: impl FnOnce() -> bool) -> bool {
        self.0.send_if_modified(|traffic| {
            let may_shut = traffic.inside == 0 && condition();
            traffic.is_shut |= may_shut;
            may_shut
        })
    }
}
