//! Stops a VMM from outside, whatever the task that drives it is waiting for.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::process::Signal;
use tokio::io::unix::AsyncFd;

/// It does nothing once the VMM has ended.
#[derive(Clone)]
pub struct Switch(pub(crate) Arc<AsyncFd<OwnedFd>>);

impl Switch {
    pub fn freeze(&self) {
        self.send(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.send(Signal::CONT);
    }

    pub fn kill(&self) {
        self.send(Signal::KILL);
    }

    fn send(&self, signal: Signal) {
        let _ = rustix::process::pidfd_send_signal(&*self.0, signal);
    }
}
