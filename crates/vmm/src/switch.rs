//! Stops a VMM from outside, whatever the task that drives it is waiting for.

use std::sync::Arc;

pub use rustix::process::Signal;

/// Sends a VMM signals. It does nothing once the VMM has ended.
#[derive(Clone)]
pub struct Switch(pub Arc<dyn Fn(Signal) + Send + Sync>);

impl Switch {
    pub fn freeze(&self) {
        self.0(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.0(Signal::CONT);
    }

    pub fn kill(&self) {
        self.0(Signal::KILL);
    }
}
