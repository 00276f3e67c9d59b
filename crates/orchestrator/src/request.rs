//! What a sandbox's task can be asked.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Flush, Keep, Uncache, Visit};
use coppice_model::{Egress, Record, Result, Wanted};
use coppice_protocol::api::JsonMap;
use coppice_protocol::networks::Endpoint;
use coppice_store::Snapshot;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tracing::Span;

use crate::admission::Grant;

/// A request, and the span of whoever asked. It is boxed because a queue keeps room for many.
pub(crate) type Message = Box<(Request, Span)>;
pub(crate) type Reply<T> = oneshot::Sender<Result<T>>;
/// The sandbox, and whether it was resumed. `None` if it is paused and the request had no grant.
pub(crate) type Started = Option<(Arc<Record>, bool)>;

#[derive(Clone, Copy, Default)]
pub struct Resume {
    pub size: Wanted,
    pub timeout: u32,
    pub reboot: bool,
    pub auto_pause: Option<bool>,
    /// A paused sandbox gets the time that it had left, if that is more.
    pub keeps_timeout: bool,
    /// A stopped container is only to be looked at, so copies of its volumes will do.
    pub is_visit: bool,
}

pub(crate) enum Request {
    Run(Command, Reply<()>),
    /// Resume, or live longer. A resume may wait for memory, so its asker gets the grant.
    Connect(Resume, Option<Grant>, Reply<Started>),
    RollBack {
        to: Arc<Snapshot>,
        /// If `to` is one of its own turns.
        turn: Option<u32>,
        reboot: bool,
        grant: Option<Grant>,
        reply: Reply<Started>,
    },
    /// Make a snapshot and run on. One that `is_for_clones` is for a client, and is recorded.
    Capture {
        keep: Keep,
        flush: Flush,
        is_for_clones: bool,
        reply: Reply<(Arc<Record>, Arc<Snapshot>)>,
    },
    /// Its disks, with all that it has written to them. A sandbox that has no VM gets none for this.
    Disk(Reply<Arc<Snapshot>>),
    /// A command is about to start. The reply is the number of its turn.
    BeginTurn(Reply<u32>),
    /// Bring its verdict up to date. The reply is how long it has stalled, beyond what its events say.
    Examine(Reply<Duration>),
    /// Wake if hibernated, and give the link for a proxied request. `None` if it is paused.
    Visit(Reply<Option<Visit>>),
    /// Hibernate if unused for this long. The reply says whether it did.
    Hibernate(Duration, Reply<bool>),
    /// Leave for another node. The reply says whether it counts as running.
    HandOver {
        only_paused: bool,
        reply: Reply<bool>,
    },
    /// The reply is the work, which is done outside the task.
    Uncache(Uncache, Reply<BoxFuture<'static, Result<()>>>),
    /// End the task because the node is stopping. The reply says whether a VM was left running.
    Leave(Reply<bool>),
}

/// A request that only succeeds or fails.
pub enum Command {
    /// Nothing but wait for all that was asked before, and for all that is due.
    Wait,
    Pause(Keep, Flush),
    Kill,
    /// End after this many seconds.
    SetTimeout(u32),
    /// Live for at least this many seconds more.
    Refresh(u32),
    SetRetention(Option<u64>),
    SetEgress(Egress),
    SetNetworks(Vec<Endpoint>),
    Rename(String),
    /// Merge this into the parameters for the operator's hooks.
    PatchParams(JsonMap),
    CheckHealth,
    /// The command of this turn has ended.
    EndTurn(u32),
    /// Give the volumes that it writes what it has written, durably.
    SaveVolumes,
    /// Write the record again, since the catalog may have another.
    Confirm,
    /// End here, since it is another node's.
    Depart,
    /// Put this many MiB into the guest's balloon.
    Balloon(u32),
    /// Let other VMs have a contended CPU first, or no longer.
    SetLowPriority(bool),
    /// Merge what the guest has deleted out of its layers.
    Compact,
    /// Stand still until the brake is off.
    Stall,
    /// Move the guest's private memory to disk.
    Spill,
}
