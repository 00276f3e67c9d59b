//! The operations on sandboxes that a node offers.

mod changes;
mod containers;
mod create;
mod drain;
mod fork;
mod lifecycle;
mod lookup;
mod networks;
mod recover;
mod turns;
mod volume_content;

pub use create::{Content, Create, Mount, OwnDefaults};
pub use fork::Fork;

use std::sync::Arc;
use std::time::Duration;

use coppice_library::Library;
use coppice_machine::{Capacity, Hypervisor};
use coppice_model::{Error, Record, Result};
use coppice_vmm::Switch;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tracing::Span;

use crate::admission::Admission;
use crate::history::{History, Webhooks};
use crate::hooks::Hooks;
use crate::keys::Keys;
use crate::request::{Command, Message, Reply, Request};
use crate::sandbox::{LiveState, Sandbox};
use crate::services::Services;
use crate::table::{Delivery, Queue, Status, Table};

pub struct Sandboxes {
    pub services: Arc<Services>,
    pub library: Arc<Library>,
}

impl Sandboxes {
    /// It has no sandboxes until [`Self::recover`]. A start may wait `queue_time` for memory.
    pub async fn open(
        library: Arc<Library>,
        hypervisor: Arc<dyn Hypervisor>,
        capacity: Arc<Capacity>,
        (webhooks, hooks): (&Webhooks, Option<Hooks>),
        queue_time: Duration,
    ) -> Result<Arc<Self>> {
        let store = capacity.store.clone();
        let keys = Keys::open(store.clone()).await?;
        let services = Services {
            table: Table::default(),
            admission: Admission::new(keys.clone(), capacity.clone(), queue_time),
            history: History::start(store.clone(), webhooks)?,
            ownership: store.ownership.clone(),
            tasks: store.tasks.clone(),
            library: library.clone(),
            hooks,
            keys,
            capacity,
            hypervisor,
            store,
        };
        Ok(Arc::new(Self { services: services.into(), library }))
    }

    /// Has a sandbox's task carry out `command`, after all that was asked of it before.
    pub async fn run(&self, sandbox: &Record, command: Command) -> Result<()> {
        self.ask(sandbox, |reply| Request::Run(command, reply)).await
    }

    pub(crate) async fn ask<T>(
        &self,
        sandbox: &Record,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let queue = self.send(sandbox, Box::new((request(reply), Span::current()))).await?;
        // If the task has ended or has panicked, the reply was dropped.
        answer.await.map_err(|_| match queue.is_closed() {
            true => self.services.table.missing(&sandbox.owner, &sandbox.id),
            false => Error::panicked(),
        })?
    }

    /// Puts a message into a sandbox's queue, and gives the sandbox a task if it is parked.
    fn send<'a>(
        &'a self,
        sandbox: &'a Record,
        mut message: Message,
    ) -> BoxFuture<'a, Result<Queue>> {
        let Services { table, ownership, store, .. } = &*self.services;
        Box::pin(async move {
            loop {
                let (status, unsent) = match table.send(&sandbox.id, message) {
                    Delivery::Sent(queue) => return Ok(queue),
                    Delivery::Parked(status, unsent) => (status, unsent),
                    Delivery::Missing => return Err(table.missing(&sandbox.owner, &sandbox.id)),
                };
                message = unsent;
                let _pins = store.pin(&status.record.layers());
                let state = match ownership.device_state(&status.record).await {
                    Ok(state) => state,
                    // It was ended or taken meanwhile. The next round says which.
                    Err(Error::Elsewhere(_) | Error::NotFound(_)) => {
                        self.disown(&status.record);
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                match table.unpark(&status, message) {
                    Ok((queue, inbox)) => {
                        let state = self.saved(&status.record, state);
                        Sandbox::new(&self.services, (status.record, status.watch), state, None)
                            .spawn(Some(inbox));
                        return Ok(queue);
                    }
                    Err(unsent) => message = unsent,
                }
            }
        })
    }

    /// Forgets a parked sandbox that is no longer this node's, unless it has changed since `record`.
    fn disown(&self, record: &Arc<Record>) {
        let Services { table, store, .. } = &*self.services;
        if table.remove_parked(record) {
            store.review(&record.layers());
        }
    }

    /// Ends a sandbox's VM at once and its task soon, since it is no longer this node's.
    pub fn depart(&self, status: &Status) {
        status.switch.iter().for_each(Switch::kill);
        let request = Request::Run(Command::Depart, oneshot::channel().0);
        let sent =
            self.services.table.send(&status.record.id, Box::new((request, Span::current())));
        if let Delivery::Parked(status, _) = sent {
            self.disown(&status.record);
        }
    }

    fn saved(&self, record: &Record, state: Vec<u8>) -> LiveState {
        record
            .phase
            .with_snapshot(self.services.store.snapshot(record.manifest.clone(), state.into()))
    }
}
