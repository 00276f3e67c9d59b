//! How VMs are started, and taken over after a restart.

use std::sync::Arc;

use async_trait::async_trait;
use coppice_model::{Drive, Error, Record, Result};
use coppice_net::{Namespace, Policy};
use coppice_protocol::control::{Init, Trust};
use coppice_store::{Pins, Snapshot};
use futures_util::future::BoxFuture;

use crate::host::Host;
use crate::instance::{Instance, Mode};
use crate::microvm::MicroVm;

pub struct Start<'a> {
    pub snapshot: &'a Snapshot,
    pub mode: Mode,
    pub identity: Init,
    /// What the guest may reach. Without one it has no network.
    pub policy: Option<Policy>,
    pub warm: Option<Warm>,
    /// Told why a warm VM or a spare failed, if the start then went on without it.
    pub on_unfit: &'a (dyn Fn(&Error) + Sync),
    /// Called once the VM's namespace is there, and before the VM is. No pool serves such a start.
    pub on_namespace: Option<OnNamespace<'a>>,
}

/// Returns more words for the kernel's command line. If there are any, the disk is booted.
pub type OnNamespace<'a> =
    Box<dyn FnOnce(Arc<Namespace>) -> BoxFuture<'a, Result<String>> + Send + 'a>;

impl<'a> Start<'a> {
    pub fn new(snapshot: &'a Snapshot, mode: Mode, identity: Init, policy: Option<Policy>) -> Self {
        Self { snapshot, mode, identity, policy, warm: None, on_unfit: &|_| {}, on_namespace: None }
    }
}

/// What warm VMs are made from.
#[derive(Clone)]
pub struct WarmSpec {
    pub snapshot: Arc<Snapshot>,
    pub source: Source,
    /// For sandboxes that pass the egress gateway: its CA, and the policy that they likely have.
    pub gateway: Option<(Trust, Policy)>,
}

impl WarmSpec {
    pub fn new(snapshot: Arc<Snapshot>, source: Source) -> Self {
        Self { snapshot, source, gateway: None }
    }

    /// How a sandbox starts from it.
    pub fn mode(&self) -> Mode {
        if self.source == Source::GenericGuest { Mode::Image } else { Mode::Shared }
    }
}

/// What a snapshot is of, which decides how much a VM may run before it is a sandbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// It runs a login shell.
    Template,
    /// Only envd runs. The VM gets its root disk when a sandbox takes it.
    GenericGuest,
    /// It runs a shell that reads no profile. A snapshot that has processes gets no warm VMs,
    /// since those would go on with their work, or find their timers run out.
    Sandbox,
}

/// A VM that is restored, and stands still until a sandbox takes it.
pub struct Warm {
    /// Of the sandbox that it will be, since its VMM and its disk are named after that.
    pub id: String,
    pub(crate) vm: MicroVm,
}

/// What a sandbox's guest may reach.
pub type PolicyOf<'a> = &'a (dyn Fn(&Record) -> Result<Policy> + Sync);

pub type Adopted = std::result::Result<Box<dyn Instance>, Lost>;

/// A running sandbox whose VM could not be taken over.
pub struct Lost {
    pub error: Error,
    /// For each volume that it writes, the drive as the guest had flushed it.
    pub volumes: Vec<Result<(Drive, Pins)>>,
}

#[async_trait]
pub trait Hypervisor: Send + Sync {
    fn host(&self) -> &Host;

    /// Starts a VM, and returns once its envd has taken its identity.
    async fn start(&self, start: Start<'_>) -> Result<Box<dyn Instance>>;

    /// Takes over the VMs of `running` that an earlier run of the node left, and ends all others.
    async fn adopt(&self, running: &[Record], policy: PolicyOf<'_>) -> Result<Vec<Adopted>>;

    /// Notes the demand for such VMs, and gives one if there is one.
    fn take_warm(&self, _spec: &WarmSpec) -> Option<Warm> {
        None
    }

    /// Ends the warm VMs of a template or snapshot that was removed.
    fn forget_warm(&self, _snapshot: &Snapshot) {}

    /// How many warm VMs there are, and how many spares.
    fn pooled(&self) -> (u32, u32) {
        (0, 0)
    }
}
